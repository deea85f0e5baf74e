"""Every format, packed and multiplied, against `Matrix.float`."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fixtures import formats
from fixtures.formats import random_matrix, random_parts
from moonlet.kernels.formats import ROW, Scatter, WeightFormat
from moonlet.kernels.matrix import Matrix, MatrixSpec

FORMATS = formats.FORMATS | {  # and those that only widening gives
    f"{bits} bits by {size} with {offsets}": WeightFormat(bits, torch.float32, size, offsets=offsets)
    for bits, size, offsets in [
        (4, 16, "minimum"),
        (5, 16, "zero"),
        (6, 32, "minimum"),
        (8, 16, "minimum"),
        (8, 32, None),
    ]
}
FORMATS["5 bits with plain scales"] = WeightFormat(5)
FORMATS["fp8 with bfloat16 scales"] = WeightFormat(8, torch.bfloat16, ROW, fp8=True)
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 39, 40]  # every tile, and both sides of where strips are spread


@cache
def sample(format, outputs, inputs):
    """A matrix and its floats. Making them takes longer than multiplying them, so all tests share them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        matrix = random_matrix(format.divisible(16, inputs), outputs, inputs)
    return matrix, matrix.float()


def packed(ops, format, outputs, inputs):
    matrix, weights = sample(format, outputs, inputs)
    return weights, ops.pack([matrix], 1)


@each_format
@pytest.mark.parametrize("inputs", [32, 512])
def test_the_exact_mode_multiplies_by_exactly_the_weights(native, format, inputs):
    weights, weight = packed(ops := native(), format, 80, inputs)
    assert torch.equal(ops.linear(torch.eye(inputs), weight), weights.T)
    for tokens in range(1, 7):
        x = torch.randn(tokens, inputs)
        assert torch.allclose(ops.linear(x, weight), x @ weights.T, atol=1e-3, rtol=1e-5)


@each_format
@pytest.mark.parametrize("inputs", [96, 512])
def test_only_the_activations_are_rounded_and_alike_in_any_batch(native, format, inputs):
    weights, weight = packed(ops := native(exact=False), format, 80, inputs)
    # Each block peaks at 127, beside a zero, and no two neighbours add up to more. So rounding changes nothing.
    x = torch.randint(-63, 64, (41, inputs)).float()
    x[:, 6::32], x[:, 7::32] = 127, 0
    x = (x.unflatten(1, (-1, 32)) * 2.0 ** torch.randint(-8, -5, (41, inputs // 32, 1))).flatten(1)
    together = ops.linear(x, weight)
    if not format.fp8:  # test_fp8.py bounds its errors
        assert_close(together, x @ weights.T, atol=1e-3, rtol=1e-5)
    for tokens in SIZES:
        assert torch.equal(ops.linear(x[:tokens], weight), together[:tokens])


@each_format
def test_the_largest_codes_do_not_overflow_and_nan_survives(native, format):
    parts, ops = random_parts(format, 16, 256), native(exact=False)
    if not format.fp8:
        parts["codes"].fill_(format.table.index(max(format.table)) if format.table else 2**format.bits - 1)
    weight = ops.pack([matrix := Matrix.from_codes(format, **parts)], 1)
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0], [1.0, 0.0]]).repeat(10, 128)
    x[3, 100] = torch.nan
    wanted = x @ matrix.float().T
    assert wanted[3].isnan().all()
    alone = torch.cat([ops.linear(row, weight) for row in x[:4].split(1)])
    assert_close(alone, wanted[:4], atol=1e-2, rtol=0.01, equal_nan=True)
    assert_close(ops.linear(x, weight), wanted, atol=1e-2, rtol=0.01, equal_nan=True)


@each_format
def test_experts(native, format):
    format = format.divisible(16, 128)
    all_gate_up, gate_up_floats = sample(format, 3 * 256, 256)
    all_down, down_floats = sample(format, 3 * 256, 128)
    rows = [slice(256 * expert, 256 * (expert + 1)) for expert in range(3)]
    gate_up, down = ([whole.cut(own, slice(None)) for own in rows] for whole in (all_gate_up, all_down))
    x = torch.randn(70, 256) / 16
    chosen = torch.rand(70, 3).argsort()[:, :2].int().contiguous()
    shares = torch.rand(70, 2)
    wanted = torch.zeros_like(x)
    for expert, own in enumerate(rows):
        gate, up = (x @ gate_up_floats[own].T).chunk(2, dim=1)
        wanted += (shares * (chosen == expert)).sum(1, keepdim=True) * (F.silu(gate) * up) @ down_floats[own].T

    for exact, counts in (True, [5]), (False, [1, 70]):
        ops = native(exact)
        weights = ops.pack(gate_up, 3, gated=True), ops.pack(down, 3)
        for count in counts:
            got = torch.zeros(count, 256)
            ops.experts(x[:count], *weights, chosen[:count], shares[:count], got)
            assert (got - wanted[:count]).norm() < (1e-5 if exact else 0.03) * wanted[:count].norm()


def test_each_half_of_a_gated_matrix_has_its_own_scattered_groups(native):
    format = replace(FORMATS["desc_act"], scatter=Scatter(3, 48))
    ops, matrix, x = native(exact=False), random_matrix(format, 96, 64), torch.randn(3, 64) / 8
    gate, up = (x @ matrix.float().T).chunk(2, dim=1)
    assert_close(ops.linear(x, ops.pack([matrix], 1, gated=True)), F.silu(gate) * up)


@each_format
def test_embeddings_are_exactly_the_rows_of_a_packed_matrix(native, format):
    weights, weight = packed(ops := native(exact=False), format, 80, 512)
    ops.embed(weight, torch.tensor([9, 10, 47, 89, 90], dtype=torch.int32), 2.0, out := torch.ones(5, 512), first=10)
    rounding = 2 * weights.abs().max().item() / 1920 if format.fp8 else 0  # see test_fp8.py
    assert_close(out, F.pad(2 * weights[[0, 37, 79]], (0, 0, 1, 1)), atol=rounding, rtol=0)


def test_embeddings_come_back_through_the_hadamard_transform(native):
    ops, table = native(exact=False), torch.randn(40, 96)
    weight = ops.pack([ops.quantize(table, WeightFormat(8, hadamard=True))], 1)
    ops.embed(weight, torch.tensor([39, 3], dtype=torch.int32), 2.0, out := torch.empty(2, 96))
    assert (out - 2 * table[[39, 3]]).norm() < 0.01 * out.norm()


def test_panels_take_no_more_than_the_matrix(native):
    specs = [MatrixSpec(format, 64, 1024) for format in FORMATS.values()]
    assert [spec for spec in specs if native().packer.nbytes(spec) > 1.005 * spec.nbytes] == []


@pytest.mark.parametrize("gated", [False, True])
def test_reading_undoes_writing(native, gated):
    floats = [Matrix.of(torch.randn(96, 300).to(dtype)) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    coded = [sample(format, 96, 512)[0] for format in FORMATS.values()]
    for exact, matrix in [*((True, matrix) for matrix in floats + coded), *((False, matrix) for matrix in floats)]:
        packer, spec = native(exact, 1).packer, matrix.spec(gated)
        packer.write(matrix, gated, data := torch.zeros(packer.nbytes(spec), dtype=torch.uint8))
        read = packer.read(spec, data)
        assert read.spec(gated) == spec
        assert_close(read.float(), matrix.float(), rtol=0, atol=0 if exact else 1e-3)  # int16 rounds the small ones
