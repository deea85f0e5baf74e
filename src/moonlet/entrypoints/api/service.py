"""What every endpoint works with: one model as the caller's key sees it, and the way from requests to a response."""

import asyncio
import copy
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from starlette.responses import PlainTextResponse, Response

from moonlet.common.errors import LoadError, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.adapters import NamedAdapter
from moonlet.engine.engine import Engine
from moonlet.engine.mailbox import Shortcut
from moonlet.engine.model_pool import Residency
from moonlet.engine.replies import Replies
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio.spoken_turns import Transcripts
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import ALLOWANCE, current_account, give_back, take, take_async
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.reply_memory import event_bytes, prompt_bytes
from moonlet.entrypoints.api.request_tracker import RequestTracker
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.entrypoints.api.transport import EventStream, Json, json_response, keep_alive_comment
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.events import Event, Start, Token
from moonlet.inputs.chat.fill_in import fill_format
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.prompt import Prompt

_Step = tuple[int, list[Event]]  # the index of a reply, and its events in one step

_MAX_LISTED_NAMES = 20
SERVER_SENT_EVENTS = "text/event-stream"


class Translator(Protocol):
    """Puts the events of a request's replies into one dialect. Replies are numbered from 0."""

    def step(self, index: int, events: Sequence[Event]) -> Iterable[str]:
        """Return the server-sent events for one step of one reply."""

    def keep_alive(self) -> str:
        """Return server-sent events that add nothing to the reply, for a stream that has been silent for a while.

        Some clients' idle timeouts count events and not comments, so these are the dialect's own events. This may be
        called before the first step and between any two, but never during one or after `end`.
        """

    def end(self, error: ApiError | None) -> Iterable[str]:
        """Return the server-sent events that close the stream."""

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json | str:
        """Return the body of a response that is not streamed."""


