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


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_on_a_bare_image(tmp_path):
    (tmp_path / "vllm.py").write_text(VLLM)
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); "
    script += "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    command = [sys.executable, "-c", script, "--rehearse", "--report", tmp_path / "report.md"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    report = (tmp_path / "report.md").read_text()
    rows = "Kimi-K2.5 miniature | passed", "q4_k, 1 tokens | passed", "Tuned", "W4A16, 5 tokens", "Qwen3-Omni: decode"
    assert "with --cpu-moe: prefill" in report and "after a restart | passed" in report
    assert all(row in report for row in rows) and report.count("vLLM: ") == 6
