"""Streams that are written straight to their connections, against those that go through ASGI without templates."""

import asyncio
import json
import socket
import time
from types import SimpleNamespace

import httpx
import pytest

from fixtures.servers import serving_here
from moonlet.engine.outputs import OutputProcessor
from moonlet.entrypoints.api.dialects.choices import ChoicesTranslator
from moonlet.entrypoints.api.transport import EventStream

TEXT = '<think>Hm, "café"\\ then</think>A line,\nand 月 </b> at the end.'
COMMON = {"model": "m", "stream": True, "temperature": 0, "max_tokens": 70, "ignore_eos": True, "request_id": "r"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def own_server(llama):
    with serving_here(llama, reasoning_parser="qwen3", speculative_config={"method": "none"}) as server:
        yield server


@pytest.fixture
def direct_writes(own_server, script, monkeypatch):
    """Steps come as they do from a GPU: the loop gets its turn between them, and they are not held back."""
    texts = []
    deliver = OutputProcessor.deliver
    write_now = EventStream.write_now
    monkeypatch.setattr("moonlet.engine.engine._CPU_STREAM_INTERVAL", 0)
    monkeypatch.setattr(OutputProcessor, "deliver", lambda *arguments: (deliver(*arguments), time.sleep(0.001)))
    monkeypatch.setattr(EventStream, "write_now", lambda stream, text: (texts.append(text), write_now(stream, text)))
    script(own_server.engine, TEXT)
    return texts


def chunks_of(text):
    *frames, done, _ = text.split("\n\n")
    assert done == "data: [DONE]"
    chunks = [json.loads(frame.removeprefix("data: ")) | {"created": 0} for frame in frames]
    for chunk in chunks:
        chunk.get("usage", {}).pop("prompt_tokens_details", None)  # The second request finds its prompt cached.
    return sorted(chunks, key=lambda chunk: [choice["index"] for choice in chunk["choices"]])


def over_http_1_0(server, path, body):
    """It has no chunks, and so no direct writes."""
    data = json.dumps(body)
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        return connection.makefile("rb").read().decode().partition("\r\n\r\n")[2]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", CHAT | {"n": 2, "temperature": 0.1}),
        ("/v1/chat/completions", CHAT | {"include_reasoning": False, "stop": "the end"}),
        ("/v1/chat/completions", CHAT | {"return_token_ids": True}),
        ("/v1/chat/completions", CHAT | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
        ("/v1/completions", {"prompt": "Hi", "echo": True}),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}),
    ],
)
def test_a_stream_is_the_same_by_either_way(own_server, direct_writes, monkeypatch, path, fields):
    got = own_server.http.post(path, json=COMMON | fields).text
    assert direct_writes
    direct_writes.clear()
    monkeypatch.setattr(ChoicesTranslator, "_make_templates", lambda translator, index: None)
    assert chunks_of(got) == chunks_of(over_http_1_0(own_server, path, COMMON | fields))
    assert not direct_writes


def test_direct_writes_are_counted_in_the_metrics(own_server, direct_writes):
    def counts():
        lines = own_server.http.get("/metrics").text.splitlines()
        names = "vllm:generation_tokens_total", "vllm:inter_token_latency_seconds_count"
        return [float(line.split()[-1]) for line in lines if line.startswith(names)]

    tokens, gaps = counts()
    own_server.chat(**COMMON | CHAT)
    assert direct_writes and counts() == [tokens + 70, gaps + 69]


@pytest.mark.parametrize(("unsent", "closing", "wanted"), [(0, False, True), (1, False, False), (0, True, False)])
def test_only_a_client_that_keeps_up_is_written_to_directly(unsent, closing, wanted):
    async def events():
        yield str(stream.can_write_now())

    async def send(message):
        sent.append(message.get("body"))

    def buffer_size():
        assert not closing  # asyncio's TLS transport raises then
        return unsent

    sent = []
    transport = SimpleNamespace(get_write_buffer_size=buffer_size, is_closing=lambda: closing)
    scope = {"http_version": "1.1", "method": "POST", "state": {"moonlet.transport": transport}}
    stream = EventStream(events(), keep_alive=0)
    asyncio.run(stream(scope, asyncio.Event().wait, send))
    assert sent[1] == str(wanted).encode()
