"""The checks of Kimi-K3's ops that every backend passes. The expected values are the formulas, in float64."""

import torch
import torch.nn.functional as F

from moonlet.kernels.interface import EXACT
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference
from moonlet.kernels.situ import Situ


def situ(gate_up):
    gate, up = gate_up.double().chunk(2, dim=-1)
    return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()


def assert_close(got, wanted, tolerance):
    assert (got.double() - wanted).norm() < tolerance * wanted.norm()


def check_situ(ops, tolerance=1e-5):
    gate_up = (torch.randn(3, 2 * 1100 + 5) * 20).to(ops.dtype)[:, 5:]
    gate_up[0, :2] = torch.tensor([-6e4, 6e4])
    assert_close(ops.situ(gate_up, Situ(4, 25)), situ(gate_up), tolerance)


def check_situ_experts(ops, tokens, tolerance=1e-5):
    gate_up = torch.randn(3, 80, 64).to(ops.dtype)
    down = torch.randn(3, 64, 40).to(ops.dtype) / 8
    x = torch.randn(tokens, 64).to(ops.dtype)
    chosen = torch.rand(tokens, 3).argsort(1)[:, :2].int().contiguous()
    weights = torch.rand(tokens, 2)
    out = torch.zeros(tokens, 64)
    stacks = ops.pack(map(Matrix.of, gate_up), 3, gated=True), ops.pack(map(Matrix.of, down), 3)
    ops.experts(x, *stacks, chosen, weights, out, 0, Situ(4, 25))
    neurons = situ(torch.einsum("tcni,ti->tcn", gate_up[chosen].double(), x.double()))
    assert_close(out, torch.einsum("tcon,tcn,tc->to", down[chosen].double(), neurons, weights.double()), tolerance)


def check_blend_norm(ops, tolerance=1e-5):
    """The parts that are not in use yet hold NaN, and the largest scores would overflow a plain softmax."""
    for num_parts, width, has_branch, size in (1, 40, False, 1), (4, 72, True, 0.2), (3, 2100, False, 9):
        rows = torch.full((3, 5, width), torch.nan)
        parts = rows[:, :num_parts].normal_().mul_(torch.rand(num_parts, 1) * 9)
        query = torch.randn(width) * size
        weight = torch.randn(width)
        branch = torch.randn(3, width).to(ops.dtype) if has_branch else None
        wanted = parts.double()
        if has_branch:
            wanted[:, 0] += branch
        shares = (F.rms_norm(wanted, [width], eps=1e-5) @ query.double()).softmax(1)
        blend = F.rms_norm((shares[:, :, None] * wanted).sum(1), [width], weight.double(), 1e-5)
        assert_close(ops.blend_norm(parts, branch, query, weight, 1e-5), blend, tolerance)
        assert_close(parts, wanted, 1e-6)
        assert not has_branch or not branch.any()


def test_the_reference():
    check_situ(Reference(EXACT))
    check_situ_experts(Reference(EXACT), 3)
    check_blend_norm(Reference(EXACT))
