from itertools import combinations

import pytest
import torch

from fixtures.formats import FORMATS, random_matrix, random_parts
from moonlet.kernels.formats import FLOAT32, WeightFormat
from moonlet.kernels.matrix import Matrix

ALL = slice(None)
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def by_the_formula(format, parts, row, column):
    def at(name, size, default):
        if name not in parts:
            return torch.tensor(default)
        group = parts["g_idx"][row // format.scatter.outputs, column] if format.scatter else size and column // size
        return parts[name].float()[row, group]

    code = parts["codes"].float()[row, column]
    scale = at("scales", format.group_size, 1.0) * at("super_scales", format.super_size, 1.0)
    offset = at("offsets", format.group_size, 0.0 if format.fp8 else 2.0 ** (format.bits - 1))
    if format.offsets == "minimum":
        return code * scale - offset * at("super_minimums", format.super_size, 1.0)
    return (format.table[int(code)] if format.table else code - offset) * scale


@each_format
def test_a_matrix_holds_exactly_the_weights_of_its_formula(format):
    parts = random_parts(format, 32, 512)
    matrix = Matrix.from_codes(format, **parts)
    weights = matrix.float()
    for row, column in zip(range(32), range(5, 512, 15), strict=False):
        assert weights[row, column] == by_the_formula(format, parts, row, column)
    assert sum(tensor.nbytes for tensor in matrix.tensors.values()) == matrix.spec().nbytes


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_signed_levels_stand_for_themselves(bits):
    levels = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (3, 64), dtype=torch.int8)
    assert torch.equal(Matrix.from_codes(WeightFormat(bits), levels, torch.tensor(2)).float(), 2.0 * levels)


@each_format
@pytest.mark.parametrize(("start", "stop", "border"), [(0, 768, 768), (384, 768, 384), (96, 160, 32), (32, 32, 32)])
def test_cuts_and_joins_lose_nothing(format, start, stop, border):
    matrices, runs = [random_matrix(format, 64, 768) for _ in range(2)], [slice(16, 64), slice(0, 16)]
    wide = format.divisible(16, border)
    parts = [
        each.cut(run, ALL).widen(wide).cut(ALL, slice(start, stop)) for each, run in zip(matrices, runs, strict=True)
    ]
    joined = Matrix.join(parts)
    assert joined.format.bits == format.bits
    assert torch.equal(joined.float(), torch.cat([matrices[0].float()[16:], matrices[1].float()[:16]])[:, start:stop])


def test_a_short_last_group_is_widened_to_whole_ones():
    matrix = random_matrix(FORMATS["fp8_block"], 4, 192)
    wanted = matrix.values.float() * matrix.scales.repeat_interleave(128, dim=1)[:, :192]
    assert torch.equal(matrix.float(), wanted)
    assert torch.equal(matrix.widen(matrix.format.divisible(4, 192)).float(), wanted)


def test_a_cut_inside_a_run_of_32_needs_floats():
    assert FORMATS["q4_k"].divisible(16, 48) == FLOAT32


@pytest.mark.parametrize(("stored", "multiplied"), [(24, None), (48, 16), (96, 32), (192, 64)])
def test_groups_become_powers_of_two_of_at_least_16(stored, multiplied):
    matrix = random_matrix(WeightFormat(4, group_size=stored), 4, 192)
    wide = matrix.widen(matrix.format.divisible(4, 192))
    assert wide.format.group_size == multiplied and torch.equal(wide.float(), matrix.float())


def test_any_two_formats_have_one_that_holds_both():
    matrices = [random_matrix(format, 16, 512) for format in FORMATS.values()]
    for pair in combinations(matrices, 2):
        common = WeightFormat.holding({matrix.format for matrix in pair})
        assert common.quantized or any(matrix.format.fp8 or matrix.format.scatter for matrix in pair)
        for matrix in pair:
            last_bit = 1e-5 * (common.offsets == "minimum" and matrix.format.offsets != "minimum")
            torch.testing.assert_close(matrix.widen(common).float(), matrix.float(), atol=last_bit, rtol=0)


@pytest.mark.parametrize(
    ("name", "bits_on_disk"),
    [
        *{"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "iq4_xs": 4.25}.items(),
        *{"gptq2": 2 + 18 / 32, "gptq4": 4 + 20 / 128, "fp8_block": 8, "nvfp4": 4.5, "mxfp4": 4.25}.items(),
    ],
)
def test_weights_take_little_more_than_on_disk(name, bits_on_disk):
    assert 8 * FORMATS[name].nbytes(1024, 2048) <= 1.12 * bits_on_disk * 1024 * 2048
