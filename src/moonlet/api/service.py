"""What every endpoint works with."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Protocol

from starlette.responses import PlainTextResponse, Response

from moonlet.api.errors import ApiError
from moonlet.api.metrics import Metrics
from moonlet.api.options import ServerOptions
from moonlet.api.transport import EventStream, Json, json_response
from moonlet.chat.events import Event
from moonlet.engine.engine import Engine
from moonlet.engine.generation import Generation
from moonlet.engine.inputs.intake import Order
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
        self, orders: Callable[[], Sequence[Order]], translator: Translator, stream: bool, count: int = 1
    ) -> Response:
        """Prepare the orders off the event loop, and answer with `count` replies to each."""
        if count > self.options.max_n:
            raise RequestError(f"must be at most {self.options.max_n} (--max-n)", "n")
        groups = await asyncio.to_thread(lambda: [self.engine.generations(order, count) for order in orders()])
        if stream:
            return EventStream(self._stream(groups, translator), self.options.sse_keep_alive_interval)
        replies: list[list[Event]] = [[] for group in groups for _ in group]
        async with aclosing(self._steps(groups)) as steps:
            async for ready in steps:
                for index, events in ready:
                    replies[index] += events
        whole = await asyncio.to_thread(translator.whole, replies)
        return PlainTextResponse(whole) if isinstance(whole, str) else await asyncio.to_thread(json_response, whole)

    async def _stream(
        self, groups: Sequence[Sequence[Generation]], translator: Translator
    ) -> AsyncGenerator[str, None]:
        failure = None
        try:
            async with aclosing(self._steps(groups)) as steps:
                async for ready in steps:
                    if text := "".join(piece for step in ready for piece in translator.step(*step)):
                        yield text
        except Exception as error:  # the status line has already gone out
            failure = ApiError.of(error)
        yield "".join(translator.end(failure))

    async def _steps(self, groups: Sequence[Sequence[Generation]]) -> AsyncGenerator[list[_Step], None]:
        """The steps of all replies as they come, with those that are ready together."""
        steps: asyncio.Queue[_Step | Exception | None] = asyncio.Queue()

        async def pump(index: int, generation: Generation, prompt_read: asyncio.Event, first: bool) -> None:
            try:
                if not first:
                    await prompt_read.wait()  # replies to one prompt then share it through the prefix cache
                watch = self.metrics.watch(generation.job)
                async with aclosing(generation.steps()) as own:
                    async for events in own:
                        prompt_read.set()
                        watch(events)
                        steps.put_nowait((index, events))
                steps.put_nowait(None)
            except Exception as error:
                steps.put_nowait(error)

        pumps: list[asyncio.Task[None]] = []
        for group in groups:
            prompt_read = asyncio.Event()
            for generation in group:
                pumps.append(asyncio.create_task(pump(len(pumps), generation, prompt_read, generation is group[0])))
        try:
            running = len(pumps)
            while running:
                items = [await steps.get(), *(steps.get_nowait() for _ in range(steps.qsize()))]
                running -= items.count(None)
                yield [item for item in items if isinstance(item, tuple)]
                if error := next((item for item in items if isinstance(item, Exception)), None):
                    raise error
        finally:
            for task in pumps:
                task.cancel()
