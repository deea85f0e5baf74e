"""What every endpoint works with."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Protocol

from starlette.responses import PlainTextResponse, Response

from moonlet.api.errors import ApiError
from moonlet.api.metrics import Metrics
from moonlet.api.options import ServerOptions
from moonlet.api.transport import EventStream, Json, json_response
from moonlet.chat.events import Event
from moonlet.engine.engine import Engine
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.errors import RequestError

_Step = tuple[int, list[Event]]  # a reply's number, and its events


class Translator(Protocol):
    """Puts the events of a request's replies into one dialect. Replies are numbered from 0."""

    def step(self, index: int, events: Sequence[Event]) -> Iterable[str]:
        """The server-sent events for one step of one reply."""

    def end(self, error: ApiError | None) -> Iterable[str]: ...

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json | str: ...


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine, self.options = engine, options
        self.names = options.served_model_name or [engine.settings.model]  # replies carry the first
        self.metrics = Metrics(engine, self.names[0])

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name[:200]!r} does not exist; this server has {', '.join(self.names)}."
            raise ApiError(404, message, "model", "model_not_found")

    async def respond(
        self, requests: Callable[[], Sequence[Request]], translator: Translator, stream: bool, count: int = 1
    ) -> Response:
        """Prepare the requests off the event loop, and answer with `count` replies to each."""
        if count > self.options.max_n:
            raise RequestError(f"must be at most {self.options.max_n} (--max-n)", "n")
        replies = await asyncio.to_thread(lambda: self.engine.replies([replace(each, n=count) for each in requests()]))
        if stream:
            return EventStream(self._stream(replies, translator), self.options.sse_keep_alive_interval)
        gathered: list[list[Event]] = [[] for _ in range(len(replies))]
        async with aclosing(self._steps(replies)) as steps:
            async for ready in steps:
                for index, events in ready:
                    gathered[index] += events
        whole = await asyncio.to_thread(translator.whole, gathered)
        return PlainTextResponse(whole) if isinstance(whole, str) else await asyncio.to_thread(json_response, whole)

    async def _stream(self, replies: Replies, translator: Translator) -> AsyncGenerator[str, None]:
        failure = None
        try:
            async with aclosing(self._steps(replies)) as steps:
                async for ready in steps:
                    if text := "".join(piece for step in ready for piece in translator.step(*step)):
                        yield text
        except Exception as error:  # the status line has already gone out
            failure = ApiError.of(error)
        yield "".join(translator.end(failure))

    async def _steps(self, replies: Replies) -> AsyncGenerator[list[_Step], None]:
        watches = [self.metrics.watch(partial(replies.scheduled_at, index)) for index in range(len(replies))]
        async with aclosing(replies.steps()) as steps:
            async for ready in steps:
                for index, events in ready:
                    watches[index](events)
                yield ready
