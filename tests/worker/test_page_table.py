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
