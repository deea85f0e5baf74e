"""What the compilers make of the kernels, and what the real models launch."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from fixtures.gpu_code import hazards
from fixtures.gpu_facts import launches_for_a_token, made_ready
from fixtures.gpu_offline import CARDS

pytestmark = pytest.mark.slow

NVIDIA = [name for name, card in CARDS.items() if not card.amd]
KERNELS = "by_choice by_expert combine cos_sin decode embed fused linear merge norm prefill recode rope route sample"
KERNELS += " sort store"


@cache
def compiled(architecture):
    command = [sys.executable, "-m", "tests.kernels.gpu.compiling", architecture]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("architecture", CARDS)
def test_every_kernel_compiles_at_the_real_shapes_within_shared_memory(architecture):
    kernels = compiled(architecture)
    assert [kernel for kernel in kernels if kernel["shared"] > CARDS[architecture].shared_bytes] == []
    assert {kernel["kernel"][1:] for kernel in kernels} == set(KERNELS.split())


def test_no_product_on_hopper_has_its_operand_overwritten():
    assert [kernel for kernel in compiled("sm_90") if kernel["hazards"]] == []


def test_the_scan_finds_a_write_that_comes_round_the_loop_before_a_wait():
    def listing(write, pending):
        lines = write, "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0", f"WARPGROUP.DEPBAR.LE gsb0, {pending}"
        return ".L_x_1:\n" + "".join(f"/*00a0*/ {line} ;\n" for line in (*lines, "@P0 BRA `(.L_x_1)"))

    for write in "HMUL2.BF16_V2 R11, R2, R3", "LDS.128 R8, [R2]":
        assert hazards(listing(write, "0x1")) == [f"{write} "] and hazards(listing(write, "0x0")) == []
    assert hazards(listing("HMUL2.BF16_V2 R12, R2, R3", "0x1")) == []


def test_the_self_test_goes_round_every_tile_of_the_tensor_cores():
    kernels = [kernel for kernel in compiled("sm_90") if kernel["for"] == "large int4 matmul"]
    assert {kernel["tokens"] for kernel in kernels if kernel["tensor_cores"]} == {16, 64, 128}


@pytest.mark.parametrize("architecture", NVIDIA)
def test_decoding_unpacks_an_int4_weight_in_few_instructions_and_loads_keys_ahead(architecture):
    kernels = [kernel for kernel in compiled(architecture) if kernel["for"] == "models"]
    widest = 64 if architecture == "sm_90" else 16  # larger tiles wait for arithmetic, and not for memory
    int4 = [each for each in kernels if each.get("bits") == 4 and each["tensor_cores"] and each["tokens"] <= widest]
    assert int4 and max(kernel["instructions"] for kernel in int4) <= 3.5
    assert all(kernel["copies_ahead"] and kernel["stages"] == 5 for kernel in kernels if kernel["kernel"] == "_decode")


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_no_kernel_is_first_compiled_while_serving(architecture):
    stream, late = made_ready(architecture)
    assert stream.tasks and late == 0


def test_a_token_of_kimi_k2_takes_few_launches():
    assert 61 * 10 < launches_for_a_token() <= 900
