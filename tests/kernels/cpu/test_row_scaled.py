"""moonlet's own int4 and int5, against `Matrix.float`."""

import pytest
import torch
from torch.testing import assert_close

from fixtures.formats import random_matrix
from moonlet.kernels.formats import INT4, INT5, for_rounded_activations
from moonlet.kernels.matrix import Matrix, hadamard_matrix

FORMATS = {"int4": for_rounded_activations(INT4), "int5": for_rounded_activations(INT5)}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def transformed_to(values):
    """The activations that the Hadamard transform turns into these."""
    return (values.unflatten(1, (-1, 32)) @ hadamard_matrix(values.device) / 32).flatten(1)


@each_format
@pytest.mark.parametrize("inputs", [64, 96, 256, 576])  # an odd number of groups takes the general tiles
def test_only_the_activations_are_rounded_and_alike_in_any_batch(native, format, inputs):
    ops = native(exact=False)
    matrix = random_matrix(format, 70, inputs)
    weight = ops.pack([matrix], 1)
    # Each group peaks at 127, beside a zero, and its sizes add up to less than 2031. So rounding changes nothing.
    values = torch.randint(-60, 61, (23, inputs)).float()
    values[:, 6::32] = 127
    values[:, 7::32] = 0
    scales = 2.0 ** torch.randint(-8, -5, (23, 3)).repeat_interleave(256, dim=1)[:, :inputs]
    x = transformed_to(values * scales)
    together = ops.linear(x, weight)
    assert_close(together, x @ matrix.float().T, atol=1e-3, rtol=1e-5)
    for tokens in range(1, 15):
        assert torch.equal(ops.linear(x[:tokens], weight), together[:tokens])


def test_a_tile_may_be_left_with_fewer_tokens_than_the_first_of_a_strip_takes(native):
    """Rows this long are taken 24 at a time, which leaves one."""
    ops = native(exact=False)
    weight = ops.pack([random_matrix(FORMATS["int4"], 8, 8192)], 1)
    x = torch.randn(25, 8192)
    assert torch.equal(ops.linear(x, weight)[24:], ops.linear(x[24:], weight))


@each_format
@pytest.mark.parametrize("tokens", [1, 11, 13])
def test_the_largest_codes_scales_and_activations_do_not_overflow(native, format, tokens):
    ops = native(exact=False)
    codes = torch.tensor([0, 0, 2**format.bits - 1, 2**format.bits - 1], dtype=torch.uint8)[:, None].repeat(1, 256)
    scales = torch.tensor([[127], [-128], [127], [-128]])
    matrix = Matrix.from_codes(format, codes, scales, super_scales=torch.ones(1))
    weight = ops.pack([matrix], 1)
    for size in 1.0, -1.0:
        x = transformed_to(torch.full((tokens, 256), size))
        assert_close(ops.linear(x, weight), x @ matrix.float().T, atol=0, rtol=0.01)


@each_format
def test_the_widest_rows_of_real_models_do_not_overflow(native, format):
    """One total of 32 bits for a whole row would overflow after 16,500."""
    ops = native(exact=False)
    codes = torch.zeros(2, 33792, dtype=torch.uint8)
    matrix = Matrix.from_codes(format, codes, torch.tensor([[127], [-128]]), super_scales=torch.ones(1))
    weight = ops.pack([matrix], 1)
    x = transformed_to(torch.ones(7, 33792))
    for tokens in 1, 7:
        assert_close(ops.linear(x[:tokens], weight), x[:tokens] @ matrix.float().T, atol=0, rtol=0.01)


@each_format
def test_nan_and_zero_activations_survive_rounding(native, format):
    ops = native(exact=False)
    x = torch.zeros(3, 320)
    x[1:, 40] = torch.tensor([torch.nan, torch.inf])
    y = ops.linear(x, ops.pack([random_matrix(format, 5, 320)], 1))
    assert (y[0] == 0).all() and y[1].isnan().all() and not y[2].isfinite().any()


@each_format
def test_an_outlier_costs_far_less_in_the_activations_than_in_the_weights(native, format):
    """It coarsens eight groups. Each of their 256 inputs errs by 1/2490 of it, or by twice that for int5, whose sums
    are limited. That is 1/156 or 1/78 in all, where the outlier's own weight errs by 1/12 or 1/25."""
    ops = native(exact=False)
    weights = torch.randn(64, 512)
    x = torch.randn(20, 512)
    x[:, 5] = 300
    matrix = ops.quantize(weights, format)
    with_exact_activations = x @ matrix.float().T
    rounding = ops.linear(x, ops.pack([matrix], 1)) - with_exact_activations
    assert rounding.norm() < 0.4 * (with_exact_activations - x @ weights.T).norm()


@each_format
@pytest.mark.parametrize("gated", [False, True])
def test_reading_undoes_writing(native, format, gated):
    packer = native(exact=False).packer
    matrix = random_matrix(format, 80, 320)
    data = torch.zeros(packer.nbytes(matrix.spec(gated)), dtype=torch.uint8)
    packer.write(matrix, gated, data)
    assert_close(packer.read(matrix.spec(gated), data).tensors, matrix.tensors, rtol=0, atol=0)
