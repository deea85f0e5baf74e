"""Runs a session's responses, and prefills their prompts while the user is still speaking."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from moonlet.common.errors import MoonletError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.realtime.conversation import RealtimeConversation
from moonlet.entrypoints.api.realtime.items import ContentPart, ConversationItem, new_id
from moonlet.entrypoints.api.realtime.outbox import SendEvent
from moonlet.entrypoints.api.realtime.prompts import request_that_fits
from moonlet.entrypoints.api.realtime.response import RealtimeResponse
from moonlet.entrypoints.api.realtime.session import Session
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.entrypoints.api.transport import Json
from moonlet.kernels.interface import PAGE_SIZE

MAX_OUT_OF_BAND = 8  # responses at once in a session


class Responder:
    def __init__(
        self,
        service: Service,
        send: SendEvent,
        conversation: RealtimeConversation,
        on_finished: Callable[[RealtimeResponse], None],
    ) -> None:
        """`on_finished` is called for each response that ends without being cancelled."""
        self._service = service
        self._send = send
        self._conversation = conversation
        self._conversation_id = new_id("conv")
        self._on_finished = on_finished
        self.running: dict[RealtimeResponse, asyncio.Task[None]] = {}
        self._prefill: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # cancelled ones too, until they have ended

    @property
    def active(self) -> RealtimeResponse | None:
        """The response that is writing to the conversation."""
        return next((response for response in self.running if response.conversation), None)

    def start(
        self,
        session: Session,
        items: Sequence[ConversationItem],
        out_of_band: bool = False,
        metadata: Json | None = None,
    ) -> None:
        if out_of_band:
            if sum(response.conversation is None for response in self.running) >= MAX_OUT_OF_BAND:
                message = f"A session runs at most {MAX_OUT_OF_BAND} responses outside its conversation at once."
                raise ApiError(400, message)
            response = RealtimeResponse(self._send, session, metadata)
        else:
            if self.active:
                message = f"The conversation already has the active response {self.active.id}; wait or cancel it."
                raise ApiError(400, message, code="conversation_already_has_active_response")
            response = RealtimeResponse(self._send, session, metadata, self._conversation, self._conversation_id)
        self._stop_prefill()
        self.running[response] = self._spawn(partial(self._generate, response, session, list(items)))

    def cancel(self, response: RealtimeResponse, reason: str) -> None:
        self.running.pop(response).cancel()
        response.end("cancelled", reason=reason)

    def prefill(self, session: Session, partial_turn: ContentPart) -> None:
        """Bring the conversation and the start of a turn into the prefix caches of the text decoder and the talker."""
        if not self._service.engine.info.limits.prefix_caching:
            return
        items = [*self._conversation.items, ConversationItem(role="user", content=[partial_turn])]

        def requests() -> list[Request]:
            request, _ = request_that_fits(self._service, session, items)
            # The response may be waiting behind this, so it stops after the last whole page of audio: the cache keeps
            # no more. A draft model's cache needs one token beyond that page.
            read_until = request.prompt.spans[-1].stop // PAGE_SIZE * PAGE_SIZE + 1 if partial_turn.seconds else None
            params = replace(request.params, max_tokens=0)
            return [replace(request, params=params, conversation=None, read_until=read_until)]

        async def run() -> None:
            with suppress(MoonletError):  # the response will meet the same error, and report it
                replies = await self._service.prepare(requests)
                async with aclosing(replies.steps()) as steps:
                    async for _ in steps:
                        pass

        self._stop_prefill()
        self._prefill = self._spawn(run)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def run() -> None:
            with self._service.budget.request(current_tenant()):
                await work()

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _stop_prefill(self) -> None:
        """The steps that have run stay in the cache, and the next prompt goes on from there."""
        if self._prefill:
            self._prefill.cancel()

    async def _generate(self, response: RealtimeResponse, session: Session, items: Sequence[ConversationItem]) -> None:
        try:
            request, dropped = await asyncio.to_thread(request_that_fits, self._service, session, items)
            if response.conversation:
                response.conversation.delete(dropped)
            response.count_media_tokens(request.prompt)
            replies = await self._service.prepare(lambda: [request])
            async with aclosing(self._service.steps(replies)) as steps:
                async for ready in steps:
                    response.step([event for _, events in ready for event in events])
        except Exception as error:
            response.fail(error)
        del self.running[response]
        self._on_finished(response)
