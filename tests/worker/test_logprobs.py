import math

import pytest
import torch

from moonlet.worker.logprobs import PendingLogprobs


def test_each_row_has_its_value_its_rank_and_as_many_alternatives_as_it_asks_for():
    values = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log().expand(2, -1)
    first, second = PendingLogprobs(values, torch.tensor([4, 1]), [2, 0]).read()
    assert (math.exp(first.value), first.rank, second.rank, second.top) == (pytest.approx(0.15), 3, 1, ())
    assert [(token, round(math.exp(value), 5)) for token, value in first.top] == [(1, 0.4), (3, 0.3)]
