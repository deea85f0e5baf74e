"""What the engine needs of a text encoder, and the batch that it takes."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.interface import Ops
from moonlet.models.pooling.heads import Dense


class PackedBatch(NamedTuple):
    """Sequences that follow each other without padding. All arrays are int32."""

    tokens: NDArray[Any]  # [tokens]
    positions: NDArray[Any]  # [tokens]: each sequence counts from 0
    token_types: NDArray[Any]  # [tokens]: 1 in the second text of a pair, and otherwise 0
    lengths: NDArray[Any]  # [sequences]
    starts: NDArray[Any]  # [sequences + 1]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], second_starts: Sequence[int | None]) -> "PackedBatch":
        """`second_starts` says where each sequence's tokens of type 1 begin, if it has any."""
        lengths = np.array([len(tokens) for tokens in sequences], np.int32)
        starts = np.concatenate(([0], np.cumsum(lengths))).astype(np.int32)
        tokens = np.fromiter(chain.from_iterable(sequences), np.int32, starts[-1])
        positions = np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], lengths)
        borders = [length if start is None else start for length, start in zip(lengths, second_starts, strict=True)]
        token_types = (positions >= np.repeat(borders, lengths)).astype(np.int32)
        return cls(tokens, positions, token_types, lengths, starts)


class TextEncoder(Protocol):
    ops: Ops
    vocabulary: int
    hidden_size: int
    max_length: int
    token_bytes: int  # A bound on the working memory for each token of a batch.
    head: list[Dense]

    def __call__(self, batch: PackedBatch) -> Tensor:
        """Returns the final states, as float32 `[tokens, hidden]`."""
