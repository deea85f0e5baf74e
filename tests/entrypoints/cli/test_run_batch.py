import fcntl
import http.server
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from fixtures.servers import MOONLET, hosting, listening, serving_here
from moonlet.entrypoints.cli.main import main
from moonlet.scheduler.scheduler import Scheduler


def line(id, url="/v1/chat/completions", **body):
    prompt = (
        {"prompt": f"Né {id}"} if url == "/v1/completions" else {"messages": [{"role": "user", "content": f"Né {id}"}]}
    )
    body = {"model": "m", "max_tokens": 3, "temperature": 0, "ignore_eos": True} | prompt | body
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def results(path):
    return [*map(json.loads, path.read_bytes().splitlines())]


@pytest.fixture
def batch(llama, tmp_path, monkeypatch):
    """Runs the command on these lines or bytes, from in.jsonl to out.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(lines, *flags):
        (tmp_path / "in.jsonl").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        files = ["-i", "in.jsonl", "-o", "out.jsonl"]
        return main(["run-batch", *files, "--model", str(llama), "--served-model-name", "m", *map(str, flags)])

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def test_results_are_the_servers_and_keep_their_order(batch, out, llama):
    lines = [line("slow", max_tokens=200), line("plain", "/v1/completions", n=2), *(line(n) for n in range(9))]
    assert batch([*lines, line("streamed", stream=True)], "--max-num-seqs", "2") == 0
    assert [result["custom_id"] for result in results(out)] == ["slow", "plain", *range(9), "streamed"]
    assert all(result["error"] is None and result["response"]["status_code"] == 200 for result in results(out))
    with serving_here(llama) as server:
        for asked, result in zip(map(json.loads, lines), results(out), strict=False):
            assert (
                result["response"]["body"]["choices"]
                == server.http.post(asked["url"], json=asked["body"]).json()["choices"]
            )


def test_a_bad_line_gets_its_own_error(batch, out, capsys):
    faults = {
        b'{"custom_id": "cut", "bo': (None, "Line 2: it is not JSON"),
        b"[1]": (None, "one JSON object"),
        b"[" * 5000: (None, "nested too deeply"),
        line("latin").encode("cp1252"): (None, "not UTF-8"),
        line("long", user="x" * 10000).encode(): (None, "--max-body-bytes"),
        line(None).encode(): (None, "custom_id must be"),
        line("first").encode(): ("first", "line 1 has the same custom_id"),
        line("route", "/v1/moderations").encode(): ("route", "url must be one of"),
        line("get").replace("POST", "GET").encode(): ("get", "method must be POST"),
        b'{"custom_id": "bare", "url": "/v1/completions"}': ("bare", "body must be an object"),
        line("hot", temperature=-1).encode(): ("hot", "temperature: must be"),
        line("other", model="other").encode(): ("other", "does not exist"),
    }
    assert batch(b"\n".join([line("first").encode(), *faults, line("last").encode()]), "--max-body-bytes", "9000") == 0
    first, *failed, last = results(out)
    assert first["error"] is last["error"] is None and failed[-1]["response"]["status_code"] == 404
    for result, (id, complaint) in zip(failed, faults.values(), strict=True):
        assert result["custom_id"] == id and complaint in result["error"]["message"]
    assert "2 requests were answered, and 12 have an error" in capsys.readouterr().err


def test_a_run_goes_on_from_wherever_its_output_was_cut(batch, out):
    lines = [line("a"), line("b"), line("a"), line("c")]
    batch(lines[:2])
    first, second = out.read_bytes().splitlines(keepends=True)
    for tail in b"", second[:4], second[:-1], second[:30] + b"\0" * 99, second[:90], second:
        out.write_bytes(first + tail)
        assert batch(lines) == 0 and out.read_bytes().startswith(first + second * (tail == second))
        assert [(r["custom_id"], bool(r["error"])) for r in results(out)] == [*zip("abac", [0, 0, 1, 0], strict=True)]


def test_an_output_of_something_else_is_left_alone(batch, out, capsys):
    lines = [line("a"), line("b")]
    batch(lines)
    before = out.read_bytes()
    for changed, *flags in [[lines[0], line("b", seed=1)]], [lines[:1]]:
        assert batch(changed, *flags) == 1 and out.read_bytes() == before and "--overwrite" in capsys.readouterr().err
    with out.open() as other_run:
        fcntl.flock(other_run, fcntl.LOCK_EX)
        assert batch(lines, "--overwrite") == 1 and out.read_bytes() == before
    assert batch(lines, "-o", "./in.jsonl", "--overwrite") == 1 and "another file" in capsys.readouterr().err
    for other in b"notes", b"{", b'{"id":"a"}', b"\0" * 99, b"\0\0\0\x18ftypmp42", b" " * 30 + b"\0", before + b"{":
        out.write_bytes(other)
        assert batch(lines) == 1 and out.read_bytes() == other
    for damaged in before + b"notes", before + b"\0\0notes", before[:-9] + b"\n":
        out.write_bytes(damaged)
        assert batch([*lines, line("c")]) == 1 and out.read_bytes() == damaged
    replaced = out.read_bytes()
    assert batch(["{", *lines], "--overwrite") == 0
    assert [result["custom_id"] for result in results(out)] == [None, "a", "b"]
    assert batch(lines, "--overwrite") == 0
    [backup] = out.parent.glob("*.previous")  # of the run in which a line failed
    assert backup.read_bytes() == replaced


def test_nothing_is_overwritten_until_a_request_is_answered(batch, out, capsys):
    out.write_text("earlier")
    mistakes = [
        ([line("a")], ["--model", "./nowhere"], "nowhere"),
        ([line("a")], ["-i", "nowhere"], "nowhere"),
        ([line("a")], ["--served-model-name", "mistyped"], "does not exist"),
        (b"\0\0\0\x18ftypmp42", [], ""),
        ([], [], "no requests"),
    ]
    for lines, flags, complaint in mistakes:
        assert batch(lines, "--overwrite", *flags) == 1
        assert complaint in capsys.readouterr().err
        assert out.read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--load-format dummy", "other weights"),
        ("--quantization int8", "precision"),
        ("--dtype float32", "precision"),
        ("--kv-cache-dtype fp8", "precision"),
        ("--chat-template {{messages}}", "chat template"),
        ("--default-chat-template-kwargs.thinking false", "chat template"),
        ("--tool-strict-level off", "parsers"),
        ("--override-generation-config.top_k 2", "sampling defaults"),
        ("--seed 1", "seed"),
        ("--mm-processor-kwargs.fps 1", "media"),
    ],
)
def test_results_of_other_settings_are_not_continued(batch, out, capsys, flags, complaint):
    assert batch([line("a")]) == 0
    before = out.read_bytes()
    assert batch([line("a"), line("b")], *flags.split()) == 1
    assert complaint in capsys.readouterr().err
    assert out.read_bytes() == before


def test_a_model_is_known_by_its_files_and_not_by_its_place(batch, out, llama, tmp_path, capsys):
    assert batch([line("a")]) == 0
    copy = shutil.copytree(llama, tmp_path / "copy", copy_function=shutil.copyfile)
    flags = "--threads 1 --max-num-seqs 3 --enforce-eager --no-enable-prefix-caching -sc none --device cpu --max-n 2"
    assert batch([line("a"), line("b")], "--model", copy, *flags.split()) == 0
    assert "already holds 1 of the 2" in capsys.readouterr().err

    (copy / "generation_config.json").write_text('{"top_k": 1}')
    assert batch([line("a"), line("b")], "--model", copy) == 1
    assert "sampling defaults" in capsys.readouterr().err
    shard = min(copy.glob("*.safetensors"))
    weights = bytearray(shard.read_bytes())
    weights[-9] ^= 1
    shard.write_bytes(weights)
    assert batch([line("a"), line("b")], "--model", copy) == 1
    assert "other weights" in capsys.readouterr().err


def test_the_context_matters_only_to_a_reply_that_filled_it(batch, capsys):
    routes = [line("a"), line("b", "/v1/completions"), line("c", "/v1/messages")]
    routes.append(line("d", "/v1/responses", messages=None, input="Hi", max_output_tokens=3))
    assert batch(routes) == 0
    assert "4 requests were answered" in capsys.readouterr().err
    lines = [*routes, line("long", "/v1/messages", max_tokens=500)]
    assert batch(lines, "--max-model-len", "64") == 0
    assert batch(lines, "--max-model-len", "65") == 1
    assert "line 5 that was made with another --max-model-len" in capsys.readouterr().err


def test_the_shell_cannot_make_the_input_the_output(out):
    out.write_text(line("a"))
    with out.open() as requests:
        command = [MOONLET, "run-batch", "nowhere", "-i", "-", "-o", out, "--overwrite"]
        assert b"another file" in subprocess.run(command, stdin=requests, capture_output=True).stderr


def test_a_refusal_is_not_kept_once_the_limits_change(batch, capsys):
    lines = [line("a"), line("b", n=3)]
    assert batch(lines, "--max-n", "2") == 0
    assert batch(lines, "--max-n", "2") == 0
    assert batch(lines, "--max-n", "3") == 1
    assert "line 2 that was made with other limits" in capsys.readouterr().err


def test_results_with_ids_of_version_1_are_continued(batch, out, llama, tmp_path):
    """That version wrote the file for the first two of these lines, with a model in a folder named "model"."""
    out.write_bytes(before := Path(__file__).with_name("results_version_1.jsonl").read_bytes())
    (tmp_path / "model").symlink_to(llama)
    lines = [line(id) for id in "abcd"]
    assert batch(lines) == 1
    assert batch(lines[:3], "--model", "model") == 0
    assert batch(lines, "--model", "model") == 0
    assert out.read_bytes().startswith(before)
    assert [result["custom_id"] for result in results(out)] == [*"abcd"]


def test_the_way_a_file_was_saved_changes_nothing(batch, out, capsys):
    a, b = line("a"), line("b\u2028")
    batch([a, b])
    forms = [f"\ufeff{a}\r\n\r\n  \r\n{b}\r\n\r\n", f"{a}\r{b}\r", f"\ufeff{a}\n\ufeff\t{b} \n"]
    for saved in *(form.encode() for form in forms), f"{a}\r\n{b}\r\n".encode("utf-16"):
        assert batch(saved) == 0 and "already holds 2 of the 2 results" in capsys.readouterr().err


def test_a_dead_engine_stops_the_run_and_leaves_its_lines_to_the_next(batch, out, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "schedule", lambda scheduler: 1 / 0)
        assert batch([line("a")]) == 1 and "died" in capsys.readouterr().err and results(out) == []
    assert batch([line("a")]) == 0 and results(out)[0]["error"] is None


def test_urls(batch, out, tmp_path, capsys):
    class Uploads(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            out.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/silent":
                self.send_response(200 if self.path == "/out" else 403)
                self.end_headers()

        def log_message(self, *arguments):
            pass

    (waiting := tmp_path / "waiting").mkdir()

    with hosting({"/in": (200, {}, line("a").encode())}) as (port, _), listening(Uploads) as store:
        assert (
            batch(
                [],
                "-i",
                f"http://127.0.0.1:{port}/in",
                "-o",
                f"http://127.0.0.1:{store}/out",
                "--output-tmp-dir",
                waiting,
            )
            == 0
        )
        assert not [*waiting.iterdir()]
        assert [result["custom_id"] for result in results(out)] == ["a"]
        assert batch([], "-i", f"http://127.0.0.1:{port}/gone") == 1 and "404" in capsys.readouterr().err
        for place in f"{store}/silent", f"{store}/refused?signature=secret", "no-port/":
            assert batch([line("b")], "-o", f"http://127.0.0.1:{place}", "--output-tmp-dir", waiting) == 1
            message = capsys.readouterr().err
            assert "secret" not in message
            assert [result["custom_id"] for result in results(Path(message.split()[-1]))] == ["b"]


@pytest.mark.slow
def test_killed_twice_it_ends_with_each_id_once(llama, out):
    lines = "\n".join(line(n, max_tokens=1 + n % 9) for n in range(600)).encode()
    command = [MOONLET, "run-batch", llama, "-i", "-", "-o", out, "--served-model-name", "m", "--max-num-seqs", "8"]
    out.touch()
    for ending in signal.SIGKILL, signal.SIGTERM:
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            process.stdin.write(lines)
            process.stdin.close()
            size = out.stat().st_size
            while out.stat().st_size < size + 20_000 and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(ending)
        assert process.returncode == -ending
    kept = out.read_bytes()
    subprocess.run(command, input=lines, check=True)
    assert [result["custom_id"] for result in results(out)] == [*range(600)] and out.read_bytes().startswith(kept)
