import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from moonlet.kernels.gpu import experts
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import EXACT, ClampedSwiglu, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference
from tests.kernels.gpu.common import HALF, SIXTEEN_BITS, backend, close


def check(ops, tokens, count, top_k, formats=("q4_0", "q8_0"), hidden=64, width=32, first=0, others=0, clamped=False):
    """A format is a name, or the type of floats."""

    def matrix(format, *shape):
        return random_matrix(FORMATS[format], *shape) if format in FORMATS else Matrix.of(torch.randn(shape).to(format))

    gate_up = [matrix(formats[0], 2 * width, hidden) for _ in range(count)]
    down = [matrix(formats[1], hidden, width) for _ in range(count)]
    x = torch.randn(tokens, hidden) / hidden**0.5
    before = torch.randn(tokens, hidden)
    biases = torch.randn(count, 2 * width), torch.randn(count, hidden)
    choice = Reference(EXACT).route(torch.randn(tokens, count + others), Routing(top_k))

    def added(ops):
        device = ops.device
        out = before.to(device, copy=True)
        stacks = ops.pack(gate_up, count, gated=True), ops.pack(down, count)
        swiglu = ClampedSwiglu(*(bias.to(device) for bias in biases), alpha=1.7, limit=0.9) if clamped else None
        ops.experts(x.to(device), *stacks, *(each.to(device) for each in choice), out, first, swiglu)
        return out.cpu() - before

    close(added(ops), added(Reference(EXACT)), ops.precision)


@pytest.mark.parametrize("precision", [EXACT, *SIXTEEN_BITS])
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 7, 1), (2, 11, 10), (11, 9, 3), (45, 3, 2), (140, 2, 2)])
def test_experts_on_each_tile(precision, tokens, count, top_k):
    check(backend(precision), tokens, count, top_k)


@pytest.mark.parametrize("tokens", [experts.UNSORTED_CHOICES // 2, experts.UNSORTED_CHOICES // 2 + 1])
def test_experts_of_one_rank_on_both_sides_of_the_threshold(tokens):
    check(backend(HALF), tokens, 2, 2, first=1, others=3)


@pytest.mark.parametrize("tokens", [2, 17])
def test_clamped_experts_with_biases(tokens):
    check(backend(HALF), tokens, 2, 2, ("mxfp4", "mxfp4"), hidden=96, width=96, first=1, others=2, clamped=True)


def test_a_token_splits_its_experts_inputs_to_fill_the_card():
    check(backend(HALF, 99), 1, 2, 2, hidden=1024, first=1, others=1)


@pytest.mark.parametrize("formats", [("q4_k", "q6_k"), ("nvfp4", "fp8_block"), ("desc_act", "q2_k")])
@pytest.mark.parametrize("tokens", [1, 17])
def test_stored_formats(formats, tokens):
    check(backend(HALF), tokens, 2, 2, formats, hidden=256, width=256)


def test_sorting_more_choices_than_one_block():
    chosen = torch.randint(3, (1500,)).int()
    order, counts = torch.empty(3, 1500).int(), torch.empty(3).int()
    backend().stream.launch(Task(experts._sort, 3, (chosen, order, counts, 1500, 0), Constants(BLOCK=1024)))
    for expert in range(3):
        assert order[expert, : counts[expert]].tolist() == (chosen == expert).nonzero()[:, 0].tolist()
