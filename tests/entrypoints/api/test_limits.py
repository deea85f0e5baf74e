import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.samples import data_url, image_part, media_part, picture, sound_file, tone, user, video_file
from fixtures.servers import hosting, serving, serving_here
from moonlet.engine.core import EngineCore

HI = [{"role": "user", "content": "Hi"}]
LIMITS = {
    "max_body_bytes": 300_000,
    "max_json_depth": 12,
    "max_n": 2,
    "max_prompt_chars": 5000,
    "max_schema_bytes": 300,
    "max_image_pixels": 1600,
    "max_video_frames": 6,
    "max_audio_seconds": 2,
}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def frames(count, side=32):
    return {
        "messages": user(media_part("video", video_file([picture(side, side)] * count, 2))),
        "mm_processor_kwargs": {"min_pixels": 1024},
    }


def sound(seconds, **form):
    return {"messages": user(media_part("audio", sound_file(tone(seconds), **form)))}


@pytest.fixture(scope="module")
def limited(omni):
    with serving_here(omni, **LIMITS) as server:
        yield server


@pytest.mark.parametrize(
    ("flag", "within", "past"),
    [
        ("--max-body-bytes", {"user": "x" * 290_000}, {"user": "x" * 300_000}),
        ("--max-json-depth", {"user": nested(11)}, {"user": nested(12)}),
        ("--max-n", {"n": 2}, {"n": 3}),
        ("--max-prompt-chars", {"messages": user("the " * 1200)}, {"messages": user("the " * 1300)}),
        ("--max-schema-bytes", {"guided_choice": ["a" * 200]}, {"guided_choice": ["a" * 300]}),
        (
            "--max-image-pixels",
            {"messages": user(image_part(picture(40, 40)))},
            {"messages": user(image_part(picture(41, 40)))},
        ),
        ("--max-image-pixels", frames(2, 40), frames(2, 42)),
        ("--max-video-frames", frames(6), frames(7)),
        ("--max-audio-seconds", sound(2), sound(2.1)),
        ("--max-audio-seconds", sound(2, format="flac", codec="flac"), sound(2.1, format="flac", codec="flac")),
    ],
    ids=range(10),
)
def test_both_sides_of_each_limit(limited, flag, within, past):
    served, refused = (limited.chat(**{"messages": HI, "max_tokens": 1} | fields) for fields in (within, past))
    assert served.status_code == 200, served.text
    assert refused.status_code in (400, 413) and flag in refused.json()["error"]["message"]


def test_a_body_of_unstated_length_is_cut_off(limited):
    assert limited.http.post("/v1/chat/completions", content=(b" " * 1000 for _ in range(400))).status_code == 413


def test_media_stop_being_decoded_once_they_overflow_the_context(server):
    parts = [*[image_part(picture(96, 96))] * 14, {"type": "image_url", "image_url": {"url": data_url(b"never read")}}]
    assert "maximum context length is 2048 tokens" in server.chat(messages=user(*parts)).text


@pytest.mark.parametrize("size", [(1, 1), (4000, 1), (2, 3000)], ids=str)
@pytest.mark.parametrize("name", ["smolvlm", "kimi_vl", "kimi_k2", "omni"])
def test_tiny_and_thin_images_are_served(name, size, request):
    with serving_here(request.getfixturevalue(name)) as server:
        assert server.chat(messages=user(image_part(picture(*size))), max_tokens=1).status_code == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_send_it(server, encoding):
    """With a byte-order mark, no content type, nulls for what is not set, and half a surrogate pair."""
    nulls = dict.fromkeys(
        ["stop", "tools", "tool_choice", "n", "logit_bias", "stream", "response_format", "temperature"]
    )
    request = {
        "messages": [{"role": "user", "content": "é \ud83d", "name": None}],
        "max_tokens": 1,
        "return_prompt_text": True,
    }
    reply = server.http.post(
        "/v1/chat/completions", content=json.dumps(request | nulls | {"stop": "\udc00"}).encode(encoding)
    )
    assert "é \ufffd<|end|>" in reply.json()["prompt_text"]


def test_a_full_queue_is_a_503_with_retry_after_and_a_dead_engine_leaves_nobody_waiting(llama, monkeypatch):
    stepping, die = threading.Event(), threading.Event()
    monkeypatch.setattr(EngineCore, "step", lambda core: core.text.sequences and (stepping.set(), die.wait(30), 1 / 0))
    with serving_here(llama, max_open_requests=1) as server, ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.chat, messages=HI, stream=True)
        assert stepping.wait(30)
        refused = server.chat(messages=HI)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert server.http.get("/health").status_code == 200
        die.set()
        assert "has died" in waiting.result().text and server.http.get("/health").status_code == 503


def test_slow_hosts_and_slow_readers_hold_nobody_up(server):
    release, arrived = threading.Event(), threading.Semaphore(0)

    def stall():
        arrived.release()
        release.wait(30)
        yield b""

    unread = {"messages": HI, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "n": 2}
    with hosting({"/a": (200, {}, stall)}) as (port, _), ThreadPoolExecutor(12) as pool:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{port}/a"}}
        stalled = [pool.submit(server.chat, messages=user(part)) for _ in range(12)]
        assert all(arrived.acquire(timeout=30) for _ in stalled)
        with server.http.stream("POST", "/v1/chat/completions", json=unread):
            assert server.chat(messages=HI, max_tokens=1500, ignore_eos=True).status_code == 200
        assert not any(future.done() for future in stalled)
        release.set()


def test_sigterm_lets_a_running_request_finish_and_the_log_has_no_key_or_prompt(llama, tmp_path):
    request = {
        "messages": [{"role": "user", "content": "my diary"}],
        "stream": True,
        "ignore_eos": True,
        "max_tokens": 1500,
    }
    with (
        (tmp_path / "log").open("w") as log,
        serving(llama, "--api-key", "hunter2", api_key="hunter2", log=log) as server,
    ):
        server.chat(messages=request["messages"], temperature="my diary", other="my diary")
        with server.http.stream("POST", "/v1/chat/completions", json=request) as response:
            lines = response.iter_lines()
            next(lines)
            server.process.send_signal(signal.SIGTERM)
            rest = "".join(lines)
        assert '"finish_reason":"length"' in rest and rest.endswith("[DONE]")
        server.process.wait(30)
    written = server.summary + (tmp_path / "log").read_text()
    assert "'other'" in written and "hunter2" not in written and "diary" not in written
