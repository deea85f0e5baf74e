"""Each kernel against the reference, under Triton's interpreter."""

import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.choose import choose_backend
from moonlet.kernels.gpu import experts, rowwise
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.interface import CPU, EXACT, CacheShape, Heads, Precision, Routing
from moonlet.kernels.reference import Reference
from moonlet.kernels.selftest import self_test
from tests.kernels import test_attention, test_matmul, test_rowwise
from tests.kernels.test_matmul import FLOATS, FORMATS, matrix

HALF, FP8 = Precision(torch.float16, torch.float16), Precision(torch.float16, torch.float8_e4m3fn)


def backend(precision=EXACT, processors=2):
    return Triton(precision, CPU, Card("interpreter", processors, 2**18))


@pytest.fixture
def gpu():
    """In the shape that the tests of the CPU kernels take."""
    torch.manual_seed(0)
    return lambda exact=True: backend()


def close(got, wanted, precision):
    assert (got.float() - wanted).norm() < (1e-5 if precision == EXACT else 3e-3) * wanted.float().norm()


@pytest.mark.parametrize("precision", [EXACT, HALF, FP8])
def test_the_self_test(precision):
    assert [verdict for verdict in self_test(backend(precision)) if verdict.fault] == []


@pytest.mark.parametrize("precision", [EXACT, HALF])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "processors"), [(1, 2), (2, 99), (17, 8), (131, 2)])
def test_linear(gpu, precision, format, tokens, processors):
    inputs = 2080 if tokens == 1 else 288 if format not in FLOATS else 275
    x, bias, gated = torch.randn(tokens, inputs + 3)[:, 3:], torch.randn(67), tokens % 2 == 1 and format != 8
    pairs = test_matmul.both(backend(precision, processors), [matrix(67 * (1 + gated), inputs, format)], gated)
    close(*(ops.linear(x, weight, bias) for ops, weight in pairs), precision)


def test_linear_on_more_tiles_than_one_square(gpu):
    x = torch.randn(300, 32)
    assert_close(*(ops.linear(x, weight) for ops, weight in test_matmul.both(gpu(), [matrix(70, 32, 8)])))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_activations(gpu, activation):
    test_matmul.test_activations_over_their_whole_range(gpu, activation)


def test_linear_by_head_into_a_view(gpu):
    test_matmul.test_linear_by_head_adds_into_a_view_and_touches_nothing_else(gpu, 4)


@pytest.mark.parametrize("format", [torch.bfloat16, 8, 4])
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 7, 3), (11, 9, 3), (45, 3, 2)])
def test_experts(gpu, format, tokens, count, top_k):
    test_matmul.test_experts(gpu, format, True, tokens, count, top_k)


@pytest.mark.parametrize("tokens", [experts.UNSORTED_CHOICES // 2, experts.UNSORTED_CHOICES // 2 + 1])
def test_experts_of_one_rank_on_both_sides_of_the_threshold(gpu, tokens):
    test_matmul.test_experts(lambda exact: backend(HALF), 4, False, tokens, 2, 2, first=1, others=3)


def test_sorting_more_choices_than_one_block(gpu):
    chosen = torch.randint(3, (1500,)).int()
    order, counts = torch.empty(3, 1500).int(), torch.empty(3).int()
    experts._sort[(3,)](chosen, order, counts, 1500, 0, BLOCK=1024)
    for expert in range(3):
        assert order[expert, : counts[expert]].tolist() == (chosen == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    "routing", [Routing(1), Routing(8, normalize=False, scale=0.22), Routing(4, sigmoid=True, groups=5, top_groups=2)]
)
def test_route(gpu, routing):
    test_matmul.test_route(gpu, routing)


def test_route_gives_valid_experts_for_nan(gpu):
    test_matmul.test_route_gives_valid_experts_for_nan(gpu)


@pytest.mark.parametrize("width", [15, 72, 1153])
def test_norm_and_rope(gpu, width):
    for flag in False, True:
        test_rowwise.test_norm(gpu, width, flag)
        test_rowwise.test_rope_rotates_a_view_in_place(gpu, width // 2 * 2, flag)


@pytest.mark.parametrize("sizes", [(24, 24, 24, False), (43, 27, 16, True), (8, 0, 8, False)])
def test_the_fused_cache_write(gpu, sizes):
    test_rowwise.test_the_cache_write_normalizes_and_rotates(gpu, *sizes)


def test_an_fp8_cache_takes_a_byte_a_value_and_saturates():
    ops, values = backend(FP8), [0, 0.5, -1.125, 1.06, 1.07, 0.015625, 448, 1e4, -1e4]
    cache, slot = ops.new_cache(CacheShape(1, 9, 9, latent=True), 1), torch.zeros(1).int()
    ops.store(cache, Heads(torch.tensor([[values]])), slot)
    assert ops.cached_keys(cache, slot, 1)[0, 0].tolist() == [0, 0.5, -1.125, 1, 1.125, 0.015625, 448, 448, -448]
    assert cache.keys.itemsize == 1


@pytest.mark.parametrize(("shape", "heads"), test_attention.SHAPES)
@pytest.mark.parametrize(
    ("precision", "processors", "sizes"),
    [(EXACT, 8, [(1, 1), (1, 64), (1, 65), (1, 200)]), (HALF, 1, [(1, 17), (20, 20), (1, 100), (33, 129)])],
)
def test_paged_attention(gpu, shape, heads, precision, processors, sizes):
    data = test_attention.sequences(shape, heads, sizes)
    backends = backend(precision, processors), Reference(precision)
    close(*(test_attention.attend(ops, shape, *data) for ops in backends), precision)


@pytest.mark.parametrize(("tokens", "window", "causal"), [(1, 1, False), (150, 104, False), (130, 7, True)])
def test_tower_attention_at_head_size_72(gpu, tokens, window, causal):
    test_attention.test_attention_without_a_cache(gpu, tokens, window, causal)


@pytest.mark.parametrize(
    ("module", "name", "check", "graphs"), [(rowwise, "norm", "norm", True), (experts, "experts", "experts", False)]
)
@pytest.mark.parametrize(
    "broken", [lambda *args: 1 / 0, lambda *args: [x.zero_() for x in args[-2:] if torch.is_tensor(x)]]
)
def test_a_kernel_that_fails_is_replaced_with_one_line(module, name, check, graphs, broken, monkeypatch, caplog):
    monkeypatch.setattr(module, name, broken)
    ops = choose_backend("triton", HALF, CPU, 1)
    [line] = caplog.messages
    assert line.startswith(f"The {check} kernel failed") and ("graphs are off" in line) != graphs
    assert ops.graphs == graphs and not any(verdict.fault for verdict in self_test(ops))
