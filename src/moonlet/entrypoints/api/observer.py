"""The middleware that logs, counts and traces every request, also those that are refused."""

import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moonlet.entrypoints.api.logs import log_request
from moonlet.entrypoints.api.record import RequestRecord, current
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.traces import Traces


class Observer:
    """A WebSocket gets a log line when it ends. The HTTP metrics and the traces leave it out."""

    def __init__(self, app: ASGIApp, models: ServedModels, traces: Traces | None) -> None:
        self._app = app
        self._shared = models.shared
        self._default_label = models.default_label
        self._traces = traces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        record = _new_record(scope)

        async def receive_and_count() -> Message:
            message = await receive()
            record.body_bytes += len(message.get("body", b""))
            return message

        async def send_and_note_status(message: Message) -> None:
            if message["type"] == "websocket.accept":
                record.status = 101
            elif message["type"].endswith("http.response.start"):  # a refused handshake is an HTTP response too
                record.status = message["status"]
            await send(message)

        adds_load = record.method == "POST" and record.path.startswith(("/v1/", "/api/"))
        if adds_load:
            self._shared.load += 1
        token = current.set(record)
        try:
            await self._app(scope, receive_and_count, send_and_note_status)
        except Exception:
            record.status = 500
            raise
        finally:
            current.reset(token)
            if adds_load:
                self._shared.load -= 1
            self._report(record, scope)

    def _report(self, record: RequestRecord, scope: Scope) -> None:
        record.ended = time.monotonic()
        log_request(record, self._shared.options)
        if scope["type"] != "http":
            return
        route = getattr(scope.get("route"), "path", "none")
        self._shared.metrics.count_http(record, route, record.model or self._default_label)
        if self._traces and record.parameters:
            self._traces.add(record, Headers(scope=scope))


def _new_record(scope: Scope) -> RequestRecord:
    client = scope.get("client")
    headers = Headers(scope=scope)
    return RequestRecord(
        method=scope.get("method", "GET"),
        path=scope["path"],
        client=client[0] if client else None,
        from_page="origin" in headers,
        id=headers.get("x-request-id"),
    )
