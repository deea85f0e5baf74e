"""The pages of every running sequence. They stay on the device, and a step brings only those that are new."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.worker.model_input import ModelInput


class PageTable:
    """A slot is a token's place in the cache: its page times `PAGE_SIZE`, plus its place in that page."""

    def __init__(self, num_rows: int, max_pages: int, spare_page: int, device: torch.device) -> None:
        # One more row holds the spare page, for the rows that pad a batch.
        table = np.zeros((num_rows + 1, max_pages), np.int32)
        table[num_rows, 0] = spare_page
        self._device = device
        self._padding_row = num_rows
        self._table = upload(table, device)
        self._host_table: list[list[int]] = [[] for _ in range(num_rows)] + [[spare_page]]
        self._step_rows: list[int] = []
        self.of_step = upload(np.zeros((num_rows, max_pages), np.int32), device)  # The kernels read a row per chunk.

    def update(self, step: ModelInput, size: int, row_per_token: bool = False) -> None:
        """Takes in the step's new pages, and fills the first `size` rows of `of_step`."""
        own_rows = step.for_each_row(step.table_rows) if row_per_token else step.table_rows
        step_rows = [*own_rows, *[self._padding_row] * (size - len(own_rows))]
        if step.new_pages:
            for row, column, page in step.new_pages:
                self._host_table[row][column:] = [page]
            rows, columns, pages = upload(np.array(step.new_pages, np.int32), self._device).unbind(1)
            self._table[rows, columns] = pages
        elif step_rows == self._step_rows:
            return
        self._step_rows = step_rows
        width = max(len(self._host_table[row]) for row in step_rows)
        self.of_step[:size, :width] = self._table[:, :width].index_select(0, upload(step_rows, self._device))

    def slots(self, step: ModelInput) -> list[int]:
        """Returns the slot of each row of the step that was last given to `update`."""
        table = self._host_table
        return [
            table[row][(length - 1) // PAGE_SIZE] * PAGE_SIZE + (length - 1) % PAGE_SIZE
            for row, length in zip(step.for_each_row(step.table_rows), step.lengths, strict=True)
        ]

    def device_slots(self, step: ModelInput, lengths: Tensor) -> Tensor:
        """Returns the same for rows whose lengths only the device knows."""
        rows = upload(step.for_each_row(step.table_rows), self._device)
        positions = lengths - 1
        return self._table[rows, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def sequence_slots(self, row: int, positions: Iterable[int]) -> list[int]:
        pages = self._host_table[row]
        return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]
