import pytest
import torch

from fixtures.low_rank import LOW_RANK_FORMS, check_addends, check_low_rank


@pytest.mark.parametrize("form", LOW_RANK_FORMS)
def test_each_row_gets_the_update_of_its_own_adapter(gpu, form):
    check_low_rank(gpu(), form)


def test_a_row_is_shared_among_programs(gpu, monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.low_rank._COLUMNS", 64)
    check_low_rank(gpu(), "plain", torch.float16, tolerance=1e-3)


@pytest.mark.parametrize("tokens", [2, 17], ids=["unsorted", "sorted"])
def test_an_addend_counts_before_the_activation(gpu, tokens):
    check_addends(gpu(), tokens)
