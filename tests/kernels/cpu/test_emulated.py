"""Kernels for processors that this is not: Arm under qemu, AVX-512's tiles in portable code, and a model of AMX."""

import contextlib
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from moonlet.kernels.cpu.library import CpuTuning
from moonlet.kernels.formats import WeightFormat, for_rounded_activations
from moonlet.kernels.selftest import self_test
from tests.kernels.cpu import (
    test_attention,
    test_fp8,
    test_matmul,
    test_panels,
    test_recurrent,
    test_row_scaled,
    test_rowwise,
    test_tuning,
)
from tests.kernels.cpu.conftest import backends

pytestmark = pytest.mark.slow

LIBRARY = Path(__file__).parents[3] / "src/moonlet/kernels/cpu/native/library.cpp"
OPS = re.findall(r"const Op moonlet_(\w+)", LIBRARY.read_text())
ARM = ["aarch64-linux-gnu-g++", "-static"]
BUILDS = {  # compiler, what runs the program, lanes
    "neon_dot": ([*ARM, "-march=armv8.2-a+dotprod"], ["qemu-aarch64", "-cpu", "neoverse-n1"], 4),
    "arm portable": (ARM, ["qemu-aarch64", "-cpu", "cortex-a53"], 4),
    "16 lanes": (["c++", "-DMOONLET_WIDE_TILES", "-include", Path(__file__).with_name("amx_model.h")], [], 16),
}


class Remote:
    """Stands in for a `Library`. It sends each op's memory to `emulated.cpp` and takes it back."""

    def __init__(self, name, process, lanes):
        self.instruction_set, self._process, self.lanes = name, process, lanes
        self.prefers_shorts = name == "16 lanes"
        self.has_dots = name != "arm portable"

    def encode(self, op, fields):
        return op, fields

    def run(self, instruction, threads):
        op, fields = instruction
        storages, memory, words, pointers = {}, bytearray(), [], []
        for index, field in enumerate(fields):
            if isinstance(field, torch.Tensor):
                # Packed weights lie side by side in a large arena, so only what a tensor spans is sent.
                span = 1 + sum((size - 1) * stride for size, stride in zip(field.shape, field.stride(), strict=True))
                data = field.as_strided([span], [1]).view(torch.uint8)
                if (key := (field.data_ptr(), len(data))) not in storages:
                    storages[key] = len(memory), data, data.clone()
                    memory += data.numpy().tobytes() + bytes(-len(data) % 64)
                pointers.append(index)
                field = storages[key][0]
            words.append(struct.pack("d" if type(field) is float else "q", field or 0))

        head = struct.pack(
            f"4q{8 * len(words)}s{len(pointers)}q",
            OPS.index(op),
            len(words),
            len(pointers),
            len(memory),
            b"".join(words),
            *pointers,
        )
        self._process.stdin.write(head + memory)
        self._process.stdin.flush()
        result = torch.frombuffer(bytearray(self._process.stdout.read(len(memory))), dtype=torch.uint8)
        for start, data, before in storages.values():
            if not torch.equal(after := result[start : start + len(data)], before):
                data.copy_(after.where(after != before, data))  # the spans of two views may overlap


@pytest.fixture(scope="module", params=BUILDS)
def build(request, tmp_path_factory):
    compiler, emulator, _ = BUILDS[request.param]
    if missing := [tool for tool in compiler[:1] + emulator[:1] if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    program, source = tmp_path_factory.mktemp("emulated") / "ops", Path(__file__).with_name("emulated.cpp")
    # The build takes far longer than the small products that it runs, so it is not optimized.
    flags = "-std=c++17", "-O0", "-DUNROLL=", "-w", "-ffp-contract=off"
    ops = ",".join(f"moonlet_{op}" for op in OPS)
    subprocess.run([*compiler, *flags, f"-DOPS={ops}", source, "-o", program], check=True)
    return request.param, program


@contextlib.contextmanager
def started(name, program, *options, **variables):
    _, emulator, lanes = BUILDS[name]
    command, pipe = [*emulator, *(options if emulator else ()), program], subprocess.PIPE
    torch.manual_seed(0)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | variables) as process:
        yield backends(Remote(name, process, lanes))


@pytest.fixture(scope="module")
def emulated(build):
    with started(*build) as make:
        yield make


