import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.reference import Reference

REFERENCE = Reference(exact=True)


@pytest.mark.parametrize("width", [2, 15, 16, 72, 1153])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm(native, width, layer_norm):
    x, weight, bias = torch.randn(5, 3, width + 2)[..., 1:-1] + 3, torch.randn(width), torch.randn(width)
    arguments = weight, bias if layer_norm else None, 1e-3
    wanted = REFERENCE.norm(x, *arguments)
    assert_close(native().norm(x, *arguments), wanted, atol=1e-4, rtol=1e-4)
    native().norm(x, *arguments, out=x)
    assert_close(x, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [2, 24, 72, 128])
@pytest.mark.parametrize("adjacent", [False, True])
def test_rope_turns_a_view_in_place(native, width, adjacent):
    before, turns = torch.randn(7, 5, width + 3), torch.randn(7, width)
    got, wanted = before.clone(), before.clone()
    native().rope(got[:, 1:4, 3:], turns, adjacent)
    REFERENCE.rope(wanted[:, 1:4, 3:], turns, adjacent)
    assert_close(got, wanted)
    assert not torch.equal(got, before)
