import os
import subprocess
import sys
from pathlib import Path

import pytest

# Packages that a bare GPU image may lack, and that transformers does not bring.
ABSENT = ["av", "fastapi", "llguidance", "pillow_heif", "prometheus_client", "pypdfium2", "pytest", "uvicorn"]


VLLM = """
SamplingParams = dict
class LLM:
    def __init__(self, folder, **options):
        open(folder + "/config.json").close()
    def generate(self, prompts, params, use_tqdm):
        pass
"""


# Two parts are replaced: one by a function that raises an error, and one by a function that hangs.
BROKEN = """
import sys, time, types
sys.modules["benchmarks.gpu.tuning"] = types.SimpleNamespace(tune=lambda bench: 1 / 0)
sys.modules["benchmarks.gpu.layouts"] = types.SimpleNamespace(layouts=lambda bench: time.sleep(600))
"""


def rehearsed(folder, prelude, *arguments):
    """`prelude` runs at the start of each of the benchmark's processes."""
    (folder / "sitecustomize.py").write_text(prelude)
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--report", folder / "report.md", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    return done, (folder / "report.md").read_text()


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_on_a_bare_image_and_names_what_it_timed(tmp_path):
    (tmp_path / "vllm.py").write_text(VLLM)
    done, report = rehearsed(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    rows = "Kimi-K2.5 miniature | passed", "q4_k, 1 tokens | passed", "Tuned", "W4A16, 5 tokens", "Qwen3-Omni: decode"
    assert "with --cpu-moe: prefill" in report and "after a restart | passed" in report
    assert all(row in report for row in rows) and report.count("tok/s | vLLM |") == 6
    cells = [line.split(" | ") for line in report.splitlines() if line.startswith("|")]
    assert all(implementation for _, _, implementation, _ in cells)
    assert [row[2] for row in cells if "W4A16, 5 tokens" in row[0]] == ["torch", "triton"]


@pytest.mark.slow
def test_the_benchmark_goes_on_after_a_part_that_hangs(tmp_path):
    done, report = rehearsed(tmp_path, BROKEN, "--parts", "layouts", "tuning", "--seconds", "1")
    assert done.returncode == 1 and "The rest of layouts | FAILED: it took over 1 s" in report
    assert "The rest of tuning | FAILED: ZeroDivisionError" in report
