import io
import json
import logging
import socket

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fixtures.samples import user
from fixtures.servers import serving_here
from fixtures.waiting import eventually
from moonlet.engine.replies import Replies
from moonlet.entrypoints.api import logs
from moonlet.entrypoints.api.options import ServerOptions


@pytest.fixture(scope="module")
def server(llama):
    with serving_here(llama) as server:
        yield server


@pytest.fixture
def start_log(monkeypatch):
    """Configures the log, and returns a function that waits for a number of lines and returns them."""

    def start(format="json"):
        file = io.StringIO()
        monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(file)])
        logs.configure(ServerOptions(log_format=format))

        def lines(count):
            eventually(lambda: file.getvalue().count("\n") >= count)
            return file.getvalue().splitlines()

        return lines

    yield start
    logs.log.setLevel(logging.NOTSET)


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_request_is_one_line_without_its_prompt(server, start_log, format):
    lines = start_log(format)
    server.chat(messages=user("a secret"), request_id="a\nb\x1b", max_tokens=5, ignore_eos=True)
    [line] = lines(1)
    assert "secret" not in line and r"a\nb\u001b" in line
    assert json.loads(line)["completion_tokens"] == 5 if format == "json" else "completion_tokens=5" in line


@pytest.mark.parametrize("headers", [{}, {"X-Request-Id": "mine"}])
def test_nothing_in_the_log_opens_a_stored_response(server, start_log, headers):
    lines = start_log("text")
    response = server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16}, headers=headers).json()
    id = response["id"]
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    statuses = [
        server.http.get(f"/v1/responses/{id}", headers={"X-Request-Id": id}).status_code,
        server.http.get(f"/v1/responses/{id}/nothing").status_code,
        server.http.get(f"/v1/responses/{id[-32:]}").status_code,
        server.http.post("/v1/responses", json={"previous_response_id": id, "cache_salt": "s"}).status_code,
        server.http.post("/v1/responses", json={"input": [reference], "cache_salt": "s"}).status_code,
    ]
    assert statuses == [200, 404, 404, 404, 404]
    logging.getLogger("any").error("No %s", id)
    for line in lines(7):
        assert id[-32:-24] in line
        assert id[-32:-23] not in line


def test_a_refusal_is_logged_with_its_reason(server, start_log):
    lines = start_log()
    server.chat(messages=user("a secret"), temperature=-1)
    server.chat(messages=user("a secret"), model="https://me:secret@a.example/path?secret")
    server.http.get("/nothing")
    server.http.options("/v1/models", headers={"Origin": server.url, "Access-Control-Request-Method": "DANCE"})
    lines(4)
    with pytest.raises(InvalidStatus):
        connect(server.url.replace("http", "ws") + "/v1/realtime", origin="https://a.example", proxy=None)
    requests = [json.loads(line) for line in lines(5) if '"status"' in line]
    reasons = [
        "temperature: ",
        "'https://a.example' does not exist",
        "There is no route GET /nothing",
        "CORS method",
        "--allowed-origins",
    ]
    assert [request["status"] for request in requests] == [400, 404, 404, 400, 403]
    for request, reason in zip(requests, reasons, strict=True):
        assert reason in request["error"]
        assert "secret" not in json.dumps(request)


def test_a_client_that_leaves_before_its_first_token_is_logged_with_its_prompts_size(server, start_log, monkeypatch):
    lines = start_log()
    submitted = []
    running = Replies.running

    def without_outputs(self, put):
        submitted.append(self)
        return running(self, lambda output: None)

    monkeypatch.setattr(Replies, "running", without_outputs)
    body = json.dumps({"prompt": [*range(30, 70)]})
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        eventually(lambda: submitted)
    [line] = map(json.loads, lines(1))
    assert (line["status"], line["prompt_tokens"], line["body_bytes"]) == (499, 40, len(body))


def test_the_debug_level_prints_no_websocket_header_or_frame(server, start_log, caplog):
    lines = start_log("text")
    caplog.set_level(logging.DEBUG, "uvicorn.error")
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.addHandler(handler := logging.getLogger().handlers[0])
    try:
        url = server.url.replace("http", "ws") + "/v1/realtime"
        with connect(url, additional_headers={"Authorization": "Bearer secret"}, proxy=None) as client:
            client.send('{"type": "secret"}')
            client.recv(10)
        eventually(lambda: any("status=101" in line for line in lines(1)))
    finally:
        uvicorn_log.removeHandler(handler)
    assert any("connection is OPEN" in line for line in lines(1))
    assert not any("secret" in line for line in lines(1))
