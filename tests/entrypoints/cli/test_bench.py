import json
import socket

from fixtures.servers import serving_here
from moonlet.entrypoints.cli.load import Client
from moonlet.entrypoints.cli.main import main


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


def test_results_are_added_to_or_replaced_and_other_files_are_left_alone(llama, tmp_path, capsys):
    result, clip = tmp_path / "result.json", tmp_path / "clip.mp4"
    clip.write_bytes(b"\0\0\0\x18ftypmp42")
    with serving_here(llama) as server:
        line = ["bench", server.url, "--requests", "1", "--input-tokens", "9", "--output-tokens", "2"]
        assert main([*line, "--result-filename", str(clip)]) == 1
        line += ["--result-filename", str(result)]
        assert main(line) == 0
        assert main([*line, "--label", "a"]) == 0
        assert main([*line, "--append-result", "--metadata", "tp=2"]) == 0
        assert main(line) == 1
        assert "several results" in capsys.readouterr().err
    first, second = map(json.loads, result.read_text().splitlines())
    assert (first["label"], second["tp"], second["total_output_tokens"]) == ("a", "2", 2)
    assert clip.read_bytes() == b"\0\0\0\x18ftypmp42"


def test_vllms_flags_shape_the_requests(monkeypatch):
    bodies = []

    def answer(client, body):
        bodies.append(body)
        yield {"choices": [{"finish_reason": "length"}]}

    monkeypatch.setattr(Client, "chunks", answer)
    monkeypatch.setattr(Client, "drafts", lambda client: (0, 0))
    line = "bench serve --num-prompts 40 --output-len 10 --random-range-ratio 0.2 --random-prefix-len 5 --top-p 0.5"
    assert main([*line.split(), "--seed", "1"]) == 0
    assert {body["max_tokens"] for body in bodies[1:]} == {8, 9, 10, 11, 12}
    assert {body["top_p"] for body in bodies} == {0.5}
    starts = [body["messages"][0]["content"].split() for body in bodies[1:]]
    assert len({tuple(words[:5]) for words in starts}) == 1 < len({words[5] for words in starts})


def test_bench_without_a_server(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", f"127.0.0.1:{closed.getsockname()[1]}"]) == 1
    assert "did not answer" in capsys.readouterr().err
