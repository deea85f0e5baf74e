"""Sends replies, whole or streamed, and stops work for a client that has left."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from moonlet.api.body import Body, read_body
from moonlet.api.errors import ApiError
from moonlet.api.options import ServerOptions

Json = dict[str, Any]
Handler = Callable[[Body], Awaitable[Response]]

_CLIENT_LEFT = 499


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


async def answer(request: Request, schema: type[Body], options: ServerOptions, handle: Handler[Body]) -> Response:
    """Parse the body and run the handler, which is cancelled if the client leaves."""
    try:
        body = await read_body(request, schema, options)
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
