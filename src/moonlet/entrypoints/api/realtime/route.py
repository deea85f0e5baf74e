"""OpenAI's Realtime API: a WebSocket's life, from its admission to its end."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from starlette.status import WS_1000_NORMAL_CLOSURE, WS_1008_POLICY_VIOLATION
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from moonlet.entrypoints.api.audio.names import unless_openais
from moonlet.entrypoints.api.body import parse_json
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import ALLOWANCE, take_async
from moonlet.entrypoints.api.realtime.line import Line
from moonlet.entrypoints.api.realtime.outbox import Hold, Outbox
from moonlet.entrypoints.api.realtime.response import error_fields
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, error_response

_INLINE_BYTES = ALLOWANCE // 256  # less never waits for memory
_CLOSING_SECONDS = 1


class Realtime:
    def __init__(self, service: Service) -> None:
        self._service, self._options, self._lines = service, service.options, 0

    async def serve(self, socket: WebSocket) -> None:
        try:
            session = self._admit(socket)
        except ApiError as error:
            return await socket.send_denial_response(error_response(socket.url.path, error))
        self._lines += 1
        try:
            with suppress(WebSocketDisconnect), self._holding() as hold, self._holding() as hold_unsent:
                await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
                outbox = Outbox(hold_unsent)
                await self._converse(socket, Line(self._service, outbox.send, hold, session), outbox)
        finally:
            self._lines -= 1

    def _admit(self, socket: WebSocket) -> Session:
        self._service.check_model(unless_openais(socket.query_params.get("model")))
        if self._lines >= self._options.max_realtime_sessions:
            raise ApiError(503, "The server has no line free (--max-realtime-sessions); try again.")
        engine, session = self._service.engine, Session.first(self._service.engine)
        if socket.query_params.get("intent") == "transcription":
            changes = {"type": "transcription", "audio": {"input": {"transcription": {}}}}
            return session.updated(changes, engine, "session")
        return session

    @contextmanager
    def _holding(self) -> Iterator[Hold]:
        with self._service.budget.request() as account:
            yield partial(self._service.budget.hold, account)

    async def _converse(self, socket: WebSocket, line: Line, outbox: Outbox) -> None:
        reading = asyncio.create_task(self._read(socket, line, outbox))
        writing = asyncio.create_task(outbox.deliver(socket, self._options.client_timeout))
        tasks = reading, writing, asyncio.create_task(line.transcriber.run())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await line.responder.close()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                if reading in done:
                    reason = f"Nothing has happened for {self._options.realtime_idle_timeout:g} seconds"
                    await socket.close(WS_1000_NORMAL_CLOSURE, f"{reason} (--realtime-idle-timeout).")
                else:
                    await socket.close(WS_1008_POLICY_VIOLATION, "The client does not take what is sent.")

    async def _read(self, socket: WebSocket, line: Line, outbox: Outbox) -> None:
        """Returns once the line is idle, and raises if the client leaves."""
        while message := await self._receive(socket, line, outbox):
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            event: Json = {}
            try:
                with self._service.budget.request():
                    await line.obey(event := await self._parse(message.get("text") or message.get("bytes") or ""))
            except Exception as error:
                cause = id if isinstance(id := event.get("event_id"), str) else None
                outbox.send("error", error=error_fields(ApiError.of(error)) | {"event_id": cause})
            await asyncio.sleep(0)  # events that have come together would otherwise be obeyed without a break

    async def _receive(self, socket: WebSocket, line: Line, outbox: Outbox) -> Message | None:
        wait = patience = self._options.realtime_idle_timeout
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait or None):
                    return await socket.receive()
            if (wait := patience if line.responder.running else outbox.sent_at + patience - time.monotonic()) <= 0:
                return None

    async def _parse(self, frame: str | bytes) -> Json:
        data = bytearray(frame.encode() if isinstance(frame, str) else frame)
        if len(data) < _INLINE_BYTES:
            return parse_json(data, self._options)
        await take_async(2 * len(data))
        return await asyncio.to_thread(parse_json, data, self._options)
