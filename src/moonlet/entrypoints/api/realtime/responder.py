"""Runs a line's responses, and has their prompts read ahead of time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from moonlet.common.errors import MoonletError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.history import History
from moonlet.entrypoints.api.realtime.items import Item, Part, new_id
from moonlet.entrypoints.api.realtime.outbox import Send
from moonlet.entrypoints.api.realtime.prompts import fitted
from moonlet.entrypoints.api.realtime.response import Response
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.kernels.interface import PAGE_SIZE

MAX_OUT_OF_BAND = 8  # responses at once on a line


class Responder:
    def __init__(self, service: Service, send: Send, history: History, on_end: Callable[[Response], None]) -> None:
        """`on_end` is told of each response that ends without being cancelled."""
        self._service, self._engine, self._send, self._history = service, service.engine, send, history
        self._conversation_id, self._on_end = new_id("conv"), on_end
        self.running: dict[Response, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._reading: asyncio.Task[None] | None = None

    @property
    def current(self) -> Response | None:
        """The one that writes to the conversation."""
        return next((response for response in self.running if response.history), None)

    def respond(
        self, session: Session, items: Sequence[Item], in_band: bool = True, metadata: Json | None = None
    ) -> None:
        if in_band and (current := self.current):
            message = f"The conversation already has the active response {current.id}; wait for it or cancel it."
            raise ApiError(400, message, code="conversation_already_has_active_response")
        if not in_band and len(self.running) - bool(self.current) >= MAX_OUT_OF_BAND:
            raise ApiError(400, f"A line runs at most {MAX_OUT_OF_BAND} responses outside its conversation at once.")
        self._stop_reading()
        about = {"conversation_id": self._conversation_id if in_band else None, "metadata": metadata}
        response = Response(self._send, session, self._history if in_band else None, about)
        self.running[response] = self._spawn(partial(self._respond, response, session, [*items]))

    def cancel(self, response: Response, reason: str) -> None:
        self.running.pop(response).cancel()
        response.end("cancelled", reason=reason)

    def read_ahead(self, session: Session, sound: Part) -> None:
        """Bring the conversation and the start of a turn into the prefix caches of the text decoder and the talker."""
        items = [*self._history.items, Item(role="user", content=[sound])]

        def request() -> Request:
            request, _ = fitted(self._engine, session.setup(self._engine), items)
            # The reply may be waiting behind this, so it stops after the last whole page of sound: no more is kept.
            # A draft's cache needs one token beyond it.
            until = request.prompt.spans[-1].stop // PAGE_SIZE * PAGE_SIZE + 1 if sound.seconds else None
            return replace(request, params=replace(request.params, max_tokens=0), conversation=None, read_until=until)

        async def read() -> None:
            with suppress(MoonletError):  # the response will meet the same, and report it
                replies = await self._service.prepare(lambda: [request()])
                async with aclosing(replies.steps()) as steps:
                    async for _ in steps:
                        pass

        if self._engine.info.limits.prefix_caching:
            self._stop_reading()
            self._reading = self._spawn(read)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def run() -> None:
            with self._service.budget.request():
                await work()

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        return task

    def _stop_reading(self) -> None:
        """The steps that have run stay in the cache, and the next prompt goes on from there."""
        if self._reading:
            self._reading.cancel()

    async def _respond(self, response: Response, session: Session, items: Sequence[Item]) -> None:
        try:
            request, dropped = await asyncio.to_thread(fitted, self._engine, session.setup(self._engine), items)
            if response.history:
                response.history.delete(dropped)
            response.count_media(request.prompt)
            async with aclosing(self._service.steps(await self._service.prepare(lambda: [request]))) as steps:
                async for ready in steps:
                    response.step([event for _, events in ready for event in events])
        except Exception as error:
            response.fail(ApiError.of(error))
        del self.running[response]
        self._on_end(response)
