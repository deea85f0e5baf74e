"""Bodies in and replies out, the same way for every endpoint."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from moonlet.api.errors import ApiError
from moonlet.errors import RequestError

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)
Handler = Callable[[Body], Awaitable[Response]]

MAX_BODY_BYTES = 256 * 2**20
_CLIENT_LEFT = 499
_MAX_IGNORED_FIELDS = 200

log = logging.getLogger(__name__)
_ignored_fields: set[str] = set()  # each is logged once


def to_json(value: object) -> str:
    # Escaping all non-ASCII text keeps line separators and lone surrogates out of the stream.
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def error_response(path: str, error: Exception) -> Response:
    failure = ApiError.of(error)
    return json_response(failure.anthropic() if path.startswith("/v1/messages") else failure.openai(), failure.status)


def event(data: object, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {to_json(data)}\n\n"


class EventStream(StreamingResponse):
    """Server-sent events. The generator is closed as soon as the client leaves, which cancels its work."""

    def __init__(self, events: AsyncGenerator[str, None], keep_alive: float) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._events, self._keep_alive = events, keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await _unless_disconnected(self._stream(send), receive)

    async def _stream(self, send: Send) -> None:
        silent = True

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            """A long prompt means minutes without a token, which proxies and clients take for a dead connection."""
            nonlocal silent
            while self._keep_alive:
                await asyncio.sleep(self._keep_alive)
                if silent:
                    await write(": keep-alive\n\n")
                silent = True

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        timer = asyncio.create_task(keep_alive())
        try:
            async for text in self._events:
                silent = False
                await write(text)
        finally:
            timer.cancel()
        await write("", more=False)


async def answer(request: Request, schema: type[Body], handle: Handler[Body]) -> Response:
    """Parse the body and run the handler, which is cancelled if the client leaves."""
    try:
        data = await _read(request)
        if request.headers.get("content-type", "").startswith("multipart/form-data"):
            body = _validate(await _form(request, data), schema)
        else:
            body = await asyncio.to_thread(lambda: _validate(_json(data), schema))
        return await _unless_disconnected(handle(body), request.receive) or Response(status_code=_CLIENT_LEFT)
    except ClientDisconnect:
        return Response(status_code=_CLIENT_LEFT)
    except Exception as error:
        return error_response(request.url.path, error)


Result = TypeVar("Result")


async def _unless_disconnected(work: Awaitable[Result], receive: Receive) -> Result | None:
    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(disconnected())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
    return None if working.cancelled() else working.result()


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The request body is larger than the limit of {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _form(request: Request, data: bytes) -> dict[str, Any]:
    async def again() -> Message:
        return {"type": "http.request", "body": data}

    async with Request(request.scope, again).form() as form:
        return {key: value if isinstance(value, str) else await value.read() for key, value in form.items()}


def _json(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    return fields


def _validate(fields: dict[str, Any], schema: type[Body]) -> Body:
    for name in fields.keys() - schema.model_fields.keys() - _ignored_fields:
        if len(_ignored_fields) < _MAX_IGNORED_FIELDS:
            _ignored_fields.add(name)
            log.warning(f"Requests have the field {name[:60]!r}, which moonlet ignores.")
    try:
        # Clients write null for a field that they leave to the server.
        return schema.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(first["msg"][0].lower() + first["msg"][1:], _field_name(fields, first["loc"])) from None


def _field_name(value: Any, location: tuple[int | str, ...]) -> str:
    """pydantic's locations also name the members of unions, which are not in the request."""
    name = ""
    for step in location:
        if isinstance(value, dict) and (step in value or not name):
            name, value = f"{name}.{step}", value.get(step)
        elif isinstance(value, list) and isinstance(step, int):
            name, value = f"{name}[{step}]", value[step]
    return name.removeprefix(".")
