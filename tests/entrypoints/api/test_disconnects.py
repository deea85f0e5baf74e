import json
import socket
import threading

import pytest

from fixtures.servers import serving_here
from moonlet.engine.stages.text import TextStage


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_stream_is_kept_alive_and_a_client_that_leaves_frees_its_work(llama, stream, monkeypatch):
    added, removed = threading.Event(), threading.Event()
    add, remove = TextStage.add, TextStage.remove
    monkeypatch.setattr(TextStage, "add", lambda *args: (add(*args), added.set()))
    monkeypatch.setattr(TextStage, "remove", lambda *args: (remove(*args), removed.set()))
    monkeypatch.setattr(TextStage, "step", lambda stage: [])  # so only a cancellation can end it

    with serving_here(llama, sse_keep_alive_interval=0.01) as server:
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": stream})
        with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30) as client:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            assert added.wait(30)
            if stream:
                with client.makefile("rb") as lines:
                    assert any(line.startswith((b"data:", b": keep-alive")) for line in lines)
        assert removed.wait(30) and not server.engine.client.core.text.sequences
