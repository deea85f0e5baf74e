"""Sends replies, whole or streamed, and stops work for a client that has left."""

import asyncio
import json
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from moonlet.entrypoints.api.body import Body, parse_body, read_body
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.http_protocol import chunked_transport
from moonlet.entrypoints.api.memory import is_small, stop_if_abandoned
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.record import CLIENT_LEFT, current_record

Json = dict[str, Any]
Handler = Callable[[Body], Awaitable[Response]]

_PIECE_BYTES = 2**20
_ITEMS_AT_ONCE = 256
# Escaping all non-ASCII text keeps line separators and lone surrogates out of the stream.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


def json_response(value: object, status: int = 200) -> Response:
    text = to_json(value) if is_small() else "".join(_json_pieces(value))
    return Response(text, status, media_type="application/json")


def _json_pieces(value: object, depth: int = 5) -> Iterator[str]:
    """`to_json` holds the GIL until it is done, so a large value goes through it a part at a time.

    Containers are taken apart down to `depth` levels. The items of a long list go through it in groups.
    """
    stop_if_abandoned()
    if depth and value and isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield "," if number else "{"
            yield to_json(str(key)) + ":"
            yield from _json_pieces(item, depth - 1)
        yield "}"
    elif depth and isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield "," if start else "["
            group = to_json(value[start : start + _ITEMS_AT_ONCE])
            yield group[1:-1]  # without its brackets
        yield "]"
    elif depth and value and isinstance(value, list):
        for number, item in enumerate(value):
            yield "," if number else "["
            yield from _json_pieces(item, depth - 1)
        yield "]"
    else:
        yield to_json(value)


def error_response(path: str, error: Exception) -> Response:
    """Return the error in the shape that clients of this path expect, and note its reason for the log."""
    failure = ApiError.of(error)
    current_record().error = failure.log_message
    if path.startswith("/v1/messages"):
        return json_response(failure.anthropic(), failure.status)
    if path.startswith("/api/"):
        return json_response(failure.ollama(), failure.status)
    return json_response(failure.openai(), failure.status)


def event(data: object, name: str | None = None) -> str:
    """Return one server-sent event."""
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {to_json(data)}\n\n"


def keep_alive_comment() -> str:
    """Clients skip a comment, so this keeps a stream open only for those that count bytes, as proxies do."""
    return ": keep-alive\n\n"


class EventStream(StreamingResponse):
    """Server-sent events, or sound. The generator is closed as soon as the client leaves, which cancels its work.

    A long prompt means minutes without a token, which proxies and clients take for a dead connection. So after
    `keep_alive` seconds of silence (never, if that is 0) the stream sends what `keep_alive_event` returns.
    """

    def __init__(
        self,
        events: AsyncGenerator[str | bytes, None],
        keep_alive: float,
        media_type: str = "text/event-stream",
        keep_alive_event: Callable[[], str] = keep_alive_comment,
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type=media_type, headers=headers)
        self._events = events
        self._keep_alive_interval = keep_alive
        self._keep_alive_event = keep_alive_event
        self._last_write = time.monotonic()
        # A large event goes out in pieces, and a keep-alive must not land between them.
        self._writing = asyncio.Lock()
        self._transport: asyncio.WriteTransport | None = None

    def can_write_now(self) -> bool:
        """Whether all that was written before has left, so that `write_now` keeps the order and piles nothing up."""
        transport = self._transport
        if transport is None or self._writing.locked():
            return False
        # The order matters: a TLS transport that has lost its connection raises when asked for its buffer's size.
        return not (transport.is_closing() or transport.get_write_buffer_size())

    def write_now(self, text: str) -> None:
        """Writes text that is not empty while the generator of events waits. `http_protocol.py` says why."""
        assert self._transport
        data = text.encode()
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._transport = chunked_transport(scope)
        async with aclosing(self._events):
            await _unless_disconnected(self._stream(send), receive)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        timer = asyncio.create_task(self._keep_alive(send))
        try:
            async for text in self._events:
                await self._write(send, text)
        finally:
            timer.cancel()
        await self._write(send, "", more=False)

    async def _write(self, send: Send, text: str | bytes, more: bool = True) -> None:
        async with self._writing:
            await send({"type": "http.response.body", "body": self.render(text), "more_body": more})
            self._last_write = time.monotonic()

    async def _keep_alive(self, send: Send) -> None:
        interval = self._keep_alive_interval
        with suppress(ClientDisconnect):  # the stream's next write finds that out too
            while interval > 0:
                silence = time.monotonic() - self._last_write
                if silence < interval:
                    await asyncio.sleep(interval - silence)
                elif self._writing.locked():
                    await asyncio.sleep(interval)
                else:
                    await self._write(send, self._keep_alive_event())


async def answer(request: Request, schema: type[Body], options: ServerOptions, handle: Handler[Body]) -> Response:
    """Parse the body and run the handler, which is cancelled if the client leaves."""

    async def work(data: bytearray) -> Response:
        return await handle(await parse_body(request, data, schema, options))

    try:
        data = await read_body(request, options)
        return await _unless_disconnected(work(data), request.receive) or Response(status_code=CLIENT_LEFT)
    except ClientDisconnect:
        return Response(status_code=CLIENT_LEFT)
    except Exception as error:
        response = error_response(request.scope["path"], error)
        # The frames hold the body and its media. They are in a cycle with the error, so they would stay until the next
        # garbage collection.
        traceback.clear_frames(error.__traceback__)
        return response


async def send_paced(send: Send, message: Message, timeout: float) -> None:
    """Send a body in pieces, and treat a client that does not take one within `timeout` seconds as gone.

    uvicorn buffers any amount that it is given at once, which the memory budget would not see. Between two pieces it
    waits for the client.
    """
    body = message.get("body", b"")
    more_follows = message.get("more_body", False)
    try:
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece = {"body": body[start:end], "more_body": more_follows or end < len(body)}
            async with asyncio.timeout(timeout):
                await send({**message, **piece})
    except TimeoutError:
        raise ClientDisconnect from None


Result = TypeVar("Result")


async def _unless_disconnected(work: Awaitable[Result], receive: Receive) -> Result | None:
    """Return the result of the work, or cancel it and return None if the client leaves first."""

    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(disconnected())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
    return None if working.cancelled() else working.result()
