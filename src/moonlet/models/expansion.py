"""What a media part becomes in a prompt, and the cache that saves decoding it again at every turn."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from moonlet.cache import LruCache
from moonlet.chat.conversation import Media
from moonlet.models.options import Options
from moonlet.prompt import MediaItem


@dataclass(frozen=True)
class Run:
    """`count` placeholders in a row, for an item's encoder rows from `row` on."""

    item: MediaItem
    count: int
    row: int = 0


@dataclass(frozen=True)
class Expansion:
    """What replaces a media part's slot: markup with one pad token for each run, in order."""

    markup: str
    runs: Sequence[Run]

    @property
    def size(self) -> int:
        return sum(run.item.data.nbytes for run in self.runs if not run.row)


class Expansions:
    def __init__(self, fetch: Callable[[object], bytes], capacity: float = 0) -> None:
        self._fetch = fetch
        self._decoding = threading.Semaphore(os.cpu_count() or 1)  # more at once would only add to the memory in use
        self.cache: LruCache[Expansion] = LruCache(capacity, lambda expansion: expansion.size)

    def get(self, media: Media, options: Options, expand: Callable[[Media, Options], Expansion]) -> Expansion:
        if isinstance(media.source, Image.Image):
            return expand(media, options)
        data = self._fetch(media.source)

        def make() -> Expansion:
            with self._decoding:
                return expand(replace(media, source=data), options)

        return self.cache.get((hashlib.sha256(data).digest(), media.kind, media.low_detail, repr(options)), make)
