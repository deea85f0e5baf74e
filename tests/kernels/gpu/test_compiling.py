import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kernels.gpu.compiling import TARGETS


@pytest.fixture(scope="module")
def compiled():
    """In other processes, since this one's kernels are made for the interpreter."""

    def run(target):
        command, environment = (
            [sys.executable, "-m", "tests.kernels.gpu.compiling", target],
            os.environ | {"TRITON_INTERPRET": "0"},
        )
        return subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        return dict(zip(TARGETS, pool.map(run, TARGETS), strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_at_the_real_shapes_within_shared_memory(compiled, target):
    assert compiled[target].returncode == 0, compiled[target].stderr[-3000:]
    kernels = [json.loads(line) for line in compiled[target].stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > TARGETS[target][2] or not kernel["code"]] == []
    names = {"_attention", "_combine", "_grouped", "_linear", "_merge", "_norm", "_rope", "_route", "_sort", "_store"}
    assert {kernel["kernel"] for kernel in kernels} == names
    variants = {(kernel["BITS"], kernel["TOKENS"] == 1) for kernel in kernels if kernel["kernel"] == "_grouped"}
    assert variants == {(bits, small) for bits in (0, 4, 8) for small in (False, True)}