class Service:
    def __init__(
        self, engine: Engine, options: ServerOptions, shared: SharedState | None = None, names: Sequence[str] = ()
    ) -> None:
        """`shared` and `names` are for one of several models."""
        self.engine = engine
        self.options = options
        self.names = names or options.served_model_name or [engine.settings.model.model]  # replies carry the first
        self.shared = shared or SharedState(options, engine.info.on_gpu)
        self.budget = self.shared.budget
        self.responses = self.shared.responses
        self.metrics = self.shared.metrics.attach(engine, self.names[0], self.budget)
        self.residency = Residency()
        self.loaded_at = int(time.time())
        self._adapter: NamedAdapter | None = None
        for name in engine.adapters.names:
            if name in self.names:
                raise LoadError(f"{name} is the name of both the model and an adapter in --lora-modules.")

    @property
    def offered_names(self) -> Sequence[str]:
        """The values of a request's `model` that this service answers."""
        return [*self.names, *self.engine.adapters.names]

    def for_name(self, name: str | None) -> "Service":
        """Return the service as a request sees it that has asked for one of the `offered_names`."""
        adapter = self.engine.adapters.find(name)
        if adapter is None:
            if name and name not in self.names:  # An adapter may have been unloaded a moment ago.
                raise unknown_model(name, self.names)
            return self
        adapted = copy.copy(self)
        adapted.names = [adapter.name]
        adapted._adapter = adapter
        return adapted

    def card(self, name: str) -> Json:
        """Return the entry of /v1/models for one of the `offered_names`."""
        adapter = self.engine.adapters.find(name)
        return {
            "id": name,
            "object": "model",
            "created": self.loaded_at,
            "owned_by": "moonlet",
            "root": adapter.path if adapter else self.engine.settings.model.model,
            "parent": self.names[0] if adapter else None,
            "status": "loaded",
            "task": main_task(self.engine.tasks),
            "max_model_len": self.engine.memory.context_length,
            "capabilities": self.engine.capabilities,
        }

    @property
    def transcripts(self) -> Transcripts:
        """The transcripts of the current tenant's spoken replies, by the id of their audio."""
        return self.shared.transcripts[current_tenant()]

    @property
    def media_reader(self) -> MediaReader:
        """It charges the current request for its memory, and stops when that request's client leaves."""
        return self.engine.prompter.reader.for_account(current_account())

    def encode_plain(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.engine.encode_plain(text, add_special_tokens, current_account())

    def gap_request(
        self, prefix: str, suffix: str, params: SamplingParams, add_special_tokens: bool = True, cache_salt: str = ""
    ) -> Request:
        """Ask for the text between two others."""
        if params.truncate_prompt_tokens is not None:
            raise RequestError(
                "a prompt with a suffix cannot be cut, since its markers would go", "truncate_prompt_tokens"
            )
        tokens = self.engine.prompter.encode_gap(prefix, suffix, add_special_tokens, current_account())
        stops = [*params.stop_token_ids, *fill_format(self.engine.tokenizer.control).stop_token_ids]
        return self.request(
            Prompt(tokens), params if params.ignore_eos else replace(params, stop_token_ids=stops), cache_salt
        )

    def prompt(self, conversation: Conversation) -> Prompt:
        """Endpoints call this and the next two methods, not the engine's, so that all work carries its tenant."""
        return self.engine.prompt(replace(conversation, account=current_account()), current_tenant())

    def request(self, asked: Conversation | Prompt, params: SamplingParams, cache_salt: str = "") -> Request:
        if isinstance(asked, Conversation):
            asked = replace(asked, account=current_account())
        return self._after_reset(self.engine.request(asked, params, cache_salt, current_tenant(), self._adapter))

    def recital(self, text: str, voice: str, cue: str, params: SamplingParams) -> Request:
        return self._after_reset(self.engine.recital(text, voice, cue, params, current_tenant(), self._adapter))

    def _after_reset(self, request: Request) -> Request:
        salt = self.shared.reset_salt(request.tenant)
        return replace(request, cache_salt=salt + request.cache_salt) if salt else request

    async def prepare(self, requests: Callable[[], Sequence[Request]], count: int = 1) -> Replies:
        """Call `requests` off the event loop, and set up `count` replies to each."""

        def work() -> Replies:
            prepared = [replace(request, n=count) for request in requests()]
            take(sum(map(prompt_bytes, prepared)))
            length = self.options.max_log_len
            if prepared and self.options.enable_log_requests and length > 0:
                first_tokens = prepared[0].prompt.tokens[:length]
                current_record().prompt = self.engine.tokenizer.decode(first_tokens)[:length]
            return self.engine.replies(prepared)

        return await asyncio.to_thread(work)

    async def respond(
        self,
        requests: Callable[[], Sequence[Request]],
        translator: Translator,
        stream: bool,
        count: int = 1,
        media_type: str = SERVER_SENT_EVENTS,
    ) -> Response:
        """Prepare the requests, and answer with `count` replies to each."""
        if count > self.options.max_n:
            raise RequestError(f"must be at most {self.options.max_n} (--max-n)", "n")
        replies = await self.prepare(requests, count)
        if stream:
            response = self._stream(replies, translator, media_type)
        else:
            response = await self._whole_response(replies, translator)
        if self.options.server_dev_mode:
            response.headers["X-Weight-Version"] = self.engine.control.weight_version
        return response

    def _stream(self, replies: Replies, translator: Translator, media_type: str) -> Response:
        filler = keep_alive_comment() if media_type == SERVER_SENT_EVENTS else ""  # Other streams have no comments.
        translated = _TranslatedStream(translator, filler)
        events = translated.events(self.steps(replies, translated.write_now))
        response = EventStream(events, self.options.sse_keep_alive_interval, media_type, translated.keep_alive)
        # A cycle would keep the prompt until the next collection.
        translated.response = weakref.proxy(response)  # type: ignore[assignment]
        return response

    async def steps(self, replies: Replies, shortcut: Shortcut | None = None) -> AsyncGenerator[list[_Step], None]:
        """Run the replies, and yield the steps that are ready together, unless the `shortcut` takes them.

        Closing this cancels them.
        """
        tracker = RequestTracker(self.metrics, replies, current_record())

        def tracked_shortcut(ready: list[_Step]) -> bool:
            assert shortcut
            if not shortcut(ready):
                return False
            tracker.track(ready)
            return True

        outcome = "abort"
        try:
            async with aclosing(replies.steps(tracked_shortcut if shortcut else None)) as steps:
                async for ready in steps:
                    tracker.track(ready)
                    yield ready
        except Exception:
            outcome = "error"
            raise
        finally:
            tracker.end(outcome)

    async def _whole_response(self, replies: Replies, translator: Translator) -> Response:
        gathered: list[list[Event]] = [[] for _ in range(len(replies))]
        async with aclosing(self.steps(replies)) as steps:
            async for ready in steps:
                await take_async(_step_bytes(ready))
                for index, events in ready:
                    gathered[index] += events

        def translate() -> Response:
            body = translator.whole(gathered)
            return PlainTextResponse(body) if isinstance(body, str) else json_response(body)

        return await asyncio.to_thread(translate)


class _TranslatedStream:
    """Turns steps into server-sent events, and keeps the keep-alive timer from calling a translator that is busy."""

    response: EventStream

    def __init__(self, translator: Translator, filler: str) -> None:
        """`filler` keeps the stream alive while the translator is busy."""
        self._filler = filler
        self._translator = translator
        self._may_keep_alive = True

    def keep_alive(self) -> str:
        if not self._may_keep_alive:
            return self._filler
        return self._translator.keep_alive()

    def write_now(self, ready: list[_Step]) -> bool:
        """Write small steps straight to a client that keeps up. Return whether that was possible."""
        response = self.response
        if not response.can_write_now():
            return False
        index, events = ready[0]
        if len(ready) == 1 and type(events[0]) is Token and events[0].logprobs is None:
            text = "".join(self._translator.step(index, events))
        elif _step_bytes(ready) > ALLOWANCE or _has_prompt_logprobs(ready):
            return False
        else:
            text = self._translate(ready)
        if text:
            response.write_now(text)
        return True

    async def events(self, steps: AsyncGenerator[list[_Step], None]) -> AsyncGenerator[str, None]:
        failure = None
        try:
            async with aclosing(steps):
                async for ready in steps:
                    size = _step_bytes(ready)
                    if size > ALLOWANCE or _has_prompt_logprobs(ready):
                        await take_async(size)
                        yield await self._translate_in_thread(ready)
                        give_back(size)
                    elif text := self._translate(ready):
                        yield text
        except Exception as error:  # the status line has already gone out, so the stream must carry the error
            failure = ApiError.of(error)
            current_record().error = failure.log_message
        self._may_keep_alive = False
        yield "".join(self._translator.end(failure))

    def _translate(self, ready: Sequence[_Step]) -> str:
        return "".join(text for index, events in ready for text in self._translator.step(index, events))

    async def _translate_in_thread(self, ready: Sequence[_Step]) -> str:
        self._may_keep_alive = False
        text = await asyncio.to_thread(self._translate, ready)
        self._may_keep_alive = True
        return text


def main_task(tasks: Collection[str]) -> str:
    """Return what a model is chiefly for."""
    return next((task for task in ("generate", "embed", "score", "classify") if task in tasks), min(tasks))


def unknown_model(name: str, offered: Sequence[str], hint: str = "") -> ApiError:
    listed = ", ".join(offered[:_MAX_LISTED_NAMES]) or "no model"
    if len(offered) > _MAX_LISTED_NAMES:
        listed += " and more, which /v1/models lists"
    return ApiError(
        404, f"The model {name[:200]!r} does not exist; this server has {listed}.{hint}", "model", "model_not_found"
    )


def _step_bytes(steps: Sequence[_Step]) -> int:
    return sum(event_bytes(events) for _, events in steps)


def _has_prompt_logprobs(steps: Sequence[_Step]) -> bool:
    return any(isinstance(events[0], Start) and events[0].prompt_logprobs for _, events in steps)
