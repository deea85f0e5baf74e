import http.server
import json

import pytest

from fixtures.servers import listening
from moonlet.entrypoints.cli.load import Client, Report, RequestTiming


def test_figures_from_known_times():
    figures = Report(
        [RequestTiming("", [1, 1.1, 1.2], 1.2, 10, 3), RequestTiming("", [3, 3.4], 3.5, 20, 2)], ["lost"], 5
    ).figures()
    assert (figures["requests"], figures["failed"]) == (2, 1)
    assert (figures["output_tokens_per_second"], figures["total_tokens_per_second"]) == (1, 7)
    assert figures["time_to_first_token_ms"] == pytest.approx({"mean": 2000, "p50": 2000, "p90": 2800, "p99": 2980})
    assert figures["inter_token_latency_ms"]["p50"] == pytest.approx(100)


def test_no_request_is_lost_to_a_server_that_answers_once_on_each_connection():
    class Once(http.server.BaseHTTPRequestHandler):
        protocol_version, answered = "HTTP/1.1", False

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.close_connection = self.answered
            if not self.answered:
                body, self.answered = b'data: {"choices": [{"finish_reason": "stop"}]}\n\n', True
                self.send_response_only(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

    with listening(Once) as port:
        client = Client(f"127.0.0.1:{port}", "m")
        report = client.load([client.prompt(9)] * 3, 1, concurrency=1)
    assert (len(report.timings), report.failures) == (3, [])


@pytest.mark.parametrize(
    "cards", [[{"id": "a", "task": "embed"}, {"id": "b", "task": "generate"}], [{"id": "b"}, {"id": "c"}]]
)
def test_the_default_model_is_the_first_that_generates(cards):
    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"data": cards}))

        def do_POST(self):
            model = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["model"]
            self.answer("data: " + json.dumps({"choices": [{"delta": {"content": model}, "finish_reason": "stop"}]}))

        def answer(self, body):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(body.encode())

    with listening(Echo) as port:
        assert Client(f"127.0.0.1:{port}").chat([], 1).text == "b"
