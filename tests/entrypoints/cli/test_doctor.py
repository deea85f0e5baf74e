import pytest

from moonlet.entrypoints.cli.main import main
from moonlet.kernels import cpu
from moonlet.kernels.cpu.backend import Native


def test_doctor_passes_here_and_names_what_is_broken(capsys, monkeypatch, tmp_path):
    assert main(["doctor"]) == 0 and "portable      passed: float32 matmul" in capsys.readouterr().out
    monkeypatch.setattr(Native, "rope", lambda *args, **options: None)
    assert main(["doctor"]) == 1 and "FAILED rope" in capsys.readouterr().out
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    assert main(["doctor"]) == 1 and "C++ compiler" in capsys.readouterr().out


def test_doctor_lists_a_models_kernels_and_fails_on_one_that_is_wrong(llama, capsys, monkeypatch, tmp_path):
    """Triton has only the cache write here, since the interpreter is slow."""
    pytest.importorskip("triton")
    from fixtures.real_card import HAS_CARD
    from moonlet.kernels.gpu.checks.choices import CHECKED_OPS

    monkeypatch.setattr("moonlet.kernels.gpu.backend.rotary.store", lambda *args: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    overrides = ",".join(f"{op}=torch" for op in CHECKED_OPS if op != "store")
    flags = f"--kernels triton --kernel-override {overrides} --max-num-seqs 1 --kv-cache-memory-bytes 10000000"
    assert main(["doctor", str(llama), "--device", "cuda" if HAS_CARD else "cpu", *flags.split()]) == 1
    printed = capsys.readouterr().out
    assert "linear: torch, by --kernel-override" in printed and "store: cache of" in printed
    assert "1 to 16 tokens    torch   kernel WRONG" in printed
