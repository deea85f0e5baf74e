"""Anthropic's Messages API."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.dialects.anthropic_input import read_history
from moonlet.entrypoints.api.dialects.anthropic_output import MessageTranslator
from moonlet.entrypoints.api.dialects.anthropic_tools import AnthropicToolset
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported, parse, parse_by_type, with_fields
from moonlet.entrypoints.api.dialects.fields import SingleReplyRequest
from moonlet.entrypoints.api.dialects.object_count import check_object_count
from moonlet.entrypoints.api.dialects.prompt_fields import PromptFields, without_reasoning_before
from moonlet.entrypoints.api.dialects.tools import ToolChoice
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, json_response
from moonlet.inputs.chat.conversation import Conversation, Message

_NO_STATE = "the server keeps no conversations; send all of the messages"


class AnthropicToolChoice(ApiObject):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type != "tool":
            return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)
        if not self.name:
            raise RequestError("is required", "tool_choice.name")
        return ToolChoice("required", only=self.name, parallel=parallel)


class OutputConfig(ApiObject):
    format: Json | None = None
    effort: str | int | None = None  # for the models that have levels; only `thinking` switches reasoning on or off
    task_budget: Annotated[Any, Unsupported("the model cannot plan for a budget; use max_tokens")] = None


class ThinkingTurns(ApiObject):
    type: Literal["thinking_turns", "all"]
    value: int = Field(1, ge=1)


class ClearThinking(ApiObject):
    keep: Any = {"type": "thinking_turns", "value": 1}


CONTEXT_EDITS = {"clear_thinking_20251015": ClearThinking}


class ContextManagement(ApiObject):
    edits: list[Any] = Field(default=[], max_length=16)  # each one takes a pass over the messages

    def apply(self, messages: list[Message]) -> list[Message]:
        """Remove the reasoning of all but the latest turns. A turn is all that follows one user message."""
        for given, field in with_fields(self.edits, "context_management.edits"):
            edit = parse_by_type(CONTEXT_EDITS, given, field, "edits")
            keep = parse(ThinkingTurns, {"type": "all"} if edit.keep == "all" else edit.keep, f"{field}.keep")
            starts = _turns_with_reasoning(messages)
            if keep.type != "all" and len(starts) > keep.value:
                messages = without_reasoning_before(messages, starts[-keep.value])
        return messages


def _turns_with_reasoning(messages: list[Message]) -> list[int]:
    """The index at which each of these turns starts."""
    starts: list[int] = []
    start = 0
    for index, message in enumerate(messages):
        if message.role == "user":
            start = index
        elif message.reasoning and start not in starts[-1:]:
            starts.append(start)
    return starts


class MessagesRequest(SingleReplyRequest, PromptFields):
    messages: list[Any] = Field(min_length=1)
    system: str | list[Any] = ""
    stop_sequences: list[str] = []
    tools: list[Any] = []
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Json | None = None  # the beta's spelling of `output_config.format`
    context_management: ContextManagement = Field(default_factory=ContextManagement)

    billing_policy: Harmless = None
    cache_control: Harmless = None
    diagnostics: Harmless = None
    fallbacks: Harmless = None  # they take over when a model declines, which this server never reports
    fallback_credit_token: Harmless = None
    inference_geo: Harmless = None
    metadata: Harmless = None
    server_timeout_minutes: Harmless = None
    service_tier: Harmless = None
    speed: Harmless = None

    compaction: Annotated[Any, Unsupported("the server does not summarize conversations")] = None
    container: Annotated[Any, Unsupported("the server runs no code")] = None
    mcp_servers: Annotated[Any, Unsupported("the server calls no MCP servers; declare their tools in tools")] = None
    resumption: Annotated[Any, Unsupported(_NO_STATE, {"type": "disabled"})] = None
    thread: Annotated[Any, Unsupported(_NO_STATE)] = None
    top_logprobs: Annotated[Any, Unsupported("messages have no log-probabilities")] = None

    def output_formats(self) -> Json:
        own = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super().output_formats() | own

    def conversation(self, service: Service) -> Conversation:
        check_object_count(service, [{"content": self.system}, *self.messages, *self.tools], "messages")
        choice = self.tool_choice.read()
        tools = AnthropicToolset(self.tools)
        if choice.only:
            tools.load(choice.only)
        messages = self.context_management.apply(read_history(self.system, self.messages, tools))
        if not messages:
            raise RequestError("must hold at least one message with content", "messages")
        last = messages[-1]
        if self.output_config.effort:
            self.chat_template_kwargs = {"reasoning_effort": self.output_config.effort, **self.chat_template_kwargs}
        conversation = self.build_conversation(
            messages,
            tools.functions(),
            choice,
            keep_reasoning=bool(self.context_management.edits),
            continues=last.role == "assistant" and not last.tool_calls,
        )
        return replace(conversation, answer_format=self.answer_format())


async def create(service: Service, request: MessagesRequest) -> Response:
    stop = [request.stop] if isinstance(request.stop, str) else request.stop
    params = request.sampling(
        max_tokens=request.token_limit,
        stop=[*request.stop_sequences, *stop],
        thinking_token_budget=request.thinking.budget_tokens,
    )
    translator = MessageTranslator(
        id=request.new_id("msg_"),
        model=service.names[0],
        max_tokens=request.token_limit,
        context_length=service.engine.memory.context_length,
        include_reasoning=request.include_reasoning,
        hide_thinking=request.thinking.display == "omitted",
    )

    def prepare() -> list[Request]:
        return [service.request(request.conversation(service), params, request.cache_salt)]

    return await service.respond(prepare, translator, request.stream)


async def count_tokens(service: Service, request: MessagesRequest) -> Response:
    prompt = await asyncio.to_thread(lambda: service.prompt(request.conversation(service)))
    count = request.counted(prompt, service.engine.memory.context_length)
    return json_response({"input_tokens": count})
