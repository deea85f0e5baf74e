"""What a line has yet to send. Nothing waits for the client but the task that empties it."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from starlette.websockets import WebSocket

from moonlet.entrypoints.api.realtime.items import new_id
from moonlet.entrypoints.api.transport import to_json

MAX_BYTES = 64 * 2**20

Hold = Callable[[int], bool]  # makes this many bytes all that is charged to the memory budget, if it has room


class Send(Protocol):
    def __call__(self, type: str, /, **fields: object) -> None: ...


class Outbox:
    def __init__(self, hold: Hold) -> None:
        self._hold, self._size, self._overflowed = hold, 0, False
        self._texts: asyncio.Queue[str] = asyncio.Queue()
        self.sent_at = time.monotonic()

    def send(self, type: str, /, **fields: object) -> None:
        self.sent_at = time.monotonic()
        text = to_json({"type": type, "event_id": new_id("event"), **fields})
        self._size += len(text)
        self._overflowed = self._overflowed or self._size > MAX_BYTES or not self._hold(self._size)
        self._texts.put_nowait("" if self._overflowed else text)

    async def deliver(self, socket: WebSocket, patience: float) -> None:
        """Returns only if the client is too far behind."""
        while (text := await self._texts.get()) and not self._overflowed:
            try:
                async with asyncio.timeout(patience):
                    await socket.send_text(text)
            except TimeoutError:
                return
            self._size -= len(text)
            self._hold(self._size)
