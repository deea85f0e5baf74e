import json
import socket
import threading

import pytest
import uvicorn

from moonlet.api.app import create_app
from moonlet.api.service import Service
from moonlet.engine.core import Core
from moonlet.engine.engine import Engine
from moonlet.settings import Settings


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(llama, stream, monkeypatch):
    added, removed = threading.Event(), threading.Event()
    add, remove = Core.add, Core.remove
    monkeypatch.setattr(Core, "add", lambda *args: (add(*args), added.set()))
    monkeypatch.setattr(Core, "remove", lambda *args: (remove(*args), removed.set()))
    monkeypatch.setattr(Core, "step", lambda core: removed.wait(0.01) * [])  # so only a cancellation can end it

    engine = Engine(Settings(model=str(llama)))
    server = uvicorn.Server(uvicorn.Config(create_app(Service(engine, ["m"])), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": stream})
        with socket.create_connection(listener.getsockname()) as client:
            client.sendall(
                f"POST /v1/chat/completions HTTP/1.1\r\nHost: m\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            assert added.wait(30)
        assert removed.wait(30) and not engine.core.busy
        server.should_exit = True
        thread.join()
    engine.close()
