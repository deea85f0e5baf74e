"""An OpenTelemetry span for each request that reaches the model, with the names that vLLM gives its own.

OpenTelemetry's SDK reads most of the standard OTEL_* variables itself, but any argument overrides them. So this module
passes an argument only where the variables have said nothing.
"""

import os
import time
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from moonlet.common.errors import LoadError
from moonlet.entrypoints.api.record import RequestRecord

_EXPORTER_MODULES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}
_TLS_FILES = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
_TLS_SCHEMES = ("https://", "grpcs://", "tls://")
_INSTALL_COMMAND = "pip install opentelemetry-sdk opentelemetry-exporter-otlp"


def exporter_module() -> ModuleType:
    """Import the exporter and check its settings. The server calls this before the model loads, to fail early."""
    protocol = _protocol()
    if protocol not in _EXPORTER_MODULES:
        raise LoadError(f"Traces are sent by {' or '.join(_EXPORTER_MODULES)}, not by {protocol}.")
    for name in _TLS_FILES:
        path = _exporter_variable(name)
        if path and not os.access(path, os.R_OK):
            raise LoadError(f"Cannot read {path}, which OTEL_EXPORTER_OTLP_{name} or its TRACES form names.")
    try:
        return import_module(_EXPORTER_MODULES[protocol])
    except ImportError:
        raise LoadError(f"--otlp-traces-endpoint needs OpenTelemetry: {_INSTALL_COMMAND}") from None


def _exporter_variable(name: str) -> str:
    """The form for traces wins over the general one, and an empty variable counts as not set."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def _protocol() -> str:
    return _exporter_variable("PROTOCOL").lower() or "grpc"


def _grpc_is_plain(endpoint: str) -> bool:
    """vLLM's users write grpc://host:4317 for a collector without TLS, so that is the default."""
    if endpoint.lower().startswith(_TLS_SCHEMES):
        return False
    insecure = _exporter_variable("INSECURE")
    if insecure:
        return insecure.lower() == "true"
    return endpoint.lower().startswith("http://") or not any(map(_exporter_variable, _TLS_FILES))


class Traces:
    """Spans leave in batches, from a thread and a bounded queue, so a collector that is down holds up no request."""

    def __init__(self, endpoint: str, model: str) -> None:
        module = exporter_module()
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        service_name = OTELResourceDetector().detect().attributes.get("service.name") or "moonlet"
        self._provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
        if os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() != "none":
            arguments = {"insecure": _grpc_is_plain(endpoint)} if _protocol() == "grpc" else {}
            exporter = module.OTLPSpanExporter(endpoint, **arguments)
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("moonlet")
        self._model = model

    def add(self, record: RequestRecord, headers: Mapping[str, str]) -> None:
        """Add the span of a request that has ended, to the trace that its headers name."""
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        start_time = time.time_ns() - int((record.ended - record.arrived) * 1e9)
        attributes = self._attributes(record)
        span = self._tracer.start_span(
            "llm_request", extract(headers), SpanKind.SERVER, attributes, start_time=start_time
        )
        if "error" in record.finish_reasons:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Send the spans that are still queued."""
        self._provider.shutdown()

    def _attributes(self, record: RequestRecord) -> dict[str, Any]:
        values = {
            "request.id": record.public_id,
            **{f"request.{name}": value for name, value in record.parameters.items() if name != "seed"},
            "response.model": record.model or self._model,
            "response.finish_reasons": sorted(record.finish_reasons),
            "usage.prompt_tokens": record.prompt_tokens,
            "usage.completion_tokens": record.completion_tokens,
            "latency.e2e": record.since_arrival(record.ended),
            "latency.time_in_queue": record.since_arrival(record.scheduled),
            "latency.time_to_first_token": record.since_arrival(record.first_token),
        }
        if record.scheduled and record.first_token:
            values["latency.time_in_model_prefill"] = record.first_token - record.scheduled
            values["latency.time_in_model_decode"] = record.ended - record.first_token
            values["latency.time_in_model_inference"] = record.ended - record.scheduled
        return {f"gen_ai.{name}": value for name, value in values.items() if value is not None}
