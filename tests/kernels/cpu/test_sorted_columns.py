"""`desc_act` matrices whose groups are whole, which are sorted and multiplied in integers."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fixtures.formats import random_parts
from moonlet.kernels.formats import Scatter, WeightFormat
from moonlet.kernels.interface import EXACT
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference

GPTQ = WeightFormat(4, torch.float16, 64, offsets="zero")
FORMATS = {
    "4 bits": GPTQ,
    "3 bits": replace(GPTQ, bits=3, group_size=16),
    "8 bits": replace(GPTQ, bits=8),
    "symmetric": WeightFormat(4),
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def shuffled(format, outputs, inputs):
    """A `desc_act` matrix of two joined halves, the plain matrix that it is with its columns in `order`, and that."""
    parts = random_parts(format, outputs, inputs)
    groups = (torch.arange(inputs) // format.group_size)[torch.randperm(inputs)]
    order = groups.argsort(stable=True)
    scattered = replace(format, scatter=Scatter(inputs // format.group_size, outputs // 2))
    plain = Matrix.from_codes(format, **parts | {"codes": parts["codes"][:, order]})
    return Matrix.from_codes(scattered, **parts, g_idx=groups), plain, order


@each_format
@pytest.mark.parametrize("tokens", [1, 7, 41])
def test_each_matrix_of_a_stack_gives_the_bits_of_its_plain_twin(native, format, tokens):
    ops = native(exact=False)
    matrices, twins, orders = zip(*(shuffled(format, 96, 256) for _ in range(3)), strict=True)
    x = torch.randn(tokens, 2, 256)
    in_order = torch.stack([x[:, head, orders[1 + head]] for head in range(2)], dim=1)
    got = ops.linear(x, ops.pack(matrices, 3), first=1)
    assert torch.equal(got, ops.linear(in_order, ops.pack(twins, 3), first=1))


def test_a_ranks_share_and_halves_that_differ_stay_floats(native):
    ops = native(exact=False)
    matrix, _, _ = shuffled(GPTQ, 64, 256)
    share = matrix.cut(slice(None), slice(128, 256))
    differing = replace(matrix, g_idx=torch.stack([matrix.g_idx[0], matrix.g_idx[0].flip(0)]))
    in_order = replace(matrix, g_idx=matrix.g_idx.sort().values)
    share_of_whole_groups = in_order.cut(slice(None), slice(0, 64))
    for each in share, differing, share_of_whole_groups:
        x = torch.randn(3, each.inputs)
        assert_close(ops.linear(x, ops.pack([each], 1)), x @ each.float().T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 30])
def test_experts_have_orders_of_their_own_and_need_not_all_be_sorted(native, tokens):
    gate_up, down = ([shuffled(GPTQ, *shape)[0] for _ in range(3)] for shape in [(256, 256), (256, 128)])
    gate_up[1] = replace(gate_up[1], g_idx=gate_up[1].g_idx // 2)
    down[2] = replace(down[2], g_idx=down[2].g_idx // 2)
    x = torch.randn(tokens, 256) / 16
    chosen = torch.rand(tokens, 4).argsort().int()  # expert 0 is another rank's
    shares = torch.rand(tokens, 4)
    addend = torch.randn(tokens, 4, 256)  # an adapter's part

    def run(ops):
        out = torch.zeros_like(x)
        ops.experts(x, ops.pack(gate_up, 3, gated=True), ops.pack(down, 3), chosen, shares, out, 1, addend=addend)
        return out

    wanted = run(Reference(EXACT))
    assert (run(native(exact=False)) - wanted).norm() < 0.02 * wanted.norm()


@each_format
def test_embedding_and_reading_undo_the_sorting(native, format):
    ops = native(exact=False)
    matrix, _, _ = shuffled(format, 96, 256)
    weight = ops.pack([matrix], 1)
    rows = torch.empty(2, 256)
    ops.embed(weight, torch.tensor([3, 95], dtype=torch.int32), 1.0, rows)
    assert torch.equal(rows, matrix.float()[[3, 95]])
    assert_close(ops.packer.read(matrix.spec(), weight.data[0]).tensors, matrix.tensors, rtol=0, atol=0)
