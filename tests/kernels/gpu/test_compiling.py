"""What the compilers make of the kernels, and what the real models launch.

The tests that are marked `compiler` take minutes. `make test-tritons` runs them with the oldest Triton and the newest.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from fixtures.gpu_code import hazards
from fixtures.gpu_facts import launches_for_a_token, made_ready
from fixtures.gpu_offline import CARDS, Offline, Served
from moonlet.kernels.gpu.checks.race import SIZE_CLASSES, trial_sizes
from moonlet.kernels.gpu.checks.trial import Trial

pytestmark = pytest.mark.slow

KERNELS = "by_choice by_expert combine cos_sin embed fused linear merge norm paged recode rope route sample sort store"
KERNELS += " unpaged conv_rows conv_starts delta_chunked delta_recurrent blend_norm situ gate low_rank"
KERNELS += " put_raw_keys finish_groups score_groups select_groups stream_norm mix_streams add_to_streams gate_by_match"


@cache
def compiled(*arguments):
    command = [sys.executable, "-m", "tests.kernels.gpu.compiling", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_usable(kernels):
    assert [kernel for kernel in kernels if "error" in kernel] == []
    assert [kernel for kernel in kernels if kernel["shared"] > CARDS[kernel["card"]].shared_bytes] == []
    assert [kernel for kernel in kernels if kernel.get("hazards")] == []


@pytest.mark.compiler
@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_every_kind_of_kernel_compiles_within_shared_memory_and_overwrites_no_operand(architecture):
    kernels = compiled(architecture)
    assert_usable(kernels)
    assert {kernel["kernel"][1:] for kernel in kernels} >= set(KERNELS.split())


def test_the_largest_kernels_compile_for_every_card():
    kernels = compiled("--largest", *CARDS)
    assert_usable(kernels)
    assert {kernel["card"] for kernel in kernels} == set(CARDS)


def test_the_scan_finds_a_write_that_comes_round_the_loop_before_a_wait():
    def listing(write, pending):
        lines = write, "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0", f"WARPGROUP.DEPBAR.LE gsb0, {pending}"
        return ".L_x_1:\n" + "".join(f"/*00a0*/ {line} ;\n" for line in (*lines, "@P0 BRA `(.L_x_1)"))

    for write in "HMUL2.BF16_V2 R11, R2, R3", "LDS.128 R8, [R2]":
        assert hazards(listing(write, "0x1")) == [f"{write} "] and hazards(listing(write, "0x0")) == []
    assert hazards(listing("HMUL2.BF16_V2 R12, R2, R3", "0x1")) == []


@pytest.mark.parametrize("architecture", [name for name, card in CARDS.items() if not card.amd])
def test_decoding_unpacks_an_int4_weight_in_few_instructions_and_loads_keys_ahead(architecture):
    kernels = [kernel for kernel in compiled("--largest", *CARDS) if kernel["card"] == architecture]
    int4 = [kernel for kernel in kernels if kernel.get("bits") == 4 and kernel["tensor_cores"]]
    assert int4 and max(kernel["instructions"] for kernel in int4) <= 3.5
    decoding = next(kernel for kernel in kernels if kernel["kernel"] == "_paged")
    assert decoding["copies_ahead"] and decoding["stages"] == 5


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_no_kernel_is_first_compiled_or_checked_while_serving(architecture):
    stream, late = made_ready(architecture)
    assert stream.tasks and late == 0


def test_the_trials_launch_every_kernel_that_serves_kimi_k2(monkeypatch):
    """Joined kernels have a check of their own."""
    monkeypatch.setattr(Trial, "random", lambda trial, shape, dtype: trial.ops.empty(shape, dtype))
    stream = Offline(CARDS["sm_90"])
    served = Served("Kimi-K2.5", stream, sequences=33)
    stream.tasks.clear()
    for case in served.ops.cases:
        for sizes in SIZE_CLASSES:
            for tokens in trial_sizes(case, sizes):
                case.op.kernel(served.ops, **case.prepare(served.ops, tokens)[0])
    tried = set(stream.tasks)
    served.serve()
    assert {name for name, *_ in stream.tasks.keys() - tried} == {"_fused"}


def test_a_token_of_kimi_k2_takes_few_launches():
    assert 61 * 10 < launches_for_a_token() <= 900
