"""Every format, packed and multiplied, against `Matrix.float`."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fixtures import formats
from fixtures.formats import random_matrix, random_parts
from moonlet.kernels.formats import ROW, Scatter, WeightFormat
from moonlet.kernels.matrix import Matrix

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


def packed(ops, format, outputs, inputs):
    matrix = random_matrix(format.divisible(16, inputs), outputs, inputs)
    return matrix.float(), ops.pack([matrix], 1)


@each_format
@pytest.mark.parametrize("inputs", [32, 512])
def test_the_exact_mode_multiplies_by_exactly_the_weights(native, format, inputs):
    weights, weight = packed(ops := native(), format, 80, inputs)
    assert torch.equal(ops.linear(torch.eye(inputs), weight), weights.T)
    for tokens in range(1, 7):
        x = torch.randn(tokens, inputs)
        assert_close(ops.linear(x, weight), x @ weights.T, atol=1e-3, rtol=1e-5)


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
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_largest_codes_do_not_overflow_and_nan_survives(native, format, tokens):
    parts, ops = random_parts(format, 16, 256), native(exact=False)
    if not format.fp8:
        parts["codes"].fill_(format.table.index(max(format.table)) if format.table else 2**format.bits - 1)
    weight = ops.pack([matrix := Matrix.from_codes(format, **parts)], 1)
    for pattern in [1.0, 1.0], [-1.0, -1.0], [1.0, 0.0]:
        x = torch.tensor(pattern).repeat(tokens, 128)
        assert_close(ops.linear(x, weight), x @ matrix.float().T, atol=1e-2, rtol=0.01)
    x[0, 100] = torch.nan
    assert ops.linear(x, weight)[0].isnan().all()


@each_format
@pytest.mark.parametrize(("exact", "tokens"), [(True, 5), (False, 1), (False, 70)])
def test_experts(native, format, exact, tokens):
    ops, format, x = native(exact), format.divisible(16, 128), torch.randn(tokens, 256) / 16
    gate_up, down = ([random_matrix(format, *shape) for _ in range(3)] for shape in [(256, 256), (256, 128)])
    chosen, shares = torch.rand(tokens, 3).argsort()[:, :2].int().contiguous(), torch.rand(tokens, 2)
    ops.experts(x, ops.pack(gate_up, 3, gated=True), ops.pack(down, 3), chosen, shares, got := torch.zeros_like(x))
    wanted = torch.zeros_like(x)
    for expert in range(3):
        gate, up = (x @ gate_up[expert].float().T).chunk(2, dim=1)
        wanted += (shares * (chosen == expert)).sum(1, keepdim=True) * (F.silu(gate) * up) @ down[expert].float().T
    assert (got - wanted).norm() < (1e-5 if exact else 0.03) * wanted.norm()


def test_each_half_of_a_gated_matrix_has_its_own_scattered_groups(native):
    format = replace(FORMATS["desc_act"], scatter=Scatter(3, 48))
    ops, matrix, x = native(exact=False), random_matrix(format, 96, 64), torch.randn(3, 64) / 8
    gate, up = (x @ matrix.float().T).chunk(2, dim=1)
    assert_close(ops.linear(x, ops.pack([matrix], 1, gated=True)), F.silu(gate) * up)


@each_format
def test_embeddings_are_exactly_the_rows_of_a_packed_matrix(native, format):
    weights, weight = packed(ops := native(exact=False), format, 80, 256)
    ops.embed(weight, torch.tensor([9, 10, 47, 89, 90], dtype=torch.int32), 2.0, out := torch.ones(5, 256), first=10)
    rounding = 2 * weights.abs().max().item() / 1920 if format.fp8 else 0  # see test_fp8.py
    assert_close(out, F.pad(2 * weights[[0, 37, 79]], (0, 0, 1, 1)), atol=rounding, rtol=0)


def test_embeddings_come_back_through_the_hadamard_transform(native):
    ops, table = native(exact=False), torch.randn(40, 96)
    weight = ops.pack([ops.quantize(table, WeightFormat(8, hadamard=True))], 1)
    ops.embed(weight, torch.tensor([39, 3], dtype=torch.int32), 2.0, out := torch.empty(2, 96))
    assert (out - 2 * table[[39, 3]]).norm() < 0.01 * out.norm()


@each_format
def test_panels_take_no_more_than_the_matrix(native, format):
    spec = random_matrix(format, 64, 1024).spec()
    assert native().packer.nbytes(spec) <= 1.005 * spec.nbytes


@pytest.mark.parametrize("gated", [False, True])
def test_reading_undoes_writing(native, gated):
    floats = [Matrix.of(torch.randn(96, 300).to(dtype)) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    coded = [random_matrix(format.divisible(16, 512), 96, 512) for format in FORMATS.values()]
    for exact, matrix in [*((True, matrix) for matrix in floats + coded), *((False, matrix) for matrix in floats)]:
        packer, spec = native(exact, 1).packer, matrix.spec(gated)
        packer.write(matrix, gated, data := torch.zeros(packer.nbytes(spec), dtype=torch.uint8))
        read = packer.read(spec, data)
        assert read.spec(gated) == spec
        assert_close(read.float(), matrix.float(), rtol=0, atol=0 if exact else 1e-3)  # int16 rounds the small ones
