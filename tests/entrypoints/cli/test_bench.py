import json
import socket

from moonlet.entrypoints.cli.main import main
from tests.support.servers import serving_here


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