def test_large_tiles_and_matrix_units_give_the_same_bits(build):
    with started(*build, "-cpu", "max") as make:
        found = test_tuning.variants_with_the_same_bits(make(exact=False))
    assert found == ["small", "large", "matrix"][: 2 if build[0] == "arm portable" else 3]


def test_a_matrix_unit_that_is_missing_or_refuses_its_shapes_is_passed_over(build):
    with started(*build, AMX_MOST_ROWS="8") as make:
        assert [make().tune(CpuTuning(variant=variant)) for variant in ("matrix", "large")] == [False, True]


def test_the_self_test(emulated):
    assert [verdict for exact in (True, False) for verdict in self_test(emulated(exact)) if verdict.fault] == []


def test_recurrent_ops(emulated):
    for shape in test_recurrent.SHAPES:
        test_recurrent.test_the_delta_rule(emulated, shape)
    test_recurrent.test_the_convolution(emulated, 37, 2)
    test_recurrent.test_the_gate(emulated)


@pytest.mark.parametrize("format", test_matmul.FORMATS)
def test_products(emulated, format):
    test_matmul.test_linear_on_every_tile_size(emulated, format, 17)
    test_matmul.test_experts(emulated, format, False, 33, 5, 5)
    test_matmul.test_a_tokens_experts_give_the_same_bits_in_any_batch(emulated, format)
    test_matmul.test_a_row_gives_the_same_bits_among_any_number(emulated, format)


@test_panels.each_format
def test_formats(emulated, format):
    test_panels.test_the_exact_mode_multiplies_by_exactly_the_weights(emulated, format, 32)
    test_panels.test_only_the_activations_are_rounded_and_alike_in_any_batch(emulated, format, 96)
    test_panels.test_the_largest_codes_do_not_overflow_and_nan_survives(emulated, format)
    test_panels.test_embeddings_are_exactly_the_rows_of_a_packed_matrix(emulated, format)


@test_row_scaled.each_format
def test_own_formats(emulated, format):
    test_row_scaled.test_only_the_activations_are_rounded_and_alike_in_any_batch(emulated, format, 320)
    test_row_scaled.test_the_largest_codes_scales_and_activations_do_not_overflow(emulated, format, 11)
    test_row_scaled.test_nan_and_zero_activations_survive_rounding(emulated, format)


def test_fp8_as_int16(emulated):
    test_fp8.test_products_are_far_closer_than_fp8_itself_and_alike_in_any_batch(emulated, 128, 384)
    test_fp8.test_sums_do_not_overflow_when_the_rows_are_parallel(emulated, 1)


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k"])
def test_one_token_of_a_k_quant_gives_the_bits_of_several(emulated, name):
    ops = emulated(exact=False)
    _, weight = test_panels.packed(ops, test_panels.FORMATS[name], 16, 512)
    x = torch.randn(2, 512)
    assert torch.equal(ops.linear(x[:1], weight), ops.linear(x, weight)[:1])


@pytest.mark.parametrize(("bits", "byte"), [(8, 127), (8, -128), (4, 255)])
def test_integers(emulated, bits, byte):
    test_matmul.test_integer_products_err_by_no_more_than_rounding_the_activations(emulated, bits, torch.float16)
    test_matmul.test_integer_sums_do_not_overflow_at_the_extremes(emulated, bits, byte, [1, 1])
    test_matmul.test_nan_and_zero_activations_survive_rounding(emulated, bits)
    test_matmul.test_quantize(emulated, for_rounded_activations(WeightFormat(bits)), torch.bfloat16)
    test_matmul.test_the_hadamard_transform_keeps_the_product_and_spares_the_neighbours_of_an_outlier(emulated, bits)


@pytest.mark.parametrize(("shape", "heads"), test_attention.SHAPES[1::3])
def test_attention_and_norms(emulated, shape, heads):
    test_attention.test_paged_attention(emulated, shape, heads, False, [(70, 70), (1, 200), (33, 129)])
    test_attention.test_a_query_gives_the_same_bits_however_the_prompt_is_cut(emulated, shape, heads)
    test_attention.test_the_float16_cache_rounds_and_saturates_as_the_reference_does(emulated)
    test_attention.test_an_8_bit_cache(emulated, shape, heads)
    test_attention.test_the_e4m3_cache_rounds_ties_to_even_and_saturates(emulated)
    test_rowwise.test_norm(emulated, 15, True)
