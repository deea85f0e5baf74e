"""A real `moonlet serve` process, and a file server for it to fetch from. Both are on loopback."""

import contextlib
import http.server
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

MOONLET = str(Path(sys.executable).with_name("moonlet"))


@dataclass
class Server:
    url: str
    summary: str
    process: subprocess.Popen
    http: httpx.Client
    client: openai.OpenAI

    def chat(self, **body):
        return self.http.post("/v1/chat/completions", json={"model": "m"} | body)


@contextlib.contextmanager
def serving(model, *flags, api_key="none"):
    command = [MOONLET, "serve", str(model), "--port", "0", "--served-model-name", "m", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            summary = ""
            for line in process.stdout:
                summary += line
                if line.startswith("curl"):
                    break
            url = re.search(r"http://127\.0\.0\.1:\d+", summary)[0]
            headers = {"Authorization": f"Bearer {api_key}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield Server(
                    url, summary, process, http, openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0)
                )
        finally:
            process.terminate()


@contextlib.contextmanager
def hosting(routes):
    """Serves `routes`, a path to (status, headers, body). Yields the port and the requests seen."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.headers["Host"], self.path))
            status, headers, body = routes.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for piece in [body] if isinstance(body, bytes) else body():
                    self.wfile.write(piece)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port, seen
        server.shutdown()
