"""Windows, sinks and the other options of Gemma 3, gpt-oss and GLM, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import EXACT, PAGE_SIZE, ClampedSwiglu, Heads, Paging, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference

REFERENCE = Reference(EXACT)
SHAPE = PagedSpec(2, 32, 32)


def attend(ops, q, k, v, window, sinks, ends=None):
    """The queries are the last tokens. Unused slots hold NaN, and so do the pages that have left the window."""
    pages = len(k) // PAGE_SIZE + 2
    cache = ops.new_cache(SHAPE, pages)
    nothing = torch.full((pages * PAGE_SIZE, *k.shape[1:]), torch.nan)
    slots = torch.arange(len(nothing), dtype=torch.int32)
    ops.store(cache, Heads(nothing, nothing), slots)
    first = max(0, len(k) - len(q) + 1 - window) // PAGE_SIZE * PAGE_SIZE
    ops.store(cache, Heads(k[first:], v[first:]), slots[first : len(k)])
    lengths = slots[len(k) - len(q) : len(k)] + 1
    paging = Paging(lengths - 1, lengths, torch.tensor([0, len(q)], dtype=torch.int32), slots[None, :pages], ends=ends)
    return ops.paged_attention(q, cache, paging, 0.2, window, sinks)


# The kernel's blocks have 64 keys and its splits 512. Up to 8 queries count as decoding.
@pytest.mark.parametrize(("total", "window"), [(50, 1), (50, 4), (60, 128), (600, 89), (1100, 70), (1600, 1030)])
@pytest.mark.parametrize("exact", [True, False])
def test_a_window_gives_the_same_bits_in_a_prompt_and_in_decoding(native, exact, total, window):
    q = torch.randn(40, 6, 32)
    k, v = torch.randn(2, total, 2, 32)
    sinks = torch.tensor([-200.0, -1, 0, 1, 5, 200])
    ops = native(exact)
    whole = attend(ops, q, k, v, window, sinks)
    assert_close(whole, attend(REFERENCE, q, k, v, window, sinks), rtol=0, atol=1e-5 if exact else 3e-3)
    for count in 1, 8:
        assert torch.equal(attend(ops, q[-count:], k, v, window, sinks), whole[-count:])


def test_some_tokens_see_later_ones(native):
    q = torch.randn(30, 2, 32)
    k, v = torch.randn(2, 80, 2, 32)
    ends = torch.arange(51, 81, dtype=torch.int32)
    ends[5:25] = 75
    begins = torch.arange(51, 81) - 10
    assert_close(attend(native(), q, k, v, 10, None, ends), REFERENCE.attention(q, k, v, begins, ends, 0.2))


def test_a_gate_with_gelu(native):
    ops = native()
    weight = torch.randn(54, 70)
    x = torch.randn(5, 70) / 4
    gate, up = (x @ weight.T).chunk(2, dim=1)
    got = ops.linear(x, ops.pack([Matrix.of(weight)], 1, gated=True), activation="gelu_tanh")
    assert_close(got, torch.nn.functional.gelu(gate, approximate="tanh") * up)


def test_experts_with_biases_and_bounds(native):
    gate_up = [Matrix.of(torch.randn(54, 70)) for _ in range(3)]
    down = [Matrix.of(torch.randn(70, 27) / 50) for _ in range(3)]
    swiglu = ClampedSwiglu(torch.randn(3, 54), torch.randn(3, 70), 1.702, 7.0)
    x = torch.randn(9, 70)
    choice = REFERENCE.route(torch.randn(9, 6), Routing(3))

    def added(ops):
        out = torch.zeros_like(x)
        ops.experts(x, ops.pack(gate_up, 3, gated=True), ops.pack(down, 3), *choice, out, 2, swiglu)
        return out

    assert_close(added(native()), added(REFERENCE), rtol=0, atol=1e-4)


def test_add_norm(native):
    x, branch = torch.randn(2, 5, 70)
    weight = torch.randn(70)
    total = x + branch
    assert_close(native().add_norm(x, branch, weight, 1e-6), REFERENCE.norm(total, weight, None, 1e-6))
    assert torch.equal(x, total) and not branch.any()
