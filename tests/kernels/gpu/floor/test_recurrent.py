from types import SimpleNamespace

import pytest
import torch

from moonlet.kernels.gpu.floor import recurrent
from tests.kernels.test_recurrent import DECODING, MIXED, SHAPES, check_causal_conv, check_delta_rule

FLOOR = SimpleNamespace(dtype=torch.float32, causal_conv=recurrent.causal_conv, delta_rule=recurrent.delta_rule)
LONG = [*MIXED, (128, 128), (130, 120), *[(1, 1)] * 30, (0, 0)]


@pytest.mark.parametrize("sequences", [DECODING, LONG], ids=["decoding", "mixed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_delta_rule(shape, sequences):
    torch.manual_seed(0)
    check_delta_rule(FLOOR, shape, sequences, tolerance=1e-4)


@pytest.mark.parametrize("taps", [2, 4])
def test_the_convolution(taps):
    check_causal_conv(FLOOR, 37, taps, LONG)
