"""A real `moonlet serve` process, and a file server for it to fetch from. Both are on loopback."""

import contextlib
import http.server
import re
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx
import openai
import uvicorn

from moonlet.config.engine import EngineConfig
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.app import create_app
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.service import Service

MOONLET = str(Path(sys.executable).with_name("moonlet"))


@dataclass
class Server:
    url: str
    http: httpx.Client
    client: openai.OpenAI
    anthropic: anthropic.Anthropic
    summary: str = ""
    engine: Engine | None = None
    process: subprocess.Popen | None = None

    def chat(self, **body):
        return self.http.post("/v1/chat/completions", json={"model": "m"} | body)


@contextlib.contextmanager
def connected(url, key, **fields):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=120, trust_env=False) as http:
        options = {"api_key": key, "max_retries": 0}
        clients = openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(base_url=url, **options)
        yield Server(url, http, *clients, **fields)


@contextlib.contextmanager
def serving(model, *flags, api_key="none", log=None, launcher=(), program=MOONLET, cwd=None):
    command = [*launcher, program, "serve", str(model), "--port", "0", "--served-model-name", "m", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=cwd) as process:
        try:
            summary = ""
            for line in process.stdout:
                summary += line
                if line.startswith("curl"):
                    break
            with connected(
                re.search(r"http://127\.0\.0\.1:\d+", summary)[0], api_key, summary=summary, process=process
            ) as server:
                yield server
        finally:
            process.terminate()


@contextlib.contextmanager
def listening(handler):
    """Yields the port on which a handler of `http.server`'s answers."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextlib.contextmanager
def hosting(routes):
    """Serves `routes`, a path to (status, headers, body). Yields the port and the requests seen."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.headers["Host"], self.path))
            status, headers, body = routes.get(self.path, (404, {}, b""))
            if status is None:  # the body is the whole response
                return self.write(body)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.write(body)

        def write(self, body):
            with contextlib.suppress(ConnectionError):
                for piece in [body] if isinstance(body, bytes) else body():
                    self.wfile.write(piece)

        def log_message(self, *args):
            pass

    with listening(Handler) as port:
        yield port, seen


@contextlib.contextmanager
def serving_here(model, **settings):
    """The same server inside this process, for tests that reach into it."""
    options = {name: settings.pop(name) for name in list(settings) if name in ServerOptions.__dataclass_fields__}
    engine = Engine(EngineConfig.from_flags(model=str(model), **settings))
    server = uvicorn.Server(
        uvicorn.Config(
            create_app(Service(engine, ServerOptions(served_model_name=["m"], **options))), log_level="warning"
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        with connected(f"http://127.0.0.1:{listener.getsockname()[1]}", "none", engine=engine) as clients:
            yield clients
        server.should_exit = True
        thread.join()
    engine.close()
