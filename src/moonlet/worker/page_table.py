"""The pages of every running sequence. They stay on the device, and a step brings only those that are new."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.worker.model_input import ModelInput


class PageTable:
    """A slot is a token's place in the cache: its page times `PAGE_SIZE`, plus its place in that page.

    Each group of layers with a window has one more table, after the first. Columns that have left a window keep the
    numbers of pages that may now be another sequence's.
    """

    def __init__(
        self, num_rows: int, max_pages: int, spare_page: int, device: torch.device, num_tables: int = 1
    ) -> None:
        # One more row holds the spare page, for the rows that pad a batch.
        tables = np.zeros((num_tables, num_rows + 1, max_pages), np.int32)
        tables[:, num_rows, 0] = spare_page
        self.num_tables = num_tables
        self._device = device
        self._padding_row = num_rows
        self._tables = upload(tables, device)
        self._host_table: list[list[int]] = [[] for _ in range(num_rows)] + [[spare_page]]  # It is the first table.
        self._step_rows: list[int] = []
        # The kernels read a row for each chunk. Every table starts at a multiple of 16 bytes.
        self.all_of_step = upload(np.zeros((num_tables, -(-num_rows // 4) * 4, max_pages), np.int32), device)
        self.of_step = self.all_of_step[0, :num_rows]

    def update(self, step: ModelInput, size: int, row_per_token: bool = False) -> None:
        """Takes in the step's new pages, and fills the first `size` rows of `of_step`."""
        own_rows = step.for_each_row(step.table_rows) if row_per_token else step.table_rows
        step_rows = [*own_rows, *[self._padding_row] * (size - len(own_rows))]
        for row, column, page in step.new_pages:
            own = self._host_table[row]
            own += [0] * (column - len(own))  # A sequence with a window may be resumed without its start.
            own[column:] = [page]
        changes = [*((0, *change) for change in step.new_pages), *step.new_window_pages]
        has_same_rows = step_rows == self._step_rows
        if changes:
            # Most steps have one row for each sequence of the step before, so only their new pages need copying.
            has_same_rows = has_same_rows and len(own_rows) == len(step.table_rows)
            self._write(changes, step_rows if has_same_rows else None)
        if not has_same_rows:
            self._gather(step_rows)

    def slots(self, step: ModelInput) -> list[int]:
        """Returns the slot in the first table of each row of the step that was last given to `update`."""
        table = self._host_table
        return [
            table[row][(length - 1) // PAGE_SIZE] * PAGE_SIZE + (length - 1) % PAGE_SIZE
            for row, length in zip(step.for_each_row(step.table_rows), step.lengths, strict=True)
        ]

    def device_slots(self, step: ModelInput, lengths: Tensor) -> Tensor:
        """Returns `[tables, rows]` slots from the lengths on the device, which may include those of padding."""
        padding = [self._padding_row] * (len(lengths) - step.num_rows)
        rows = upload([*step.for_each_row(step.table_rows), *padding], self._device)
        positions = lengths - 1
        return self._tables[:, rows, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def sequence_slots(self, row: int, positions: Iterable[int]) -> list[int]:
        pages = self._host_table[row]
        return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]

    def _write(self, changes: Sequence[tuple[int, int, int, int]], step_rows: list[int] | None) -> None:
        """Each change is a table, a row, a column and a page. With `step_rows`, it also goes into `all_of_step`."""
        tables, rows, columns, pages = upload(np.array(changes, np.int32), self._device).unbind(1)
        self._tables[tables, rows, columns] = pages
        if step_rows:
            place_of = dict(zip(step_rows, count()))
            places = upload(np.array([place_of[row] for _, row, _, _ in changes], np.int32), self._device)
            self.all_of_step[tables, places, columns] = pages

    def _gather(self, step_rows: list[int]) -> None:
        self._step_rows = step_rows
        width = max([len(self._host_table[row]) for row in step_rows])  # No other table has more columns.
        gathered = self._tables[..., :width].index_select(1, upload(step_rows, self._device))
        self.all_of_step[:, : len(step_rows), :width] = gathered
