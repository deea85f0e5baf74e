import torch

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.interface import CPU_DEFAULT
from moonlet.kernels.reference import Reference
from moonlet.weights.super_weights import protect_super_weights


def rounded(weights):
    return Reference(CPU_DEFAULT).quantize(weights, WeightFormat(4, hadamard=True))


def test_the_inputs_of_super_weights_lose_most_of_their_error_and_the_others_gain_little():
    weights = torch.randn(512, 96)
    weights[7, 40], weights[300, 45], weights[9, 70] = 60, -60, 60
    plain = rounded(weights)
    before, after = (
        (each.float() - weights)[10:300].square().mean(0) for each in (plain, protect_super_weights(plain, weights))
    )
    assert (after < before / 5)[[40, 45, 70]].all()
    assert after.mean() < 1.6 * before.mean()
    assert torch.equal(after[:32], before[:32])


def test_float32_weights_are_left_as_they_are_and_round_as_bfloat16_ones_do():
    """A checkpoint that is already quantized, as in FP8, also arrives as float32."""
    narrow = torch.randn(512, 64).bfloat16()
    narrow[7, 40] = -60
    wide = narrow.float()
    plain = rounded(narrow)
    assert torch.equal(protect_super_weights(plain, wide).values, protect_super_weights(plain, narrow).values)
    assert torch.equal(wide, narrow.float())


def test_a_matrix_without_them_is_left_alone():
    weights = torch.randn(512, 64)
    weights[:, 3], weights[5, 9] = 0, 11  # ten times its input's root mean square
    assert protect_super_weights(plain := rounded(weights), weights) is plain


def test_a_group_of_zeros_stays_zeros():
    weights = torch.zeros(512, 32)
    weights[1, 2] = 1
    result = protect_super_weights(rounded(weights), weights).float()
    assert abs(result[1, 2] - 1) < 0.01 and not result[2:].any()
