import http.server
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from fixtures.servers import listening, serving_here
from moonlet.common.errors import LoadError
from moonlet.entrypoints.api.record import RequestRecord
from moonlet.entrypoints.api.traces import Traces, exporter_module

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.fixture(autouse=True)
def set_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@contextmanager
def collecting(credentials=None):
    """Yields the address of a gRPC collector, and a list of the resource spans and the headers that it gets."""
    received = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append((request.resource_spans[0], dict(context.invocation_metadata())))
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor())
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    if credentials:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", received
    finally:
        server.stop(0)


def send_span(endpoint):
    traces = Traces(endpoint, "m")
    record = RequestRecord()
    record.ended = record.arrived
    traces.add(record, {})
    traces.close()


def values(attributes):
    return {each.key: each.value.string_value or each.value.int_value for each in attributes}


def test_a_span_continues_the_clients_trace_and_opens_no_response(llama):
    with collecting() as (address, received), serving_here(llama, otlp_traces_endpoint=f"grpc://{address}") as server:
        server.http.headers["traceparent"] = f"00-{'ab' * 16}-{'cd' * 8}-01"
        body = {"input": "Hi", "max_output_tokens": 16, "ignore_eos": True}
        id = server.http.post("/v1/responses", json=body).json()["id"]
    [(resource_spans, _)] = received
    [span] = resource_spans.scope_spans[0].spans
    assert (span.name, span.trace_id.hex()) == ("llm_request", "ab" * 16)
    assert values(span.attributes)["gen_ai.usage.completion_tokens"] == 16
    assert values(span.attributes)["gen_ai.request.id"] == id[:13] + "..."
    assert values(resource_spans.resource.attributes)["service.name"] == "moonlet"


@pytest.mark.parametrize(
    ("variables", "name"),
    [({}, "listed"), ({"OTEL_SERVICE_NAME": ""}, "listed"), ({"OTEL_SERVICE_NAME": "named"}, "named")],
)
def test_the_variables_name_the_service_and_add_headers(set_variables, variables, name):
    set_variables({"OTEL_RESOURCE_ATTRIBUTES": "service.name=listed,team=a%20b", f"{OTLP}TRACES_HEADERS": "x-team=1"})
    set_variables(variables)
    with collecting() as (address, received):
        send_span(address)
    [(resource_spans, headers)] = received
    resource = values(resource_spans.resource.attributes)
    assert (resource["service.name"], resource["team"], headers["x-team"]) == (name, "a b", "1")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    command += " -subj /CN=collector -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate"


@pytest.mark.parametrize(
    ("scheme", "variables"),
    [
        ("grpc://", {f"{OTLP}INSECURE": "false"}),
        ("http://", {f"{OTLP}INSECURE": "true", f"{OTLP}TRACES_INSECURE": "FALSE"}),
        ("https://", {f"{OTLP}INSECURE": "true"}),
        ("", {}),
    ],
)
def test_spans_go_by_tls_when_the_variables_ask_for_it(set_variables, certificate, scheme, variables):
    set_variables(variables | {f"{OTLP}CERTIFICATE": certificate})
    pair = certificate.with_name("key").read_bytes(), certificate.read_bytes()
    with collecting(grpc.ssl_server_credentials([pair])) as (address, received):
        send_span(scheme + address)
    assert len(received) == 1


@pytest.mark.parametrize("variables", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_the_variables_switch_traces_off(set_variables, variables):
    set_variables(variables)
    with collecting() as (address, received):
        send_span(address)
    assert not received


def test_spans_go_by_http(set_variables):
    paths = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.append(self.path)
            self.send_response_only(200)
            self.end_headers()

    set_variables({f"{OTLP}PROTOCOL": "grpc", f"{OTLP}TRACES_PROTOCOL": "http/protobuf"})
    with listening(Collector) as port:
        send_span(f"http://127.0.0.1:{port}/v1/traces")
    assert paths == ["/v1/traces"]


@pytest.mark.parametrize(("name", "value"), [("PROTOCOL", "http/json"), ("TRACES_CERTIFICATE", "/no/such/file")])
def test_a_wrong_variable_stops_the_start(set_variables, name, value):
    set_variables({OTLP + name: value})
    with pytest.raises(LoadError, match=value):
        exporter_module()
