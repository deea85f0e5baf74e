import pytest
import torch

from moonlet.cache.spec import HiddenStateSpec, PagedSpec, bytes_per_token
from moonlet.kernels.interface import PAGE_SIZE, Precision
from moonlet.kernels.reference import Reference
from moonlet.worker.cache import StateCache

SPECS = [PagedSpec(2, 16, 8), PagedSpec(1, 40, 32, latent=True), HiddenStateSpec(24)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn])
def test_the_planned_bytes_are_those_that_are_allocated(dtype):
    cache = StateCache(Reference(Precision(torch.float32, dtype)), num_pages=3)
    cache.allocate(SPECS)
    assert cache.page_bytes == PAGE_SIZE * bytes_per_token(SPECS, dtype.itemsize)


def test_scales_count_for_each_head_of_a_cache_that_is_not_latent():
    assert bytes_per_token(SPECS, 1, scaled=True) - bytes_per_token(SPECS, 1) == 2 * 2 * 4
