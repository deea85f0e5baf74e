"""A Hugging Face Hub on loopback, with as much of its protocol as the client uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.downloads, self.ranges = [], []  # the files that were sent whole, and in part
        self.faults = {}  # by a pattern in the path: a status, the Hub's code and its message; or None for silence
        self.hiccups = {}  # by a pattern in the method and path: statuses that are answered once each
        self.stalls = set()  # the files whose download stops halfway
        self.honours_ranges = True
        self.closing = threading.Event()

    def publish(self, repository, folder, branch="main"):
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        commit = hashlib.sha1(repr(sorted((name, _hash(data)) for name, data in files.items())).encode()).hexdigest()
        self.commits[repository, commit], self.branches[repository, branch] = files, commit
        return commit

    def handle_error(self, request, address):
        """Clients hang up once they have read enough."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        for pattern, fault in hub.faults.items():
            if re.search(pattern, path):
                return hub.closing.wait() if fault is None else self._refuse(*fault)
        for pattern, statuses in hub.hiccups.items():
            if statuses and re.search(pattern, f"{self.command} {path}"):
                return self._refuse(statuses.pop(0))
        repository, route, revision, name = _ROUTE.fullmatch(path).groups()
        if repository not in {known for known, _ in hub.commits}:
            return self._refuse(404, "RepoNotFound")
        commit = hub.branches.get((repository, revision), revision)
        if (files := hub.commits.get((repository, commit))) is None:
            return self._refuse(404, "RevisionNotFound")
        if route == "revision":
            return self._json({"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if route == "tree":
            return self._json([{"type": "file", "path": n, "size": len(d), "oid": _hash(d)} for n, d in files.items()])
        if name not in files:
            return self._refuse(404, "EntryNotFound")
        return self._file(name, files[name], {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[name])}"'})

    do_HEAD = do_GET

    def _file(self, name, data, headers):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.command == "GET":
            (self.server.ranges if wanted else self.server.downloads).append(name)
        if wanted and self.server.honours_ranges:
            return self._send(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
        if self.command == "GET" and name in self.server.stalls:
            self._send(200, data, headers, sent=len(data) // 2)
            return self.server.closing.wait()
        return self._send(200, data, headers)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _refuse(self, status, code="", message=""):
        self._send(status, b"", {"X-Error-Code": code, "X-Error-Message": message})

    def _send(self, status, body, headers, sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent] if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """The only Hub that this process knows, with an empty cache, `hub.cache`."""
    with MockHub() as hub:
        hub.cache = tmp_path_factory.mktemp("hub")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))  # retries need not wait
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()
