import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.kernels.cpu import test_rowwise as cpu_tests
from tests.kernels.gpu.common import HALF, backend


@pytest.mark.parametrize("width", [15, 72, 1153])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm(gpu, width, layer_norm):
    cpu_tests.test_norm(gpu, width, layer_norm)


@pytest.mark.parametrize("width", [40, 1153])
def test_a_norm_moves_its_branch_into_the_residual_without_rounding_that(width):
    x, branch, gain = torch.randn(3, width), torch.randn(3, width).half(), torch.randn(width)
    total = x + branch
    assert_close(backend(HALF).add_norm(x, branch, gain, 1e-3), F.rms_norm(total, [width], gain, 1e-3).half())
    assert torch.equal(x, total) and not branch.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_embedding(gpu, dtype):
    cpu_tests.test_embedding_gives_zeros_outside_its_table(gpu, dtype)
