"""What a decoder is to compute, as plain data that can go to other ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.scheduler.scheduler import Chunk


class Step(NamedTuple):
    """A row is a token's place among all those of the step."""

    chunks: Sequence[Chunk]
    positions: NDArray[Any]  # float32 [rows, axes], with as many axes as the decoder's rotary has
    tokens: Sequence[int] = ()  # -1 - n stands for the nth token of the last draw, which is still on the device
    media: Sequence[int] = ()  # the rows that an encoder fills
    scored: Sequence[int] = ()  # the rows whose final states are wanted

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(chunk.stop - chunk.start for chunk in self.chunks)]

    @property
    def sampled(self) -> list[int]:
        """The rows whose logits are wanted."""
        return [stop - 1 for chunk, stop in zip(self.chunks, self.starts[1:], strict=True) if chunk.samples]

    @property
    def slots(self) -> list[int]:
        return [slot(chunk.pages, place) for chunk in self.chunks for place in range(chunk.start, chunk.stop)]

    @property
    def lengths(self) -> list[int]:
        return [place + 1 for chunk in self.chunks for place in range(chunk.start, chunk.stop)]

    def arrays(self) -> dict[str, NDArray[Any]]:
        lists = {
            "chunks": [(chunk.start, chunk.stop, chunk.samples, len(chunk.pages)) for chunk in self.chunks],
            "pages": list(chain.from_iterable(chunk.pages for chunk in self.chunks)),
            **{name: getattr(self, name) for name in ("tokens", "media", "scored")},
        }
        return {name: np.array(values, np.int32) for name, values in lists.items()} | {"positions": self.positions}

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> "Step":
        rows, pages = arrays["chunks"].tolist(), arrays["pages"].tolist()
        borders = pairwise([0, *accumulate(row[3] for row in rows)])
        chunks = [Chunk(0, row[0], row[1], pages[a:b], bool(row[2])) for row, (a, b) in zip(rows, borders, strict=True)]
        return cls(chunks, arrays["positions"], *(arrays[name].tolist() for name in ("tokens", "media", "scored")))


def slot(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
