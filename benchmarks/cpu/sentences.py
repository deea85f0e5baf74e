"""Sentences of mixed length for the embedding benchmark, from the reference manual that comes with Python."""

import random
import re
from pydoc_data.topics import topics


def sentences(count: int) -> list[str]:
    """Each text is one to four consecutive sentences, and most are one. The same ones come every time."""
    manual = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    pieces = re.split(r"(?<=[a-z)][.?]) (?=[A-Z])", manual)
    prose = [piece for piece in dict.fromkeys(pieces) if len(piece) < 300 and not re.search(r"[*=+-]{3}", piece)]
    generator = random.Random(0)
    texts = []
    for _ in range(count):
        start = generator.randrange(len(prose))
        texts.append(" ".join(prose[start : start + generator.choice((1, 1, 1, 1, 1, 1, 2, 4))]))
    return texts
