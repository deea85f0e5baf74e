"""What a decoder is to compute in one step."""

from collections.abc import Sequence
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from moonlet.scheduler.output import Chunk


class ModelInput(NamedTuple):
    """This is plain data, which goes to every rank. A row is a token's place among all those of the step."""

    # These four have a value for each chunk.
    table_rows: Sequence[int]  # Where its pages stand in the page table.
    starts: Sequence[int]
    stops: Sequence[int]
    num_logits: Sequence[int]  # The logits of this many of its last rows are wanted.

    new_pages: Sequence[tuple[int, int, int]]  # Each change to the page table is a row, a column and a page.
    positions: NDArray[Any]  # float32 [rows, axes], with as many axes as the decoder's rotary embedding has.
    tokens: Sequence[int] = ()
    media_rows: Sequence[int] = ()  # The rows that an encoder fills.
    scored_rows: Sequence[int] = ()  # The rows whose final states give prompt logprobs.
    captured_layers: Sequence[int] = ()  # The layers whose input states are wanted for every row.
    adapter_ids: Sequence[int] = ()  # It has one for each chunk, and 0 for the base model.
    # These say which `DeviceInputs` rank 0 has, so that the other ranks can receive them.
    has_device_tokens: bool = False
    has_rewind: bool = False
    new_window_pages: Sequence[tuple[int, int, int, int]] = ()  # Each is a page table, a row, a column and a page.
    # These have a value for each chunk, as in `Chunk`. They may be empty if all are 0.
    num_replayed: Sequence[int] = ()
    num_tentative: Sequence[int] = ()

    @classmethod
    def of(cls, chunks: Sequence[Chunk], positions: NDArray[Any], **fields: Any) -> "ModelInput":
        return cls(
            [chunk.row for chunk in chunks],
            [chunk.start for chunk in chunks],
            [chunk.stop for chunk in chunks],
            [chunk.num_logits for chunk in chunks],
            page_table_changes(chunks),
            positions,
            new_window_pages=[
                (table, chunk.row, column, page)
                for chunk in chunks
                if chunk.new_window_pages
                for table, column, page in chunk.new_window_pages
            ],
            num_replayed=_unless_zeros([chunk.num_replayed for chunk in chunks]),
            num_tentative=_unless_zeros([chunk.num_tentative for chunk in chunks]),
            **fields,
        )

    @property
    def num_rows(self) -> int:
        return len(self.positions)

    @property
    def only_decodes(self) -> bool:
        """Whether every row is a text token whose logits are wanted. Such a step can be replayed."""
        return len(self.positions) == sum(self.num_logits) and not self.media_rows

    @property
    def query_starts(self) -> list[int]:
        """Each chunk's first row, and then the number of rows."""
        return [0, *accumulate(map(sub, self.stops, self.starts))]

    @property
    def logit_rows(self) -> list[int]:
        ends = self.query_starts[1:]
        return [row for end, count in zip(ends, self.num_logits, strict=True) for row in range(end - count, end)]

    @property
    def output_rows(self) -> list[int]:
        """The rows whose final states are read."""
        return [*self.logit_rows, *self.scored_rows]

    @property
    def lengths(self) -> Sequence[int]:
        """How many tokens each row sees, itself included."""
        if len(self.positions) == len(self.stops):
            return self.stops
        return [index + 1 for start, stop in zip(self.starts, self.stops, strict=True) for index in range(start, stop)]

    def for_each_row(self, values: Sequence[int]) -> Sequence[int]:
        """Repeats each chunk's value for all its rows."""
        if len(self.positions) == len(self.stops):
            return values
        chunks = zip(values, self.starts, self.stops, strict=True)
        return [value for value, start, stop in chunks for _ in range(start, stop)]


class DeviceInputs(NamedTuple):
    """The inputs of a step that are tensors. The host never waits for their values."""

    embeds: Tensor | None = None  # [rows, hidden]. They take the place of tokens.
    media: Tensor | None = None  # [media rows, 1 + deepstack, hidden]: the embeddings, then the deepstack features.
    tokens: Tensor | None = None  # int32 [rows]. They replace `ModelInput.tokens` if the device alone knows some.
    rewind: Tensor | None = None  # int32 [rows]. Each row moves back by this many rejected draft tokens.


def page_table_changes(chunks: Sequence[Chunk]) -> list[tuple[int, int, int]]:
    return [
        (chunk.row, column, page)
        for chunk in chunks
        if chunk.new_pages
        for column, page in enumerate(chunk.new_pages, chunk.first_new_page)
    ]


def _unless_zeros(values: list[int]) -> list[int]:
    return values if any(values) else []
