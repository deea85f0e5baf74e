"""An OpenTelemetry span for each request that reaches the model, with the names that vLLM gives its own."""

import os
import time
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

from moonlet.common.errors import LoadError
from moonlet.entrypoints.api.record import Record

_TRANSPORTS = {"grpc": "grpc", "http/protobuf": "http"}


def exporter_module() -> ModuleType:
    """OpenTelemetry's own variables choose the protocol."""
    variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    if (protocol := next(filter(None, map(os.environ.get, variables)), "grpc")) not in _TRANSPORTS:
        raise LoadError(f"Traces are sent by {' or '.join(_TRANSPORTS)}, not by {protocol}.")
    try:
        return import_module(f"opentelemetry.exporter.otlp.proto.{_TRANSPORTS[protocol]}.trace_exporter")
    except ImportError:
        raise LoadError("--otlp-traces-endpoint needs an extra: pip install 'moonlet[otel]'") from None


class Traces:
    """Spans leave in batches, from a thread and a bounded queue, so a collector that is down holds up no request."""

    def __init__(self, endpoint: str, model: str) -> None:
        module = exporter_module()
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        # Left to itself, gRPC would want TLS for vLLM's grpc://host:4317.
        plain = {"insecure": not endpoint.startswith("https:")} if ".grpc." in module.__name__ else {}
        provider = TracerProvider(
            resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "moonlet")})
        )
        provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter(endpoint, **plain)))
        self._tracer, self._model, self.close = provider.get_tracer("moonlet"), model, provider.shutdown

    def add(self, record: Record, headers: Mapping[str, str]) -> None:
        """Once the request has ended. It continues the trace that the headers name."""
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        scheduled, first, ended = record.scheduled, record.first_token, record.ended
        values = {
            "request.id": record.id,
            **{f"request.{name}": value for name, value in record.parameters.items() if name != "seed"},
            "response.model": self._model,
            "response.finish_reasons": sorted(record.finish_reasons),
            "usage.prompt_tokens": record.prompt_tokens,
            "usage.completion_tokens": record.completion_tokens,
            "latency.e2e": record.since_arrival(ended),
            "latency.time_in_queue": record.since_arrival(scheduled),
            "latency.time_to_first_token": record.since_arrival(first),
        }
        if scheduled and first:
            spans = {"prefill": first - scheduled, "decode": ended - first, "inference": ended - scheduled}
            values |= {f"latency.time_in_model_{name}": seconds for name, seconds in spans.items()}
        attributes = {f"gen_ai.{name}": value for name, value in values.items() if value is not None}
        start = time.time_ns() - int((ended - record.arrived) * 1e9)
        span = self._tracer.start_span("llm_request", extract(headers), SpanKind.SERVER, attributes, start_time=start)
        if "error" in record.finish_reasons:
            span.set_status(StatusCode.ERROR)
        span.end()
