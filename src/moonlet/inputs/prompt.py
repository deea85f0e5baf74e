"""A prompt as the engine takes it: tokens, their positions, and the media that fill placeholders."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class MediaItem:
    """One input of an encoder: an image, a tile, a few frames, a sound."""

    kind: str
    data: NDArray[Any]
    cost: int  # positions that the encoder attends over, which is what the step's budget counts
    digest: bytes
    bidirectional: bool = False  # in the decoder its tokens all see each other, so a step must take them together

    @classmethod
    def of(cls, kind: str, data: NDArray[Any], cost: int, bidirectional: bool = False) -> MediaItem:
        # The shape is part of the key: 30x150 and 150x30 can hold the same bytes.
        digest = hashlib.sha256(f"{kind} {data.dtype} {data.shape}".encode())
        digest.update(data.tobytes())
        return cls(kind, data, cost, digest.digest(), bidirectional)


@dataclass(frozen=True)
class Span:
    """Placeholders [start, stop) take the item's encoder rows from `row` on.

    An item has several spans when something else is interleaved with it, as video is with sound.
    """

    start: int
    stop: int
    item: MediaItem
    row: int = 0


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    spans: Sequence[Span] = ()  # in order
    # float32 [tokens, axes]. None means 0, 1, 2, ...; either way the reply counts on from the largest.
    positions: NDArray[Any] | None = None
    branch_points: Sequence[int] = ()  # later prompts are likely to share exactly this many tokens with it
