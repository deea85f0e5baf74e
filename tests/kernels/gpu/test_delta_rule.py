import pytest
import torch

from tests.kernels.gpu.common import HALF, backend
from tests.kernels.test_recurrent import DECODING, SHAPES, check_delta_rule


@pytest.mark.parametrize("shape", SHAPES)
def test_both_forms_against_the_reference(shape):
    torch.manual_seed(0)
    check_delta_rule(backend(), shape, tolerance=1e-4)


def test_a_step_that_only_decodes_in_16_bits():
    torch.manual_seed(0)
    check_delta_rule(backend(HALF), "by head", DECODING, tolerance=2e-3)
