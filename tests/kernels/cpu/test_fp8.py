"""FP8 weights that are multiplied as int16."""

import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.formats import ROW, WeightFormat
from moonlet.kernels.matrix import Matrix

E4M3 = torch.float8_e4m3fn
FINITE = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(E4M3).float()


def fp8_matrix(values, group_size=ROW, dtype=torch.float32):
    format = WeightFormat(8, dtype, group_size, fp8=True)
    shape, _ = format.tensors(*values.shape)["scales"]
    return Matrix.from_codes(format, values.to(E4M3), (torch.rand(shape) + 0.5) / 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_value_is_kept_if_it_is_within_120_times_of_its_groups_peak(native, dtype):
    """The peak becomes at least 240 and at most 448, and values are then rounded to quarters, which e4m3 is from 2.

    Scales of float16 stay as they are, so there the peak might as well be 448.
    """
    peaks = FINITE[FINITE > 0, None]
    values = torch.cat([FINITE, torch.zeros(2)]).clamp(-peaks, peaks)
    matrix = fp8_matrix(values, dtype=dtype)
    packer = native(exact=False).packer
    data = torch.zeros(packer.nbytes(matrix.spec()), dtype=torch.uint8)
    packer.write(matrix, False, data)
    errors = (packer.read(matrix.spec(), data).float() - matrix.float()).abs() / matrix.scales
    if dtype == torch.float16:
        peaks = torch.full_like(peaks, 448)
    assert not errors[values.abs() >= peaks / 120].any()
    assert (errors <= peaks / 240 / 8 * 1.001).all()


@pytest.mark.parametrize(("group_size", "inputs"), [(16, 96), (128, 640), (ROW, 608), (512, 1024)])
def test_products_are_far_closer_than_fp8_itself_and_alike_in_any_batch(native, group_size, inputs):
    """An activation errs by up to 1/1088 of the root mean square, and uniformly, which makes 1/1884."""
    ops = native(exact=False)
    matrix = fp8_matrix(torch.randn(70, inputs) * torch.logspace(-1, 1.9, 70)[:, None], group_size)
    weight = ops.pack([matrix], 1)
    x = torch.randn(30, inputs)
    together = ops.linear(x, weight)
    wanted = x @ matrix.float().T
    assert ((together - wanted).norm(dim=0) < 1e-3 * wanted.norm(dim=0)).all()
    for tokens in range(1, 11):
        assert torch.equal(ops.linear(x[:tokens], weight), together[:tokens])


@pytest.mark.parametrize("tokens", [1, 9])
def test_sums_do_not_overflow_when_the_rows_are_parallel(native, tokens):
    ops = native(exact=False)
    matrix = fp8_matrix(torch.tensor([[448.0], [-448.0]]).repeat(1, 512))
    x = torch.ones(tokens, 512)
    assert_close(ops.linear(x, ops.pack([matrix], 1)), x @ matrix.float().T, atol=0, rtol=1e-3)
