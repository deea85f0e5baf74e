import pytest
import torch

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import EXACT, Heads
from moonlet.kernels.reference import Reference
from tests.kernels.cpu import test_rowwise as cpu_tests
from tests.kernels.gpu.common import FP8, backend


def test_cos_sin(gpu):
    cpu_tests.test_cos_sin(gpu)


@pytest.mark.parametrize("width", [14, 72])
@pytest.mark.parametrize("adjacent", [False, True])
def test_rope(gpu, width, adjacent):
    cpu_tests.test_rope_rotates_a_view_in_place(gpu, width, adjacent)


@pytest.mark.parametrize("sizes", [(24, 24, 24, False), (43, 27, 16, True), (8, 0, 8, False)])
def test_the_fused_cache_write(gpu, sizes):
    cpu_tests.test_the_cache_write_normalizes_and_rotates(gpu, *sizes)


def test_a_cache_write_may_rotate_the_start_of_each_head(gpu):
    q, k, v = torch.randn(3, 2, 2, 40)
    gains = torch.randn(2, 40)
    cos_sin = torch.randn(2, 16)

    def stored(ops):
        cache = ops.new_cache(PagedSpec(2, 40, 40), 1)
        heads = Heads(k.clone(), v, q.clone(), *gains, 1e-5, rotates_start=True)
        ops.store(cache, heads, torch.arange(2).int(), cos_sin)
        return heads.q, cache.keys[:2]

    torch.testing.assert_close(stored(gpu()), stored(Reference(EXACT)))


def test_an_fp8_cache_takes_a_byte_a_value_and_saturates():
    ops, values = backend(FP8), [0, 0.5, -1.125, 1.06, 1.07, 0.015625, 448, 1e4, -1e4]
    cache, slot = ops.new_cache(PagedSpec(1, 9, 9, latent=True), 1), torch.zeros(1).int()
    ops.store(cache, Heads(torch.tensor([[values]])), slot)
    assert ops.cached_keys(cache, slot, 1)[0, 0].tolist() == [0, 0.5, -1.125, 1, 1.125, 0.015625, 448, 448, -448]
    assert cache.keys.itemsize == 1
