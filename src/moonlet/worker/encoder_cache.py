"""The encoders' outputs. Each is made once, and handed to every chunk that covers some of its placeholders."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.common.lru import LruCache
from moonlet.inputs.prompt import MediaItem, Span
from moonlet.layers.decoder import DecoderConfig
from moonlet.scheduler.output import Chunk

_CACHE_BYTES = 256 * 2**20

Encoded = Tensor | Exception


class SequenceMedia:
    """One sequence's media. It holds the outputs of the items that it is in the middle of, whatever the cache drops."""

    def __init__(self, spans: Sequence[Span], namespace: bytes) -> None:
        self.spans = spans
        self.namespace = namespace
        self.outputs: dict[bytes, Encoded] = {}  # By the item's digest.

    def spans_in(self, chunk: Chunk) -> list[Span]:
        if not self.spans or chunk.start >= self.spans[-1].stop:
            return []
        return [span for span in self.spans if span.start < chunk.stop and span.stop > chunk.start]


class EncoderCache:
    """An output is shared only within a cache namespace, since a quick answer would tell that it had been seen."""

    def __init__(self, encode: Callable[[Sequence[MediaItem]], list[Encoded]], config: DecoderConfig) -> None:
        self.cache: LruCache[Tensor] = LruCache(_CACHE_BYTES, lambda rows: rows.nbytes)
        self._encode = encode
        self._config = config

    def prepare(self, chunks: Sequence[tuple[SequenceMedia, Chunk]]) -> None:
        """Encodes all that a step lacks in one call, so that the ranks can share the items out."""
        needs = [
            (media, span.item)
            for media, chunk in chunks
            for span in media.spans_in(chunk)
            if span.item.digest not in media.outputs
        ]
        items = {(media.namespace, item.digest): item for media, item in needs}
        outputs: dict[tuple[bytes, bytes], Encoded] = {}
        for key in items:
            if (rows := self.cache.find(key)) is not None:
                outputs[key] = rows
        if missing := [key for key in items if key not in outputs]:
            for key, output in zip(missing, self._encode([items[key] for key in missing]), strict=True):
                outputs[key] = output
                if isinstance(output, Tensor):
                    self.cache.put(key, output)
        for media, item in needs:
            media.outputs[item.digest] = outputs[media.namespace, item.digest]

    def take(self, media: SequenceMedia, chunk: Chunk) -> tuple[list[int], list[Tensor]]:
        """Returns the placeholders of a prepared chunk, counted from its start, and their rows in pieces.

        A piece is `[rows, 1 + deepstack, hidden]`. This raises the error of an item that could not be encoded.
        """
        offsets: list[int] = []
        pieces = []
        for span in media.spans_in(chunk):
            rows = self._checked_output(media, span.item)
            start = max(span.start, chunk.start)
            stop = min(span.stop, chunk.stop)
            offsets += range(start - chunk.start, stop - chunk.start)
            first_row = span.row + start - span.start
            piece = rows[first_row : first_row + stop - start].unflatten(1, (-1, self._config.hidden))
            # An encoder without deepstack features, such as the audio encoder, gets zeros for them.
            pieces.append(F.pad(piece, (0, 0, 0, 1 + self._config.deepstack - piece.shape[1])))
        still_needed = {span.item.digest for span in media.spans if span.stop > chunk.stop}
        media.outputs = {digest: rows for digest, rows in media.outputs.items() if digest in still_needed}
        return offsets, pieces

    def _checked_output(self, media: SequenceMedia, item: MediaItem) -> Tensor:
        rows = media.outputs[item.digest]
        if isinstance(rows, Exception):
            raise rows
        expected = max(span.row + span.stop - span.start for span in media.spans if span.item.digest == item.digest)
        if len(rows) != expected:
            raise EngineError(f"The encoder made {len(rows)} rows for {expected} placeholders.")
        return rows
