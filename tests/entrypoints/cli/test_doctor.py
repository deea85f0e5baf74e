from moonlet.entrypoints.cli.main import main
from moonlet.kernels import cpu
from moonlet.kernels.cpu.backend import Native


def test_doctor_passes_here_and_names_what_is_broken(capsys, monkeypatch, tmp_path):
    assert main(["doctor"]) == 0 and "portable      passed: float32 matmul" in capsys.readouterr().out
    monkeypatch.setattr(Native, "rope", lambda *args, **options: None)
    assert main(["doctor"]) == 1 and "FAILED rope" in capsys.readouterr().out
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    assert main(["doctor"]) == 1 and "C++ compiler" in capsys.readouterr().out
