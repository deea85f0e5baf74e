"""Which engine a request goes to: the one that holds the most of its prefix, unless that one is much busier."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from moonlet.inputs.prompt import Prompt
from moonlet.kernels.interface import PAGE_SIZE

# An engine that holds all of a prompt may have so many more replies under way than the least busy one, and half of
# that one's on top. A part of a prompt is worth that part of it, so a shared greeting only settles a tie.
_LEEWAY = 8


def page_keys(prompt: Prompt, salt: str) -> list[int]:
    """A key for each full page and all before it. A collision costs a hit at most, so a fast hash will do."""
    media = defaultdict[int, tuple[bytes, ...]](tuple)
    for span in prompt.spans:
        media[span.start // PAGE_SIZE] += (span.item.digest,)
    key, pages = hash(salt), zip(*[iter(prompt.tokens)] * PAGE_SIZE, strict=False)
    return [key := hash((key, tokens, media.get(page))) for page, tokens in enumerate(pages)]


class Load:
    """What an engine has been given. It is taken to hold the latest prompts, as many as its cache has pages for."""

    def __init__(self, pages: int) -> None:
        self.replies: set[int] = set()  # under way
        self._pages, self._keys = pages, OrderedDict[int, None]()  # least recently used first

    def held(self, keys: Sequence[int]) -> int:
        return len(list(takewhile(self._keys.__contains__, keys)))

    def add(self, ids: range, keys: Sequence[int]) -> None:
        self.replies.update(ids)
        for key in reversed(keys):  # as in the cache, the start of a prefix goes last
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._pages:
            self._keys.popitem(last=False)

    def forget(self) -> None:
        self._keys.clear()

    @property
    def filled(self) -> int:
        return len(self._keys)


def choose(loads: dict[int, Load], keys: Sequence[int]) -> int:
    """Between equals, the emptier cache gets the request. Then the first in `loads` does."""
    worth = (_LEEWAY + min(len(load.replies) for load in loads.values()) / 2) / max(1, len(keys))
    return min(loads, key=lambda n: (len(loads[n].replies) - worth * loads[n].held(keys), loads[n].filled))
