"""OpenAI's Responses API. A client replays the items of earlier turns, or names a stored response."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported
from moonlet.entrypoints.api.dialects.fields import SingleReplyRequest
from moonlet.entrypoints.api.dialects.object_count import check_object_count
from moonlet.entrypoints.api.dialects.prompt_fields import (
    PromptFields,
    Verbosity,
    with_verbosity,
    without_reasoning_before,
)
from moonlet.entrypoints.api.dialects.responses_input import gather_items, read_items
from moonlet.entrypoints.api.dialects.responses_output import ReasoningOutput, ResponseTranslator
from moonlet.entrypoints.api.dialects.responses_tools import NAMED_BY_TYPE, SKIPPED_TOOLS, ResponsesToolset
from moonlet.entrypoints.api.dialects.tools import read_tool_choice
from moonlet.entrypoints.api.dialects.truncation import truncated
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.memory import take_async
from moonlet.entrypoints.api.response_store import ResponseStore, size_of
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, json_response
from moonlet.inputs.chat.conversation import Conversation, Message

_NO_BACKGROUND = "a response is made only while its client waits"
_NO_CONVERSATIONS = "conversations are not kept; continue a response with previous_response_id"
_ONE_MODE = "the model has only its standard way of reasoning"
# A response repeats these fields of its request.
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "temperature",
    "tool_choice",
    "top_logprobs",
    "top_p",
    "truncation",
)


class ReasoningOptions(ApiObject):
    effort: str | int | None = None
    summary: str | None = None
    generate_summary: str | None = None  # the deprecated name of `summary`
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Annotated[Any, Unsupported(_ONE_MODE, "standard")] = None
    experimental: Annotated[Any, Unsupported(_ONE_MODE)] = None


class TextOptions(ApiObject):
    format: Json | None = None
    verbosity: Verbosity = "medium"


class PromptCacheOptions(ApiObject):
    mode: Harmless = None
    ttl: Harmless = None
    comparison_response_id: Harmless = None
    prewarm: Annotated[Any, Unsupported("send the request with max_output_tokens 1 to fill the cache")] = None


class ResponseImageOptions(ApiObject):
    context_compression: Annotated[Any, Unsupported("images are not compressed", "auto", "disabled")] = None


class ResponsesRequest(SingleReplyRequest, PromptFields):
    input: str | list[Any] = []
    instructions: str | None = None
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0)
    metadata: Json = {}
    previous_response_id: str | None = None
    store: bool = True
    prompt_cache_options: PromptCacheOptions | None = None
    image: ResponseImageOptions | None = None

    access_programs: Harmless = None
    client_metadata: Harmless = None
    prompt_cache_key: Harmless = None
    prompt_cache_retention: Harmless = None
    safety_identifier: Harmless = None
    service_tier: Harmless = None
    storage_routing: Harmless = None
    stream_options: Harmless = None  # it only pads the events

    background: Annotated[Any, Unsupported(_NO_BACKGROUND)] = None
    background_options: Annotated[Any, Unsupported(_NO_BACKGROUND)] = None
    context_management: Annotated[Any, Unsupported('nothing is compacted; truncation "auto" drops old turns')] = None
    conversation: Annotated[Any, Unsupported(_NO_CONVERSATIONS)] = None
    moderation: Annotated[Any, Unsupported("this server has no moderation model")] = None
    personality: Annotated[Any, Unsupported("describe the personality in instructions")] = None
    prompt: Annotated[Any, Unsupported("prompts are not kept; send instructions")] = None
    messages: Annotated[Any, Unsupported("on this route, the messages go in input")] = None
    previous_input_messages: Annotated[Any, Unsupported("send the earlier turns in input")] = None
    enable_response_messages: Annotated[Any, Unsupported("raw messages are not returned")] = None

    def output_formats(self) -> Json:
        return super().output_formats() | {"text.format": self.text.format}

    def to_conversation(
        self, service: Service, items: Sequence[tuple[Json, str]], tools: ResponsesToolset
    ) -> Conversation:
        """`tools` starts empty, and gets the tools of the request and of its items."""
        check_object_count(service, [*(item for item, _ in items), *self.tools], "input")
        tools.add(self.tools, "tools")
        messages = self._messages(items, tools)
        choice = read_tool_choice(self.tool_choice, self.parallel_tool_calls, NAMED_BY_TYPE, SKIPPED_TOOLS)
        # OpenAI counts only the calls of built-in tools.
        if self.max_tool_calls is not None and any(tool.type in NAMED_BY_TYPE for tool in tools.by_name.values()):
            raise RequestError("calls are not counted; parallel_tool_calls false allows one", "max_tool_calls")

        conversation = self.build_conversation(
            messages,
            tools.functions(chosen={choice.only, *choice.allowed}),
            choice,
            effort=None if self.reasoning.effort is None else str(self.reasoning.effort),
            keep_reasoning=self.reasoning.context == "all_turns",
        )
        conversation = replace(conversation, answer_format=self.answer_format())
        if self.truncation == "disabled":
            return conversation
        context_length = service.engine.memory.context_length
        return truncated(conversation, lambda each: len(service.prompt(each).tokens), context_length, self.token_limit)

    def _messages(self, items: Sequence[tuple[Json, str]], tools: ResponsesToolset) -> list[Message]:
        messages = read_items(items, tools)
        if not messages:
            raise RequestError("must hold at least one message", "input")
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if self.reasoning.context == "current_turn":
            turn_start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
            messages = without_reasoning_before(messages, turn_start)
        return with_verbosity(messages, self.text.verbosity)


async def create(service: Service, request: ResponsesRequest) -> Response:
    wants_logprobs = request.top_logprobs > 0 or "message.output_text.logprobs" in request.include
    params = request.sampling(
        max_tokens=request.token_limit,
        logprobs=request.top_logprobs if wants_logprobs else None,
        thinking_token_budget=request.thinking.budget_tokens,
    )
    reasoning = ReasoningOutput(
        included=request.include_reasoning and request.thinking.display != "omitted",
        summary=(request.reasoning.summary or request.reasoning.generate_summary) not in (None, "none"),
        encrypted_content="reasoning.encrypted_content" in request.include,
    )
    head = _response_head(request, service.names[0])
    tools = ResponsesToolset()
    translator = ResponseTranslator(head, tools, reasoning, service.engine)
    store = service.responses.scoped(request.cache_salt)

    def prepare() -> list[Request]:
        items = gather_items(request.input, request.previous_response_id, store)
        prepared = service.request(request.to_conversation(service, items, tools), params, request.cache_salt)
        if request.store:
            input = [item for item, _ in items]
            size = size_of(input)
            if size + size_of(head) <= store.largest:
                translator.store_with(lambda response: store.put(response, input, size))
        return [prepared]

    return await service.respond(prepare, translator, request.stream)


def _response_head(request: ResponsesRequest, model: str) -> Json:
    """The fields of a response that are known before it is made. Its `tools` lack those that are skipped."""
    if request.store and request.request_id:
        request.request_id += f"-{uuid.uuid4().hex}"  # the id opens the response, so no client may choose all of it
    return {
        "id": request.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "store": False,
        "tools": [tool for tool in request.tools if not (isinstance(tool, dict) and tool.get("type") in SKIPPED_TOOLS)],
        **{name: getattr(request, name) for name in _ECHOED},
    }


async def count_tokens(service: Service, request: ResponsesRequest) -> Response:
    store = service.responses.scoped(request.cache_salt)

    def count() -> int:
        items = gather_items(request.input, request.previous_response_id, store)
        prompt = service.prompt(request.to_conversation(service, items, ResponsesToolset()))
        return request.counted(prompt, service.engine.memory.context_length)

    return json_response({"object": "response.input_tokens", "input_tokens": await asyncio.to_thread(count)})


async def retrieve(store: ResponseStore, id: str, query: Mapping[str, str]) -> Response:
    if query.get("stream") == "true":
        raise ApiError(400, "A stored response is not streamed again.", "stream")
    stored = await asyncio.to_thread(store.scoped(query.get("cache_salt", "")).get, id)
    response = stored.response
    await take_async(await asyncio.to_thread(size_of, response))
    return await asyncio.to_thread(json_response, response)


async def delete(store: ResponseStore, id: str, query: Mapping[str, str]) -> Response:
    await asyncio.to_thread(store.scoped(query.get("cache_salt", "")).delete, id)
    return json_response({"id": id, "object": "response.deleted", "deleted": True})
