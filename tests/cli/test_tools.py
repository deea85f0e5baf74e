"""`moonlet bench`, `moonlet doctor` and `moonlet --help`."""

import json
import socket
import subprocess
import sys

import pytest

from moonlet.cli.commands import COMMANDS
from moonlet.cli.load import Report, Timing
from moonlet.cli.main import main
from moonlet.kernels import cpu
from moonlet.kernels.cpu.backend import Native
from tests.support.servers import serving_here


def test_figures_from_known_times():
    figures = Report([Timing("", [1, 1.1, 1.2], 1.2, 10, 3), Timing("", [3, 3.4], 3.5, 20, 2)], ["lost"], 5).figures()
    assert (figures["requests"], figures["failed"]) == (2, 1)
    assert (figures["output_tokens_per_second"], figures["total_tokens_per_second"]) == (1, 7)
    assert figures["time_to_first_token_ms"] == pytest.approx({"mean": 2000, "p50": 2000, "p90": 2800, "p99": 2980})
    assert figures["inter_token_latency_ms"]["p50"] == pytest.approx(100)


def test_bench_against_a_server(smolvlm, capsys):
    with serving_here(smolvlm, api_key=["k"]) as server:
        line = ["bench", f"{server.url}/v1", "--concurrency", "3", "--input-tokens", "9", "--output-tokens", "12"]
        assert main(line) == 1 and "401" in capsys.readouterr().err
        assert main([*line, "--api-key", "k", "--json"]) == 0
        figures = json.loads(capsys.readouterr().out)
        assert (figures["requests"], figures["output_tokens"]) == (12, 144)
        assert main([*line, "--api-key", "k", "--image", "40x30", "--requests", "1"]) == 0
        assert "Time to first token" in capsys.readouterr().out
        assert main([*line, "--api-key", "k", "--input-tokens", "9k"]) == 1
        assert "maximum context length" in capsys.readouterr().err


def test_bench_without_a_server(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", f"127.0.0.1:{closed.getsockname()[1]}"]) == 1
    assert "did not answer" in capsys.readouterr().err


def test_doctor_passes_here_and_names_what_is_broken(capsys, monkeypatch, tmp_path):
    assert main(["doctor"]) == 0 and "portable      passed: float32 matmul" in capsys.readouterr().out
    monkeypatch.setattr(Native, "rope", lambda *args, **options: None)
    assert main(["doctor"]) == 1 and "FAILED rope" in capsys.readouterr().out
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    assert main(["doctor"]) == 1 and "C++ compiler" in capsys.readouterr().out


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_imports_nothing_slow(command):
    script = "import sys; sys.modules.update(torch=None, numpy=None, fastapi=None, httpx=None, PIL=None); "
    script += "from moonlet.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *command, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("usage: moonlet")
