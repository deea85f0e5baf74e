"""The cache of decoded media, and the workers that decode them, as clients meet them."""

import json
import signal

import pytest

from fixtures.readers import stopping_workers
from fixtures.samples import data_url, encoded, image_part, picture, user
from fixtures.servers import serving_here


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni, max_model_len=32, api_key=["a", "b"]) as server:  # a page at full size is 36 tokens
        server.http.headers["Authorization"] = "Bearer a"
        yield server


def test_a_pdfs_pages_are_cached_and_media_that_overflow_the_context_are_not(server):
    pages = encoded(picture(64, 64), "PDF", save_all=True, append_images=[picture(64, 64, 1)])
    document = {"messages": user({"type": "file", "file": {"file_data": data_url(pages)}}), "max_tokens": 1}
    cache = server.engine.prompter.expansions.cache
    before = cache.hits
    for pixels, status, hits in (1024, 200, 0), (1024, 200, 2), (10**6, 400, 2), (10**6, 400, 2):
        reply = server.chat(**document, mm_processor_kwargs={"max_pixels": pixels})
        assert (reply.status_code, cache.hits - before) == (status, hits)


def test_keys_share_no_decoded_media(server):
    body = {"messages": user(image_part(picture(32, 32, 2))), "max_tokens": 1}
    cache = server.engine.prompter.expansions.cache
    before = cache.hits
    for key, hits in ("a", 0), ("b", 0), ("b", 1), ("a", 2):
        reply = server.http.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})
        assert (reply.status_code, cache.hits - before) == (200, hits)


def test_killing_a_worker_in_mid_request_leaves_a_running_stream_untouched(smolvlm, monkeypatch):
    asked = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True, "temperature": 0}
    with serving_here(smolvlm) as server:
        wanted = server.http.post("/v1/completions", json=asked).json()["choices"][0]["text"]
        with_picture = {"messages": user(image_part(picture(32, 32))), "max_tokens": 1}
        server.chat(messages=user(image_part(picture(32, 32, 1))), max_tokens=1)  # starts the worker
        killed = stopping_workers(monkeypatch, signal.SIGKILL)
        with server.http.stream("POST", "/v1/completions", json=asked | {"stream": True}) as stream:
            events = (line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: {"))
            pieces = [next(events)]
            refusal = server.chat(**with_picture)
            pieces += events
        assert killed and refusal.status_code == 400
        assert "messages[0].content[0]: the file cannot be decoded: its decoder crashed" in refusal.text
        assert "".join(json.loads(piece)["choices"][0]["text"] for piece in pieces) == wanted
        assert server.chat(**with_picture).status_code == 200
