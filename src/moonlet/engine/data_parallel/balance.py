"""Chooses an engine for a request: the one that holds the most of its prefix, unless that one is much busier."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import takewhile

from cachetools import LRUCache

from moonlet.inputs.prompt import Prompt
from moonlet.kernels.interface import PAGE_SIZE

# An engine that holds all of a prompt may run so many more sequences than the least busy one, and half of that one's
# on top. A part of a prompt is worth that part of it, so a shared greeting only settles a tie.
_EXTRA_SEQUENCES = 8


def routing_keys(prompt: Prompt, salt: Hashable) -> list[int]:
    """Returns a key for each full page and all before it. A collision costs a hit at most, so a fast hash will do."""
    media_of_page = defaultdict[int, list[bytes]](list)
    for span in prompt.spans:
        media_of_page[span.start // PAGE_SIZE].append(span.item.digest)
    keys = []
    key = hash(salt)
    for page in range(len(prompt.tokens) // PAGE_SIZE):
        tokens = prompt.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
        key = hash((key, *tokens, *media_of_page.get(page, ())))
        keys.append(key)
    return keys


class EngineLoad:
    """What an engine has been given. It is taken to hold the latest prompts, as many as its cache has pages for."""

    def __init__(self, pages: int) -> None:
        self.running: set[int] = set()  # the ids of its unfinished sequences
        self._keys = LRUCache[int, None](pages)

    @property
    def num_pages(self) -> int:
        return len(self._keys)

    def num_cached_pages(self, keys: Sequence[int]) -> int:
        return len(list(takewhile(self._keys.__contains__, keys)))

    def add(self, ids: range, keys: Sequence[int]) -> None:
        self.running.update(ids)
        for key in reversed(keys):  # as in the KV cache, the start of a prefix is evicted last
            self._keys[key] = None

    def reset_prefix_cache(self) -> None:
        self._keys.clear()


def choose_engine(loads: Mapping[int, EngineLoad], keys: Sequence[int]) -> int:
    """Between equals, the emptier cache gets the request, and after that the first in `loads`."""
    min_running = min(len(load.running) for load in loads.values())

    def score(engine: int) -> tuple[float, int]:
        load = loads[engine]
        hit_fraction = load.num_cached_pages(keys) / max(1, len(keys))
        return len(load.running) - hit_fraction * (_EXTRA_SEQUENCES + min_running / 2), load.num_pages

    return min(loads, key=score)
