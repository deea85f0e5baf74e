import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from moonlet.kernels.gpu import experts
from moonlet.kernels.gpu.task import Constants
from moonlet.kernels.interface import EXACT, Routing
from moonlet.kernels.reference import Reference
from tests.kernels.gpu.common import HALF, backend, close


def check(ops, tokens, count, top_k, formats=("q4_0", "q8_0"), hidden=64, width=32, first=0, others=0):
    shapes = (2 * width, hidden), (hidden, width)
    gate_up, down = (
        [random_matrix(FORMATS[name], *shape) for _ in range(count)]
        for name, shape in zip(formats, shapes, strict=True)
    )
    x, before = torch.randn(tokens, hidden) / hidden**0.5, torch.randn(tokens, hidden)
    choice = Reference(EXACT).route(torch.randn(tokens, count + others), Routing(top_k))

    def added(ops):
        ops.experts(
            x, ops.pack(gate_up, count, gated=True), ops.pack(down, count), *choice, out := before.clone(), first
        )
        return out - before

    close(added(ops), added(Reference(EXACT)), ops.precision)


@pytest.mark.parametrize("precision", [EXACT, HALF])
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 7, 1), (2, 11, 10), (11, 9, 3), (45, 3, 2), (140, 2, 2)])
def test_experts_on_each_tile(precision, tokens, count, top_k):
    check(backend(precision), tokens, count, top_k)


@pytest.mark.parametrize("tokens", [experts.UNSORTED_CHOICES // 2, experts.UNSORTED_CHOICES // 2 + 1])
def test_experts_of_one_rank_on_both_sides_of_the_threshold(tokens):
    check(backend(HALF), tokens, 2, 2, first=1, others=3)


def test_a_token_splits_its_experts_inputs_to_fill_the_card():
    check(backend(HALF, 99), 1, 2, 2, hidden=1024, first=1, others=1)


@pytest.mark.parametrize("formats", [("q4_k", "q6_k"), ("nvfp4", "fp8_block"), ("desc_act", "q2_k")])
@pytest.mark.parametrize("tokens", [1, 17])
def test_stored_formats(formats, tokens):
    check(backend(HALF), tokens, 2, 2, formats, hidden=256, width=256)


def test_sorting_more_choices_than_one_block():
    chosen = torch.randint(3, (1500,)).int()
    order, counts = torch.empty(3, 1500).int(), torch.empty(3).int()
    experts._sort[(3,)](0, chosen, order, counts, 1500, 0, Constants(BLOCK=1024))
    for expert in range(3):
        assert order[expert, : counts[expert]].tolist() == (chosen == expert).nonzero()[:, 0].tolist()
