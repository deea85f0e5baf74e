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
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.inputs.budget import is_small, stop_if_abandoned

Json = dict[str, Any]
Handler = Callable[[Body], Awaitable[Response]]

_CLIENT_LEFT = 499
_PIECE = 2**20
_ITEMS_AT_ONCE = 256


def to_json(value: object) -> str:
    # Escaping all non-ASCII text keeps line separators and lone surrogates out of the stream.
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200) -> Response:
    text = to_json(value) if is_small() else "".join(_json_pieces(value))
    return Response(text, status, media_type="application/json")


def _json_pieces(value: object, depth: int = 5) -> Iterator[str]:
    """`to_json` holds the interpreter until it is done, so a large value goes through it a part at a time."""
    stop_if_abandoned()
    if depth and value and isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield ("," if number else "{") + to_json(str(key)) + ":"
            yield from _json_pieces(item, depth - 1)
        yield "}"
    elif depth and value and isinstance(value, list):
        step = _ITEMS_AT_ONCE if len(value) > _ITEMS_AT_ONCE else 1
        for start in range(0, len(value), step):
            yield "," if start else "["
            yield from (
                _json_pieces(value[start], depth - 1) if step == 1 else [to_json(value[start : start + step])[1:-1]]
            )
        yield "]"
    else:
        yield to_json(value)


def error_response(path: str, error: Exception) -> Response:
    failure = ApiError.of(error)
    return json_response(failure.anthropic() if path.startswith("/v1/messages") else failure.openai(), failure.status)


def event(data: object, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {to_json(data)}\n\n"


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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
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
        return await _unless_disconnected(work(data), request.receive) or Response(status_code=_CLIENT_LEFT)
    except ClientDisconnect:
        return Response(status_code=_CLIENT_LEFT)
    except Exception as error:
        response = error_response(request.url.path, error)
        traceback.clear_frames(error.__traceback__)  # they are in a cycle with it, and hold the body and its media
        return response


async def send_paced(send: Send, message: Message, patience: float) -> None:
    """uvicorn would buffer any amount, out of the budget's sight. Between pieces it waits for the client."""
    body, more = message.get("body", b""), message.get("more_body", False)
    try:
        for start in range(0, len(body) or 1, _PIECE):
            piece = {"body": body[start : start + _PIECE], "more_body": more or start + _PIECE < len(body)}
            async with asyncio.timeout(patience):
                await send({**message, **piece})
    except TimeoutError:
        raise ClientDisconnect from None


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
