"""OpenAI's chat completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.responses import Response

from moonlet.api.errors import ApiError
from moonlet.api.service import Service
from moonlet.api.transport import EventStream, json_response, to_json
from moonlet.chat.conversation import Conversation
from moonlet.chat.events import Event, Finish, Start, Text, Token, Usage, fold
from moonlet.chat.messages import read_messages, read_tools
from moonlet.engine.generation import Generation
from moonlet.errors import RequestError
from moonlet.sampling import SamplingParams

Json = dict[str, Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model: str | None = None
    messages: list[Any]
    tools: list[Any] = []
    tool_choice: Literal["auto", "none"] = "auto"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Literal[1] = 1

    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    cache_salt: str = ""
    return_token_ids: bool = False

    def sampling(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs to be true", "top_logprobs")
        same = {name: getattr(self, name) for name in SamplingParams.__dataclass_fields__ if hasattr(self, name)}
        differing = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return SamplingParams(**same | differing)

    def conversation(self) -> Conversation:
        tools = read_tools(self.tools) if self.tool_choice == "auto" else []
        return Conversation(read_messages(self.messages), tools, self.chat_template_kwargs, self.mm_processor_kwargs)


async def create(service: Service, request: ChatRequest) -> Response:
    service.check_model(request.model)
    generation = await asyncio.to_thread(
        lambda: service.engine.chat(request.conversation(), request.sampling(), request.cache_salt)
    )
    completion = _Completion(service, request)
    if request.stream:
        return EventStream(completion.stream(generation))
    async with aclosing(generation.steps()) as steps:
        return json_response(completion.whole([event async for events in steps for event in events]))


class _Completion:
    def __init__(self, service: Service, request: ChatRequest) -> None:
        self._request, self._tokenizer = request, service.engine.tokenizer
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.names[0]}

    def whole(self, events: Sequence[Event]) -> Json:
        reply = fold(events)
        choice = self._choice(events) | {"message": {"role": "assistant", "content": reply.text}}
        body = self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply.usage)}
        return body | self._prompt_fields(events)

    async def stream(self, generation: Generation) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(generation.steps()) as steps:
                async for events in steps:
                    if chunks := self._chunks(events):
                        yield "".join(f"data: {to_json(chunk)}\n\n" for chunk in chunks)
        except Exception as error:  # the status line has already gone out
            yield f"data: {to_json(ApiError.of(error).body())}\n\n"
        yield "data: [DONE]\n\n"

    def _chunks(self, events: Sequence[Event]) -> list[Json]:
        request, head = self._request, self._head | {"object": "chat.completion.chunk"}
        chunks = []
        if isinstance(events[0], Start):
            opening = {
                "index": 0,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            chunks.append(head | {"choices": [opening]} | self._prompt_fields(events))

        text = "".join(event.text for event in events if isinstance(event, Text))
        finish = events[-1] if isinstance(events[-1], Finish) else None
        if text or finish or request.logprobs or request.return_token_ids:
            chunks.append(head | {"choices": [self._choice(events) | {"delta": {"content": text} if text else {}}]})
        if finish and request.stream_options.include_usage:
            chunks.append(head | {"choices": [], "usage": _usage(finish.usage)})
        return chunks

    def _choice(self, events: Sequence[Event]) -> Json:
        tokens = [event for event in events if isinstance(event, Token)]
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": None}
        if self._request.logprobs:
            choice["logprobs"] = {"content": [self._logprobs(token) for token in tokens]}
        if self._request.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
        if isinstance(finish := events[-1], Finish):
            choice |= {"finish_reason": finish.reason, "stop_reason": finish.stop_reason}
        return choice

    def _prompt_fields(self, events: Sequence[Event]) -> Json:
        start = events[0]
        assert isinstance(start, Start)
        return {"prompt_token_ids": start.prompt_token_ids} if self._request.return_token_ids else {}

    def _logprobs(self, token: Token) -> Json:
        def entry(id: int, logprob: float) -> Json:
            data = self._tokenizer.bytes_of(id)
            return {"token": data.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(data)}

        assert token.logprobs
        return entry(token.id, token.logprobs.value) | {"top_logprobs": [entry(*pair) for pair in token.logprobs.top]}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
