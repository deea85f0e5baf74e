import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.interface import EXACT
from tests.kernels.gpu.common import HALF, SIXTEEN_BITS, backend, both, close


@pytest.mark.parametrize("name", FORMATS)
def test_float32_weights_are_exactly_the_stored_ones(name):
    ops, matrix, out = backend(), random_matrix(FORMATS[name], 32, 512), torch.ones(4, 512)
    ops.embed(ops.pack([matrix], 1), torch.tensor([7, 36, 4, 37]).int(), 1.0, out, first=5)
    assert torch.equal(out[:2], matrix.float()[[2, 31]]) and not out[2:].any()


@pytest.mark.parametrize(
    ("precision", "architecture"), [(SIXTEEN_BITS[-1], "sm_90"), (HALF, "gfx950"), (EXACT, "sm_80")]
)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_multiplies(name, precision, architecture):
    inputs = 256 if precision == EXACT else 512
    x, matrices = torch.randn(3, 2, inputs) / inputs**0.5, [random_matrix(FORMATS[name], 48, inputs) for _ in range(3)]
    pairs = both(backend(precision, 1, architecture), matrices, gated=True)
    close(*(ops.linear(x, weight, first=1) for ops, weight in pairs), precision)


@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 16), (3, 32), (5, 32), (6, 16), (4, 96)])
@pytest.mark.parametrize("inputs", [96, 192])
def test_rows_that_are_no_whole_number_of_spans(bits, group_size, inputs, architecture):
    x, matrix = torch.randn(2, inputs), random_matrix(WeightFormat(bits, torch.float16, group_size), 5, inputs)
    close(*(ops.linear(x, weight) for ops, weight in both(backend(HALF, 1, architecture), [matrix])), HALF)
