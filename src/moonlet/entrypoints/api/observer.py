"""Counts, logs and traces every HTTP request, also those that are turned away."""

import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moonlet.entrypoints.api.logs import log_request
from moonlet.entrypoints.api.record import Record, current
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.traces import Traces


class Observer:
    def __init__(self, app: ASGIApp, service: Service, traces: Traces | None) -> None:
        self._app, self._service, self._traces = app, service, traces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, client, service = Headers(scope=scope), scope.get("client"), self._service
        record = Record(scope["method"], scope["path"], client[0] if client else None, headers.get("x-request-id"))

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        loads, token = record.method == "POST" and record.path.startswith("/v1/"), current.set(record)
        service.load += loads
        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            record.status = 500
            raise
        finally:
            service.load -= loads
            current.reset(token)
            record.ended = time.monotonic()
            service.metrics.count_http(record, getattr(scope.get("route"), "path", "none"))
            log_request(record, service.options)
            if self._traces and record.parameters:
                self._traces.add(record, headers)
