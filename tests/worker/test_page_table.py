import random

import numpy as np
import torch

from moonlet.worker.model_input import ModelInput
from moonlet.worker.page_table import PageTable


def test_pages_stay_between_steps_whatever_the_order_and_a_row_can_be_taken_over():
    table = PageTable(3, 4, 99, torch.device("cpu"))

    def run(rows, starts, stops, new_pages, size):
        positions = np.zeros((sum(stops) - sum(starts), 1), np.float32)
        step = ModelInput(rows, starts, stops, [1] * len(rows), new_pages, positions)
        table.update(step, size)
        assert table.device_slots(step, torch.tensor(step.lengths)).tolist() == [table.slots(step)]
        return table.slots(step)

    assert run([2, 0], [15, 0], [17, 1], [(2, 0, 7), (2, 1, 5), (0, 0, 3)], 2) == [7 * 16 + 15, 5 * 16, 3 * 16]
    assert run([0, 2], [1, 17], [2, 18], [], 3) == [3 * 16 + 1, 5 * 16 + 1]
    assert table.of_step[:, 0].tolist() == [3, 7, 99] and table.of_step[1, 1] == 5
    assert run([0, 2], [2, 0], [3, 1], [(2, 0, 8)], 3) == [3 * 16 + 2, 8 * 16]
    assert table.of_step[:, 0].tolist() == [3, 8, 99]


def test_a_step_sees_its_new_pages_whether_or_not_it_has_the_rows_of_the_last():
    table = PageTable(4, 40, 99, torch.device("cpu"), num_tables=2)
    generator = random.Random(0)
    pages = {row: [] for row in range(3)}
    for page in range(40):
        rows = generator.choice([[0, 1], [0, 1], [0, 1], [2, 0]])
        row = generator.choice(rows)
        change = row, len(pages[row]), page
        pages[row].append(page)
        lengths = [generator.choice([1, 1, 1, 2]), 1]  # A draft token takes a row of its own.
        positions = np.zeros((sum(lengths), 1), np.float32)
        step = ModelInput(rows, [0, 0], lengths, lengths, [change], positions, new_window_pages=[(1, *change)])
        table.update(step, 3, row_per_token=True)
        for place, own in enumerate(step.for_each_row(rows)):
            assert table.all_of_step[:, place, : len(pages[own])].tolist() == [pages[own]] * 2
