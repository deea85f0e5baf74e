import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.feedback import RoundingGroup, round_group


def group_of(outputs, bits, feedback=0.1):
    targets = torch.randn(32, outputs)
    super_scales = targets.abs().amax(0) / 2 ** (bits - 1) / 90
    return RoundingGroup(targets, torch.randn(32, 32).triu(1) * feedback, torch.rand(32) + 0.5, super_scales)


def cost(group, levels, scales):
    """Each output's |e L|^2, where L is the Cholesky factor that the group stands for."""
    errors = group.targets - levels * scales * group.super_scales
    return group.costs @ ((torch.eye(32) + group.feedback) @ errors).square()


@pytest.mark.parametrize(("outputs", "bits", "candidates"), [(3, 4, 1), (301, 4, 16), (64, 5, 6)])
def test_the_kernel_rounds_as_the_reference_does(native, outputs, bits, candidates):
    group = group_of(outputs, bits)
    peak_levels = torch.linspace(-1.08, -0.86, candidates) * 2 ** (bits - 1)
    levels, scales = native().round_group(group, bits, peak_levels)
    expected_levels, expected_scales = round_group(group, bits, peak_levels)
    # Sums in another order may tip a tie, which then changes the rest of that output.
    same = (levels == expected_levels).all(0) & (scales == expected_scales)
    assert same.float().mean() > 0.98


def test_more_candidates_never_cost_more(native):
    group = group_of(100, 4)
    peak_levels = torch.linspace(-8.7, -6.9, 7)
    singly = [cost(group, *native().round_group(group, 4, level[None])) for level in peak_levels]
    assert_close(cost(group, *native().round_group(group, 4, peak_levels)), torch.stack(singly).amin(0))


def test_without_feedback_each_weight_goes_to_the_nearest_level(native):
    group = group_of(20, 4, feedback=0)
    levels, scales = native().round_group(group, 4, torch.tensor([-6.5]))
    assert (group.targets / (scales * group.super_scales) - levels).abs().max() <= 0.5001


def test_an_output_of_zeros_stays_zero(native):
    group = group_of(9, 4)
    group.targets[:, 4] = 0
    group.super_scales[4] = 0
    for round in native().round_group, round_group:
        levels, scales = round(group, 4, torch.tensor([-8.0, -7.0]))
        assert not levels[:, 4].any() and scales[4] == 0
