import pytest
import torch
from torch.testing import assert_close

from moonlet.kernels.gpu.matmul import tiles_of
from moonlet.kernels.interface import EXACT
from tests.kernels.cpu import test_matmul as cpu_tests
from tests.kernels.cpu.test_matmul import FLOATS, FORMATS, matrix
from tests.kernels.gpu.common import HALF, SIXTEEN_BITS, backend, both, close


@pytest.mark.parametrize("precision", [EXACT, *SIXTEEN_BITS])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 16, 17, 65, 131])
def test_linear_on_each_tile(precision, format, tokens):
    inputs = 288 if format not in FLOATS else 275
    x, bias, gated = torch.randn(tokens, inputs + 3)[:, 3:], torch.randn(35), tokens % 2 == 1 and format != 8
    pairs = both(backend(precision, 1), [matrix(35 * (1 + gated), inputs, format)], gated)
    close(*(ops.linear(x, weight, bias) for ops, weight in pairs), precision)


@pytest.mark.parametrize(("tokens", "inputs", "splits"), [(1, 768, 1), (3, 1312, 3), (40, 2080, 6), (2, 4096, 8)])
def test_narrow_outputs_are_split_and_leave_their_counters_at_zero(tokens, inputs, splits, monkeypatch):
    ops, x, before, tasks = backend(HALF, 99), torch.randn(tokens, inputs), torch.randn(tokens, 35), []
    run = ops.stream.run
    monkeypatch.setattr(ops.stream, "run", lambda task: (tasks.append(task), run(task)))
    pairs = both(ops, [matrix(70, inputs, 4)], gated=True)
    close(*(each.linear(x, weight, out=before.clone(), accumulate=True) for each, weight in pairs), HALF)
    blocks = tiles_of(ops.stream.card, pairs[0][1], x.half())[tokens > 16].BLOCKS
    assert [task.programs for task in tasks] == [blocks * splits] and not ops.stream._counters.any()


def test_linear_on_more_tiles_than_one_square(gpu):
    x = torch.randn(300, 32)
    assert_close(*(ops.linear(x, weight) for ops, weight in both(gpu(), [matrix(70, 32, 8)])))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_activations(gpu, activation):
    cpu_tests.test_activations_over_their_whole_range(gpu, activation)


def test_a_gate_takes_the_activation_that_is_named(gpu):
    x = torch.randn(3, 32)
    assert_close(*(ops.linear(x, weight, None, "gelu_tanh") for ops, weight in both(gpu(), [matrix(70, 32, 8)], True)))


def test_linear_by_head_into_a_view(gpu):
    cpu_tests.test_linear_by_head_adds_into_a_view_and_touches_nothing_else(gpu, 4)
