import pytest
import torch

from fixtures.low_rank import LOW_RANK_FORMS, check_addends, check_low_rank


@pytest.mark.parametrize("form", LOW_RANK_FORMS)
def test_each_row_gets_the_update_of_its_own_adapter(native, form):
    check_low_rank(native(), form)
    check_low_rank(native(), form, torch.bfloat16, tolerance=6e-3)
    check_low_rank(native(), form, torch.int8, tolerance=2e-2)


def test_segments_are_cut_when_threads_outnumber_them(native):
    check_low_rank(native(threads=9), "plain")


def test_an_addend_counts_before_the_activation(native):
    check_addends(native(), tokens=7)
