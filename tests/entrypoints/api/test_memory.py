"""The budget for the work around the model, as clients meet it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fixtures.budgets import MIB
from fixtures.readers import stopping_workers
from fixtures.samples import image_part, picture, sound_file, tone, user
from fixtures.servers import serving_here
from fixtures.waiting import eventually
from moonlet.entrypoints.api import shared_state
from moonlet.entrypoints.api.memory import MemoryBudget

HI = {"messages": user("Hi"), "max_tokens": 1}
LARGE = image_part(Image.new("1", (8000, 8000)))  # a small file, which takes 256 MB to decode


@pytest.fixture(scope="module")
def budget():
    return MemoryBudget(48 * MIB)


@pytest.fixture(scope="module")
def tight(omni, budget):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_state, "MemoryBudget", lambda capacity: budget)
        with serving_here(omni) as server:
            patch.undo()
            yield server


def begun(server, body, length=None, path="/v1/chat/completions"):
    client = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


def test_the_flag_sets_the_budget(llama):
    with serving_here(llama, request_memory_bytes=3 * MIB) as server:
        assert "limit of 2,097,152 bytes" in server.chat(**HI, user="x" * MIB).text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", HI | {"user": "x" * 12 * MIB}),
        ("/v1/chat/completions", HI | {"user": [[]] * 200_000}),
        ("/v1/chat/completions", {"messages": user(LARGE)}),
        (
            "/v1/chat/completions",
            HI | {"max_tokens": 15, "ignore_eos": True, "n": 128, "logprobs": True, "top_logprobs": 20},
        ),
        ("/v1/completions", {"prompt": [5] * 100, "n": 128, "prompt_logprobs": 20}),
        ("/v1/completions", {"prompt": [5] * 200, "n": 128, "echo": True, "logprobs": 1, "stream": True}),
        ("/v1/responses", {"input": user({"type": "input_image", "image_url": LARGE["image_url"]["url"]})}),
        (
            "/v1/messages/count_tokens",
            {"messages": user({"type": "image", "source": {"type": "url"} | LARGE["image_url"]})},
        ),
        ("/tokenize", {"messages": user(LARGE)}),
    ],
    ids=range(9),
)
def test_what_could_never_fit_is_refused(tight, path, body):
    refused = tight.http.post(path, json=body)
    assert refused.status_code == 400 and "--request-memory-bytes" in refused.text


def test_uploads_are_read_whole_and_charged(tight):
    def transcribe(seconds, rate):
        files = {"file": sound_file(np.tile(tone(1, rate), seconds), rate)}
        return tight.http.post("/v1/audio/transcriptions", files=files, data={"max_completion_tokens": 1})

    long, short = transcribe(14, 96000), transcribe(14, 16000)  # 2.6 MiB, which the parser gets in three pieces
    assert long.json()["usage"] == short.json()["usage"]
    assert "--request-memory-bytes" in transcribe(300, 16000).text


def test_a_burst_that_needs_many_times_the_budget_is_served(tight):
    def ask(seed):
        part = image_part(picture(64, 64, seed).resize((1100, 1100), Image.Resampling.NEAREST), detail="low")
        return tight.chat(
            messages=user(part), max_tokens=1, user="x" * 2 * MIB, mm_processor_kwargs={"max_pixels": 4096}
        )

    with ThreadPoolExecutor(12) as pool:
        assert [reply.status_code for reply in pool.map(ask, range(12))] == [200] * 12


def test_clients_that_leave_stop_decoding_and_waiting_and_text_waits_for_neither(tight, budget, monkeypatch):
    stopped = stopping_workers(monkeypatch)
    body = json.dumps({"messages": user(image_part(picture(64, 64, 99))), "user": "x" * 10 * MIB}).encode()
    with begun(tight, body):
        eventually(lambda: stopped)
        with begun(tight, json.dumps(HI | {"user": "x" * 5 * MIB}).encode()):  # It is read, and waits to be parsed.
            eventually(lambda: budget.waiting)
            assert tight.chat(**HI).status_code == 200
        eventually(lambda: not budget.waiting)
        assert stopped[0].is_running()
    eventually(lambda: not stopped[0].is_running())


def test_an_upload_that_stalls_is_ended(llama):
    with serving_here(llama, client_timeout=0.05) as server, begun(server, b"{", length=2) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"


@pytest.mark.slow
def test_a_download_that_stalls_is_closed(llama):
    body = json.dumps({"prompt": [5] * 1000, "n": 16, "prompt_logprobs": 20, "max_tokens": 1}).encode()  # 20 MB back
    with (
        serving_here(llama, client_timeout=0.5, max_open_requests=1) as server,
        begun(server, body, path="/v1/completions") as stalled,
    ):
        assert stalled.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: server.chat(**HI).status_code == 200)
        with stalled.makefile("rb") as rest:
            assert b"usage" not in rest.read()
