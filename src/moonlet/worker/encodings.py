"""The encoders' rows: made once for an item, and handed to each chunk that covers some of its placeholders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.common.lru import LruCache
from moonlet.inputs.prompt import MediaItem, Span
from moonlet.layers.decoder import DecoderConfig
from moonlet.scheduler.scheduler import Chunk

_CACHE_BYTES = 256 * 2**20

Encoded = Tensor | Exception


class Attached:
    """One request's media. It holds the rows of items that it is in the middle of, whatever the cache drops."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.held: dict[bytes, Encoded] = {}

    def within(self, chunk: Chunk[Any]) -> list[Span]:
        if not self.spans or chunk.start >= self.spans[-1].stop:
            return []
        return [span for span in self.spans if span.start < chunk.stop and span.stop > chunk.start]


class Encodings:
    def __init__(self, encode: Callable[[Sequence[MediaItem]], list[Encoded]], config: DecoderConfig) -> None:
        self._encode, self._config = encode, config
        self.cache: LruCache[Tensor] = LruCache(_CACHE_BYTES, lambda rows: rows.nbytes)

    def prepare(self, chunks: Sequence[tuple[Attached, Chunk[Any]]]) -> None:
        """Encode all that a step lacks in one go, so that ranks can share the items out."""
        needs = [(own, s.item) for own, chunk in chunks for s in own.within(chunk) if s.item.digest not in own.held]
        items = {item.digest: item for _, item in needs}
        found: dict[bytes, Encoded] = {key: rows for key in items if (rows := self.cache.find(key)) is not None}
        if missing := [item for digest, item in items.items() if digest not in found]:
            for item, result in zip(missing, self._encode(missing), strict=True):
                found[item.digest] = result
                if isinstance(result, Tensor):
                    self.cache.put(item.digest, result)
        for own, item in needs:
            own.held[item.digest] = found[item.digest]

    def take(self, own: Attached, chunk: Chunk[Any]) -> tuple[list[int], list[Tensor]]:
        """The placeholders of a prepared chunk, counted from its start, and their `[rows, 1 + deepstack, hidden]`."""
        places, pieces = list[int](), []
        for span in own.within(chunk):
            if isinstance(rows := own.held[span.item.digest], Exception):
                raise rows
            wanted = max(s.row + s.stop - s.start for s in own.spans if s.item.digest == span.item.digest)
            if len(rows) != wanted:
                raise EngineError(f"The encoder made {len(rows)} rows for {wanted} placeholders.")
            start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
            places += range(start - chunk.start, stop - chunk.start)
            piece = rows[span.row + start - span.start :][: stop - start].unflatten(1, (-1, self._config.hidden))
            pieces.append(F.pad(piece, (0, 0, 0, 1 + self._config.deepstack - piece.shape[1])))
        ahead = {span.item.digest for span in own.spans if span.stop > chunk.stop}
        own.held = {digest: rows for digest, rows in own.held.items() if digest in ahead}
        return places, pieces
