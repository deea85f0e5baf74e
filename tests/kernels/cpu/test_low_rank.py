import pytest
import torch

from fixtures.low_rank import LOW_RANK_FORMS, check_addends, check_low_rank
from moonlet.kernels.interface import CPU
from moonlet.kernels.low_rank import LowRankTable, Segment


@pytest.mark.parametrize("form", LOW_RANK_FORMS)
def test_each_row_gets_the_update_of_its_own_adapter(native, form):
    check_low_rank(native(), form)
    check_low_rank(native(), form, torch.bfloat16, tolerance=6e-3)
    check_low_rank(native(), form, torch.int8, tolerance=2e-2)


def test_segments_are_cut_when_threads_outnumber_them(native):
    check_low_rank(native(threads=9), "plain")


def test_integer_sums_do_not_overflow(native):
    """All values are the largest that they can be, and there are more of them than an int32 can add up."""
    rank = 520
    inputs = 16700
    table = LowRankTable((1, 3, inputs), 1, 1, torch.int8, CPU)
    factors = torch.ones(1, rank, inputs), torch.ones(1, 3, rank), torch.ones(1, rank)
    table.set_slot(0, [Segment.pack(*factors, 0, torch.int8)])
    out = torch.zeros(1, 3)
    native().low_rank(torch.ones(1, inputs), table, torch.zeros(1, dtype=torch.int32), out)
    torch.testing.assert_close(out, torch.full((1, 3), float(rank * inputs)), rtol=1e-4, atol=0)


def test_an_addend_counts_before_the_activation(native):
    check_addends(native(), tokens=7)
