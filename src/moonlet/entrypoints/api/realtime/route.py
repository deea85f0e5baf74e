"""OpenAI's Realtime API: the life of a WebSocket, from its admission to its end."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from starlette.status import WS_1000_NORMAL_CLOSURE, WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.api.body import parse_json
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import ALLOWANCE, take_async
from moonlet.entrypoints.api.realtime.connection import RealtimeConnection
from moonlet.entrypoints.api.realtime.outbox import HoldMemory, Outbox, error_object
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.served_models import ServedModels, current_holder
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.entrypoints.api.transport import Json, error_response

_INLINE_BYTES = ALLOWANCE // 256  # a smaller event never waits for memory, so it is parsed on the event loop
_CLOSING_SECONDS = 1
_GIVE_WAY_SECONDS = 60  # a session in which nobody has spoken for so long ends if another model needs the memory


class Realtime:
    """The endpoint. A server has one, for all its sessions."""

    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self._shared = models.shared
        self._options = models.shared.options

    async def serve(self, socket: WebSocket) -> None:
        model = socket.query_params.get("model")
        with ExitStack() as held, suppress(WebSocketDisconnect):
            try:
                held.enter_context(self._shared.realtime_sessions.slot())
                service = await self._models.audio_service(model)
                session = self._first_session(service, socket)
            except (ApiError, MoonletError) as error:
                await socket.send_denial_response(error_response(socket.url.path, error))
                return
            await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
            outbox = Outbox(held.enter_context(self._memory()))
            connection = RealtimeConnection(service, outbox.send, held.enter_context(self._memory()), session, model)
            await self._run(socket, connection, outbox)

    def _first_session(self, service: Service, socket: WebSocket) -> Session:
        service.engine.require("generate")
        session = Session.initial(service.engine)
        if socket.query_params.get("intent") == "transcription":
            changes = {"type": "transcription", "audio": {"input": {"transcription": {}}}}
            return session.updated(changes, service.engine, "session")
        return session

    @contextmanager
    def _memory(self) -> Iterator[HoldMemory]:
        with self._shared.budget.request(current_tenant()) as account:
            yield partial(self._shared.budget.hold, account)

    async def _run(self, socket: WebSocket, connection: RealtimeConnection, outbox: Outbox) -> None:
        reading = asyncio.create_task(self._read(socket, connection, outbox))
        writing = asyncio.create_task(outbox.deliver(socket, self._options.client_timeout))
        transcribing = asyncio.create_task(connection.transcriber.run())
        revoked = asyncio.create_task(_until_revoked(connection, outbox))
        tasks = [reading, writing, transcribing, revoked]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await connection.responder.close()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()  # raises what the task raised
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                if reading in done:
                    reason = f"Nothing has happened for {self._options.realtime_idle_timeout:g} seconds"
                    await socket.close(WS_1000_NORMAL_CLOSURE, f"{reason} (--realtime-idle-timeout).")
                elif revoked in done:
                    reason = "This session was idle, and another model needed its model's memory."
                    await socket.close(WS_1013_TRY_AGAIN_LATER, reason)
                else:
                    await socket.close(WS_1008_POLICY_VIOLATION, "The client does not take what is sent.")

    async def _read(self, socket: WebSocket, connection: RealtimeConnection, outbox: Outbox) -> None:
        """Handle the client's events. This returns once the session is idle, and raises if the client leaves."""
        while message := await self._receive(socket, connection, outbox):
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            event: Json = {}
            try:
                with self._shared.budget.request(current_tenant()):
                    event = await self._parse(message.get("text") or message.get("bytes") or "")
                    await connection.handle(event)
            except Exception as error:
                event_id = event["event_id"] if isinstance(event.get("event_id"), str) else None
                outbox.send("error", error=error_object(error) | {"event_id": event_id})
            await asyncio.sleep(0)  # events that came together would otherwise keep other tasks from running

    async def _receive(self, socket: WebSocket, connection: RealtimeConnection, outbox: Outbox) -> Message | None:
        """Return the next message, or None once neither side has sent anything for the idle timeout."""
        idle_timeout = self._options.realtime_idle_timeout
        if not idle_timeout:
            return await socket.receive()
        remaining = idle_timeout
        while remaining > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(remaining):
                    return await socket.receive()
            idle_seconds = 0 if connection.busy else time.monotonic() - outbox.last_sent_at
            remaining = idle_timeout - idle_seconds
        return None

    async def _parse(self, frame: str | bytes) -> Json:
        data = bytearray(frame.encode() if isinstance(frame, str) else frame)
        if len(data) < _INLINE_BYTES:
            return parse_json(data, self._options)
        await take_async(2 * len(data))
        return await asyncio.to_thread(parse_json, data, self._options)


async def _until_revoked(connection: RealtimeConnection, outbox: Outbox) -> None:
    """Tell the pool of models when the session is idle, and return once the pool wants the session to end."""

    def is_idle() -> bool:
        last_activity = max(outbox.last_sent_at, connection.heard_at)
        return not connection.busy and time.monotonic() - last_activity > _GIVE_WAY_SECONDS

    claim = current_holder().session
    assert claim
    claim.is_idle = is_idle
    await claim.revoked.wait()
