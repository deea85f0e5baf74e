import pytest
import torch

from fixtures.low_rank import LOW_RANK_FORMS, check_addends, check_low_rank
from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference


@pytest.mark.parametrize("form", LOW_RANK_FORMS)
def test_each_row_gets_the_update_of_its_own_adapter(form):
    check_low_rank(Reference(EXACT), form)
    check_low_rank(Reference(EXACT), form, torch.int8, tolerance=2e-2)


def test_an_addend_counts_before_the_activation():
    check_addends(Reference(EXACT), tokens=3)
