"""The pages of every running sequence. They stay on the device, and a step brings only those that are new."""

from collections.abc import Sequence

import numpy as np
import torch

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.worker.step import Step


class PageTable:
    def __init__(self, rows: int, width: int, spare_page: int, device: torch.device) -> None:
        """One more row holds the spare page, where a padded step's extra rows write and read."""
        table = np.zeros((rows + 1, width), np.int32)
        table[rows, 0] = spare_page
        self._table, self._padding = upload(table, device), rows
        self._pages: list[list[int]] = [*([] for _ in range(rows)), [spare_page]]  # the host's copy
        self._order: list[int] = []
        self.of_step = upload(np.zeros((rows, width), np.int32), device)  # a row for each chunk, as kernels want it

    def update(self, step: Step, size: int, by_token: bool = False) -> None:
        """Make `of_step` that of this step, padded to `size`. If `by_token`, each token counts as a chunk."""
        device, own = self._table.device, step.table_row_of_each if by_token else step.table_rows
        order = [*own, *[self._padding] * (size - len(own))]
        if step.new_pages:
            for row, column, page in step.new_pages:
                self._pages[row][column:] = [page]
            rows, columns, pages = upload(np.array(step.new_pages, np.int32), device).unbind(1)
            self._table[rows, columns] = pages
        elif order == self._order:
            return
        self._order, widest = order, max(len(self._pages[row]) for row in order)
        self.of_step[:size, :widest] = self._table[:, :widest].index_select(0, upload(order, device))

    def slots(self, step: Step) -> list[int]:
        """Where in the cache the rows of the step last given to `update` go."""
        table = self._pages
        return [
            table[row][(length - 1) // PAGE_SIZE] * PAGE_SIZE + (length - 1) % PAGE_SIZE
            for row, length in zip(step.table_row_of_each, step.lengths, strict=True)
        ]


def slot(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
