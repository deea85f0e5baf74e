"""What a decoder is to compute, as plain data that can go to other ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moonlet.scheduler.scheduler import Chunk


class Step(NamedTuple):
    """A row is a token's place among all those of the step. The first four fields have a value for each chunk."""

    table_rows: Sequence[int]  # where its pages stand in the page table
    starts: Sequence[int]
    stops: Sequence[int]
    samples: Sequence[int]  # the logits of so many of its last tokens are wanted
    new_pages: Sequence[Sequence[int]]  # what changes in the page table: row, column and page
    positions: NDArray[Any]  # float32 [rows, axes], with as many axes as the decoder's rotary has
    tokens: Sequence[int] = ()  # -1 - n stands for the nth token of the last draw, which is still on the device
    media: Sequence[int] = ()  # the rows that an encoder fills
    scored: Sequence[int] = ()  # the rows whose final states are wanted

    @classmethod
    def of(cls, chunks: Sequence[Chunk[Any]], positions: NDArray[Any], *rest: Sequence[int]) -> "Step":
        sequences, starts, stops, samples, _, _ = zip(*chunks, strict=True)
        new_pages = [
            (sequence.row, column, pages[column])
            for sequence, _, _, _, pages, listed in chunks
            if listed < len(pages)
            for column in range(listed, len(pages))
        ]
        return cls([sequence.row for sequence in sequences], starts, stops, samples, new_pages, positions, *rest)

    @property
    def query_starts(self) -> list[int]:
        """Each chunk's first row, and then the number of rows."""
        return [0, *accumulate(map(sub, self.stops, self.starts))]

    @property
    def sampled(self) -> list[int]:
        """The rows whose logits are wanted."""
        ends = zip(self.query_starts[1:], self.samples, strict=True)
        return [row for end, samples in ends for row in range(end - samples, end)]

    @property
    def lengths(self) -> Sequence[int]:
        """How many tokens each row sees."""
        if len(self.positions) == len(self.stops):
            return self.stops
        return [place + 1 for chunk in zip(self.starts, self.stops, strict=True) for place in range(*chunk)]

    @property
    def table_row_of_each(self) -> Sequence[int]:
        if len(self.positions) == len(self.stops):
            return self.table_rows
        return [row for row, *span in zip(self.table_rows, self.starts, self.stops, strict=True) for _ in range(*span)]

    def arrays(self) -> dict[str, NDArray[Any]]:
        lists = {name: np.array(values, np.int32) for name, values in self._asdict().items() if name != "positions"}
        return lists | {"positions": self.positions}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Step":
        fields: dict[str, Any] = {name: array.tolist() for name, array in arrays.items() if name != "positions"}
        return cls(positions=arrays["positions"], **fields)
