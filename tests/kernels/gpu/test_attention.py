import pytest

from moonlet.kernels.reference import Reference
from tests.kernels.cpu import test_attention as cpu_tests
from tests.kernels.gpu.common import SIXTEEN_BITS, backend, close


def check(ops, shape, heads, sizes):
    """Only attention is under test, so the reference writes the cache."""
    ops.fall_back("store")
    data = cpu_tests.sequences(shape, heads, sizes)
    close(*(cpu_tests.attend(each, shape, *data) for each in (ops, Reference(ops.precision))), ops.precision)


@pytest.mark.parametrize(("shape", "heads"), cpu_tests.SHAPES)
@pytest.mark.parametrize("precision", SIXTEEN_BITS)
def test_prompts_among_decoding_sequences(shape, heads, precision):
    check(backend(precision, 1), shape, heads, [(1, 17), (20, 20), (1, 100), (33, 129)])


@pytest.mark.parametrize(("tokens", "window", "causal"), [(1, 1, False), (150, 104, False), (130, 7, True)])
def test_tower_attention_at_head_size_72(gpu, tokens, window, causal):
    cpu_tests.test_attention_without_a_cache(gpu, tokens, window, causal)
