import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import EXACT, NOT_FINITE, Heads
from moonlet.kernels.reference import Reference

REFERENCE = Reference(EXACT)


@pytest.mark.parametrize("width", [2, 15, 16, 72, 1153])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_norm(native, width, layer_norm):
    x, weight, bias = torch.randn(5, 3, width + 2)[..., 1:-1] + 3, torch.randn(width), torch.randn(width)
    arguments = weight, bias if layer_norm else None, 1e-3
    wanted = REFERENCE.norm(x, *arguments)
    assert_close(native().norm(x, *arguments), wanted, atol=1e-4, rtol=1e-4)
    native().norm(x, *arguments, out=x)
    assert_close(x, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [2, 24, 72, 128])
@pytest.mark.parametrize("adjacent", [False, True])
def test_rope_rotates_a_view_in_place(native, width, adjacent):
    before, cos_sin = torch.randn(7, 5, width + 3), torch.randn(7, width)
    got, wanted = before.clone(), before.clone()
    native().rope(got[:, 1:4, 3:], cos_sin, adjacent)
    REFERENCE.rope(wanted[:, 1:4, 3:], cos_sin, adjacent)
    assert_close(got, wanted)
    assert not torch.equal(got, before)


@pytest.mark.parametrize(
    ("width", "normed", "rotary", "adjacent"), [(24, 24, 24, False), (43, 27, 16, True), (8, 0, 8, False)]
)
def test_the_cache_write_normalizes_and_rotates(native, width, normed, rotary, adjacent):
    rows, cos_sin, gains = (
        torch.randn(5, 12, width),
        torch.randn(5, rotary),
        torch.randn(2, normed) if normed else [None] * 2,
    )
    slots, results = torch.tensor([4, 0, 3, 1, 2]).int(), []
    for ops in native(), REFERENCE:
        cache, (q, k, v) = ops.new_cache(PagedSpec(3, width, width), 1), rows.clone().split([6, 3, 3], dim=1)
        ops.store(cache, Heads(k, v, q, *gains, 1e-3), slots, cos_sin, adjacent)
        results.append((q, ops.cached_keys(cache, slots[1:2], 5)))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_embedding_gives_zeros_outside_its_table(native, dtype):
    table, out = torch.randn(4, 21).to(dtype), torch.ones(5, 21)
    native().embed(table, torch.tensor([10, 13, 9, 14, -1]).int(), 3.0, out, first=10)
    assert_close(out, torch.cat((table[[0, 3]].float() * 3, torch.zeros(3, 21))))


def test_cos_sin(native):
    arguments = torch.rand(7, 3) * 250_000, torch.rand(11), torch.arange(11).int() % 3, 1.2
    assert_close(native().cos_sin(*arguments), REFERENCE.cos_sin(*arguments))


def test_sampled_tokens_are_those_of_the_reference(native):
    options = itertools.product([0, 0.6, 1.5], [0, 0.2], [1, 7, math.inf], [0, 0.8, 1], range(6))
    rules = torch.tensor([(*rule, torch.rand(()).item()) for *rule, _ in options], dtype=torch.float64)
    scores = torch.randn(len(rules), 301) * 2
    scores[::4, ::3] = scores[200] = -math.inf
    scores[5, 0], scores[150, 7], scores[151, 300] = math.nan, math.nan, math.inf
    scores[1::2] = scores[1::2].round()  # with ties
    tokens = native().sample(scores, rules)
    assert torch.equal(tokens, REFERENCE.sample(scores, rules))
    assert (tokens == NOT_FINITE).nonzero()[:, 0].tolist() == [5, 150, 151, 200]
