"""What a media part becomes in a prompt, and the cache that saves decoding it again at every turn."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from moonlet.common.lru import LruCache
from moonlet.inputs.budget import scratch
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.frame_list import Frames
from moonlet.inputs.media.pdf import Page
from moonlet.inputs.prompt import MediaItem
from moonlet.models.options import Options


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
        self.cache: LruCache[Expansion] = LruCache(capacity, lambda expansion: expansion.size)

    def get(
        self,
        media: Media,
        options: Options,
        expand: Callable[[Media, Options], Expansion],
        max_tokens: float = math.inf,
    ) -> Expansion:
        """One of more than `max_tokens` will be refused, so it is not cached."""
        if isinstance(media.source, Image.Image | Frames):
            return expand(media, options)
        with scratch() as keep:
            source = media.source if isinstance(media.source, Page) else self._fetch(media.source)
            content = (source.digest, source.number) if isinstance(source, Page) else hashlib.sha256(source).digest()
            key = content, media.kind, media.low_detail, repr(options)
            if (expansion := self.cache.find(key)) is None:
                expansion = expand(replace(media, source=source), options)
                if sum(run.count for run in expansion.runs) <= max_tokens:
                    self.cache.put(key, expansion)
            keep(expansion.size)
        return expansion
