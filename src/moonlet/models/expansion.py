"""What a media part becomes in a prompt, and the cache that saves decoding it again at every turn."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from moonlet.common.lru import LruCache
from moonlet.inputs.chat.conversation import Conversation, Media
from moonlet.inputs.media.frame_list import Frames
from moonlet.inputs.media.pdf import Page
from moonlet.inputs.media.reader import MediaReader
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
    """What replaces a media part's slot. The markup has one pad token for each run, in order."""

    markup: str
    runs: Sequence[Run]

    @property
    def size(self) -> int:
        """In bytes. An item counts once, with its first run."""
        return sum(run.item.data.nbytes for run in self.runs if run.row == 0)

    @property
    def tokens(self) -> int:
        return sum(run.count for run in self.runs)


Expander = Callable[[Media, Options, MediaReader], Expansion]


class Expansions:
    def __init__(self, reader: MediaReader, capacity: float = 0) -> None:
        self._reader = reader
        self.cache: LruCache[Expansion] = LruCache(capacity, lambda expansion: expansion.size)

    def get(self, media: Media, conversation: Conversation, expand: Expander, max_tokens: int) -> Expansion:
        """An expansion of more than `max_tokens` is about to be refused, so it is not cached.

        The key includes the tenant, because a quick answer would tell one tenant which files another has sent.
        """
        reader = self._reader.for_account(conversation.account)
        options = conversation.media_options
        with conversation.account.scratch() as keep:
            if not isinstance(media.source, Image.Image | Frames | Page):
                media = replace(media, source=reader.fetch(media.source))
            content = _content_key(media.source)
            key = conversation.tenant, content, media.kind, media.low_detail, repr(options)
            expansion = self.cache.find(key) if content else None
            if expansion is None:
                expansion = expand(media, options, reader)
                if content and expansion.tokens <= max_tokens:
                    self.cache.put(key, expansion)
            keep(expansion.size)
        return expansion


def _content_key(source: object) -> Hashable | None:
    """Returns None for pictures and arrays of the caller's own program, which may change at any time."""
    match source:
        case bytes():
            return hashlib.sha256(source).digest()
        case Page():
            return source.digest, source.number
        case Frames() if source.digest:
            return source.digest, repr(source.timing)
    return None
