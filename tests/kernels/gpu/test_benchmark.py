import subprocess
import sys
from pathlib import Path

# Packages that a bare GPU image may lack, and that transformers does not bring.
ABSENT = ["av", "fastapi", "llguidance", "pillow_heif", "prometheus_client", "pypdfium2", "pytest", "uvicorn"]


def test_the_gpu_benchmark_rehearses_on_a_bare_image():
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); "
    script += "runpy.run_path('benchmarks/gpu.py', run_name='__main__')"
    command = [sys.executable, "-c", script, "--rehearse"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert all(row in done.stdout for row in ("Kimi-K2.5 miniature | passed", "W4A16, 5 tokens", "Qwen3-Omni: decode"))
