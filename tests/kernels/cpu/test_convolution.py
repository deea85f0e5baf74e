import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference

REFERENCE = Reference(EXACT)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "dilation"),
    [
        ((2, 460, 24), 70, (7,), 1, 9),  # more rows than a task takes
        ((1, 7, 300), 1, (7,), 1, 1),
        ((3, 5, 9), 33, (1,), 1, 1),
        ((2, 8, 11, 20), 20, (3, 2), 2, 1),
    ],
)
def test_convolution(native, exact, shape, outputs, size, stride, dilation):
    x, weight, bias = (
        torch.randn(shape),
        torch.randn(outputs, shape[-1], *size).bfloat16().float(),
        torch.randn(outputs),
    )
    got, wanted = (
        ops.convolve(x, ops.pack_filter(weight), bias, "gelu", stride, dilation) for ops in (native(exact), REFERENCE)
    )
    # An output's deviation is the root of its number of terms, and int16 errs by under 1/4096 of that on each side.
    assert_close(got, wanted, atol=weight[0].numel() ** 0.5 * (1e-5 if exact else 1e-3), rtol=0)


def test_a_convolution_has_the_same_bits_in_any_piece_and_batch(native):
    ops, x, bias = native(exact=False), torch.randn(3, 500, 40), torch.randn(40)
    filter = ops.pack_filter(torch.randn(40, 40, 7))
    whole, piece = (ops.convolve(some, filter, bias, None, 1, 3) for some in (x, x[1:2, 100:121]))
    assert torch.equal(piece, whole[1:2, 100:103])


@pytest.mark.parametrize("width", [3, 16, 45])
def test_snake(native, width):
    x, frequencies, heights = torch.randn(200, width + 1)[:, 1:] * 9, torch.rand(width) * 30, torch.rand(width)
    assert_close(native().snake(x, frequencies, heights), REFERENCE.snake(x, frequencies, heights), atol=4e-6, rtol=0)
