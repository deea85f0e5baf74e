"""What every endpoint works with."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from starlette.responses import PlainTextResponse, Response

from moonlet.common.errors import RequestError
from moonlet.common.lru import LruCache
from moonlet.common.sampling import SamplingParams
from moonlet.engine.engine import Engine
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.gate import caller
from moonlet.entrypoints.api.metrics import Metrics, Watch
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.record import in_hand
from moonlet.entrypoints.api.response_store import ResponseStore
from moonlet.entrypoints.api.transport import EventStream, Json, json_response, keep_alive_comment
from moonlet.inputs.budget import ALLOWANCE, MemoryBudget, give_back, take, take_async
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.events import Audio, Event, Start, Token
from moonlet.inputs.prompt import Prompt
from moonlet.loading.machine import available_memory

_Step = tuple[int, list[Event]]  # a reply's number, and its events

_DEFAULT_BUDGET = 3 * 2**30  # the most that one request may then take covers the largest body, image and sound
_TRANSCRIPT_BYTES = 32 * 2**20
_EVENT_BYTES = 128
_SCORE_BYTES = 1024  # a log-probability as a pair, as a dialect's objects, and as text


class Translator(Protocol):
    """Puts the events of a request's replies into one dialect. Replies are numbered from 0."""

    def step(self, index: int, events: Sequence[Event]) -> Iterable[str]:
        """The server-sent events for one step of one reply."""

    def keep_alive(self) -> str:
        """Server-sent events that add nothing to the reply, for a stream that has been silent for a while.

        Some clients' idle timeouts count events and not comments, so these are the dialect's own events. This may be
        called before the first step and between any two, but never during one or after `end`.
        """

    def end(self, error: ApiError | None) -> Iterable[str]: ...

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json | str: ...


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine, self.options = engine, options
        self.names = options.served_model_name or [engine.settings.model.model]  # replies carry the first
        # Beside a GPU far more requests run at once, and the model leaves the RAM to them.
        spare = available_memory() // 4 if engine.info.on_gpu else 0
        self.budget = MemoryBudget(options.request_memory_bytes or max(_DEFAULT_BUDGET, spare))
        self.metrics = Metrics(engine, self.names[0], self.budget)
        self.load = 0  # requests that are open
        self.responses = ResponseStore(options.response_store_bytes, len({*options.api_key}))
        # Of spoken replies, by their audio's id, with the time at which each expires.
        self.transcripts = LruCache[tuple[str, int]](_TRANSCRIPT_BYTES, lambda kept: 512 + 4 * len(kept[0]))

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name[:200]!r} does not exist; this server has {', '.join(self.names)}."
            raise ApiError(404, message, "model", "model_not_found")

    def prompt(self, conversation: Conversation) -> Prompt:
        """Endpoints call this and the next two methods, not the engine's, so that all work carries the caller's key."""
        return self.engine.prompt(conversation, _tenant())

    def request(self, asked: Conversation | Prompt, params: SamplingParams, cache_salt: str = "") -> Request:
        return self.engine.request(asked, params, cache_salt, _tenant())

    def recital(self, text: str, voice: str, cue: str, params: SamplingParams) -> Request:
        return self.engine.recital(text, voice, cue, params, _tenant())

    async def prepare(self, requests: Callable[[], Sequence[Request]], count: int = 1) -> Replies:
        """Off the event loop, with `count` replies to each request."""

        def work() -> Replies:
            prepared = [replace(each, n=count) for each in requests()]
            take(sum(map(_prompt_bytes, prepared)))
            if prepared and self.options.enable_log_requests and (length := self.options.max_log_len) > 0:
                in_hand().prompt = self.engine.tokenizer.decode(prepared[0].prompt.tokens[:length])[:length]
            return self.engine.replies(prepared)

        return await asyncio.to_thread(work)

    async def respond(
        self, requests: Callable[[], Sequence[Request]], translator: Translator, stream: bool, count: int = 1
    ) -> Response:
        """Prepare the requests, and answer with their replies."""
        if count > self.options.max_n:
            raise RequestError(f"must be at most {self.options.max_n} (--max-n)", "n")

        def finish() -> Response:
            whole = translator.whole(gathered)
            return PlainTextResponse(whole) if isinstance(whole, str) else json_response(whole)

        replies = await self.prepare(requests, count)
        if stream:
            return self._event_stream(replies, translator)
        gathered: list[list[Event]] = [[] for _ in range(len(replies))]
        async with aclosing(self.steps(replies)) as steps:
            async for ready in steps:
                await take_async(_step_bytes(ready))
                for index, events in ready:
                    gathered[index] += events
        return await asyncio.to_thread(finish)

    def _event_stream(self, replies: Replies, translator: Translator) -> EventStream:
        translating = asyncio.Lock()

        def keep_alive_event() -> str:
            if translating.locked():
                return keep_alive_comment()
            return getattr(translator, "keep_alive", keep_alive_comment)()

        events = self._stream(replies, translator, translating)
        return EventStream(events, self.options.sse_keep_alive_interval, keep_alive_event=keep_alive_event)

    async def _stream(
        self, replies: Replies, translator: Translator, translating: asyncio.Lock
    ) -> AsyncGenerator[str, None]:
        def framed(ready: Sequence[_Step]) -> str:
            return "".join(piece for step in ready for piece in translator.step(*step))

        failure = None
        try:
            async with aclosing(self.steps(replies)) as steps:
                async for ready in steps:
                    if (size := _step_bytes(ready)) > ALLOWANCE or _scores_prompt(ready):
                        await take_async(size)
                        async with translating:
                            text = await asyncio.to_thread(framed, ready)
                        yield text
                        give_back(size)
                    elif text := framed(ready):
                        yield text
        except Exception as error:  # the status line has already gone out
            failure = ApiError.of(error)
        async with translating:
            yield "".join(translator.end(failure))

    async def steps(self, replies: Replies) -> AsyncGenerator[list[_Step], None]:
        watch, outcome = Watch(self.metrics, replies, in_hand()), "abort"
        try:
            async with aclosing(replies.steps()) as steps:
                async for ready in steps:
                    for index, events in ready:
                        watch.step(index, events)
                    yield ready
        except Exception:
            outcome = "error"
            raise
        finally:
            watch.end(outcome)


def _tenant() -> str:
    return caller.get().hex()


def _prompt_bytes(request: Request) -> int:
    """Each reply has the prompt's tokens, and may repeat them with their scores. This is known before any is made."""
    scores = 0 if (others := request.params.prompt_logprobs) is None else 1 + others
    return request.n * len(request.prompt.tokens) * (16 + scores * _SCORE_BYTES)


def _step_bytes(steps: Sequence[_Step]) -> int:
    size = 0
    for _, events in steps:
        for each in events:
            size += _EVENT_BYTES
            if isinstance(each, Token) and each.logprobs:
                size += _SCORE_BYTES * (1 + len(each.logprobs.top))
            elif isinstance(each, Audio):
                size += 6 * len(each.pcm)  # joined, encoded, in base64 and in JSON
    return size


def _scores_prompt(steps: Sequence[_Step]) -> bool:
    return any(isinstance(events[0], Start) and events[0].prompt_logprobs for _, events in steps)
