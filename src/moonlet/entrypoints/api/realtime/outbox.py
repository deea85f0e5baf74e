"""The events that a connection has yet to send. Only the task that delivers them ever waits for the client."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from starlette.websockets import WebSocket

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.items import new_id
from moonlet.entrypoints.api.transport import Json, to_json

MAX_BYTES = 64 * 2**20

# Sets the total of bytes that its caller has charged to the memory budget. Returns False if the budget has no room.
HoldMemory = Callable[[int], bool]


class SendEvent(Protocol):
    def __call__(self, type: str, /, **fields: object) -> None: ...


class Outbox:
    def __init__(self, hold_memory: HoldMemory) -> None:
        self._hold_memory = hold_memory
        self._frames: asyncio.Queue[str | None] = asyncio.Queue()  # None wakes the delivery after an overflow
        self._size = 0
        self._overflowed = False
        self.last_sent_at = time.monotonic()

    def send(self, type: str, /, **fields: object) -> None:
        self.last_sent_at = time.monotonic()
        frame = to_json({"type": type, "event_id": new_id("event"), **fields})
        self._size += len(frame)
        self._overflowed = self._overflowed or self._size > MAX_BYTES or not self._hold_memory(self._size)
        self._frames.put_nowait(None if self._overflowed else frame)

    async def deliver(self, socket: WebSocket, timeout: float) -> None:
        """Send events as they come. This returns only if the client has fallen too far behind."""
        while True:
            frame = await self._frames.get()
            if frame is None or self._overflowed:
                return
            try:
                async with asyncio.timeout(timeout):
                    await socket.send_text(frame)
            except TimeoutError:
                return
            self._size -= len(frame)
            self._hold_memory(self._size)


def error_object(error: Exception) -> Json:
    """Return the `error` of an event. Realtime's clients expect it to have a code."""
    failure = ApiError.of(error)
    default_code = "server_error" if failure.status >= 500 else "invalid_value"
    return failure.openai()["error"] | {"code": failure.code or default_code}
