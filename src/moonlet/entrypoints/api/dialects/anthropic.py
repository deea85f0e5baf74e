"""Anthropic's messages."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.anthropic_tools import read_tools
from moonlet.entrypoints.api.dialects.blocks import Block, Blocks
from moonlet.entrypoints.api.dialects.fields import GenerationRequest, TemplateFields, output_format
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, json_response
from moonlet.inputs.chat.conversation import Conversation, Media, Message, ToolCall
from moonlet.inputs.chat.events import Finish, Start
from moonlet.inputs.chat.messages import (
    compact,
    expect,
    inline,
    is_reasoning,
    objects,
    optional,
    reasoning_text,
)

_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# The vendor's own tools ran on its servers, and their traces mean nothing to this model.
_SKIPPED_BLOCKS = ("server_tool_use", "web_search_tool_result", "web_fetch_tool_result")
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none


class MessagesRequest(GenerationRequest, TemplateFields):
    messages: list[Any] = Field(min_length=1)
    system: str | list[Any] = ""
    max_tokens: int | None = Field(None, ge=0)  # 0 only fills the prefix cache
    stop_sequences: list[str] | None = None
    tools: list[Any] = []
    tool_choice: Json = {}
    output_config: Json = {}
    output_format: Json | None = None
    metadata: Any = None

    def conversation(self) -> Conversation:
        system = _turn("system", self.system, "system")
        messages = [message for message in system if message.content]
        for message, field in objects(self.messages, "messages"):
            if message.get("role") not in ("user", "assistant", "system"):
                raise RequestError("must be user, assistant or system", f"{field}.role")
            messages += _turn(message["role"], message.get("content"), f"{field}.content")

        choice = self.tool_choice.get("type", "auto")
        if choice not in tuple(_CHOICES):
            raise RequestError(f"must be one of {', '.join(_CHOICES)}", "tool_choice.type")
        prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        return Conversation(
            messages,
            [*read_tools(self.tools)],
            _CHOICES[choice],
            expect(self.tool_choice.get("name"), str, "tool_choice.name") if choice == "tool" else None,
            parallel_calls=not self.tool_choice.get("disable_parallel_tool_use"),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            **self.template_fields(),
        )


def _turn(role: str, content: object, field: str) -> list[Message]:
    """Tool results are messages of their own, and come before the rest of the turn."""
    if isinstance(content, str):
        return [Message(role, content)]
    results, parts, calls, reasoning = [], list[str | Media](), [], ""
    for block, at in objects(content, field):
        match block.get("type"):
            case _ if is_reasoning(block):
                reasoning += reasoning_text(block, at)
            case "tool_use":
                arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                name = expect(block.get("name"), str, f"{at}.name")
                calls.append(ToolCall(expect(block.get("id"), str, f"{at}.id"), name, arguments))
            case "tool_result":
                *_, result = _turn("tool", block.get("content") or "", f"{at}.content")
                id = expect(block.get("tool_use_id"), str, f"{at}.tool_use_id")
                results.append(
                    Message("tool", _failed(result) if block.get("is_error") else result.content, tool_call_id=id)
                )
            case kind if kind not in _SKIPPED_BLOCKS:
                parts += _parts(block, at)
    if role == "system" and (texts := [part for part in parts if isinstance(part, str)]) == parts:
        parts = ["\n\n".join(texts)]
    own = [Message(role, compact(parts), reasoning=reasoning or None, tool_calls=calls)]
    return results + (own if parts or calls or not results else [])


def _failed(result: Message) -> str | Sequence[str | Media]:
    """Templates have no place for the flag, so it is put in words."""
    first, *rest = result.parts
    return compact([f"Error: {first}".rstrip(), *rest] if isinstance(first, str) else ["Error:", first, *rest])


def _parts(block: Json, field: str) -> list[str | Media]:
    match block.get("type"):
        case "text":
            return [expect(block.get("text"), str, f"{field}.text")]
        case "tool_reference":
            return [expect(block.get("tool_name"), str, f"{field}.tool_name")]
        case "image":
            return _source("image", block, field)
        case "document":
            return _heading(block, ("title", "context"), field) + _source("file", block, field)
        case "search_result":
            return _heading(block, ("title", "source"), field) + _passages(block.get("content"), f"{field}.content")
        case kind:
            raise RequestError(f"blocks of type {str(kind)[:40]!r} are not supported", f"{field}.type")


def _heading(block: Json, keys: Sequence[str], field: str) -> list[str | Media]:
    lines = [f"{key.title()}: {value}\n" for key in keys if (value := optional(block, key, str, field))]
    return ["".join(lines)] if lines else []


def _source(kind: str, block: Json, field: str) -> list[str | Media]:
    source = expect(block.get("source"), dict, f"{field}.source")
    if source.get("type") == "content":
        return _passages(source.get("content"), f"{field}.source.content")
    key = "url" if source.get("type") == "url" else "data"
    value = expect(source.get(key), str, f"{field}.source.{key}")
    return [value if source.get("type") == "text" else Media(kind, value if key == "url" else inline(value), field)]


def _passages(content: object, field: str) -> list[str | Media]:
    """Each ends its line, since most templates join parts with nothing."""
    parts = [content] if isinstance(content, str) else [p for pair in objects(content, field) for p in _parts(*pair)]
    return [f"{part}\n" if isinstance(part, str) else part for part in parts]


async def create(service: Service, request: MessagesRequest) -> Response:
    params = request.sampling(
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        thinking_token_budget=_budget(request.thinking),
        structured_outputs=output_format(
            request.output_config.get("format") or request.output_format, "output_config.format"
        ),
    )
    return await service.respond(
        lambda: [service.request(request.conversation(), params, request.cache_salt)],
        _Reply(request.new_id("msg_"), service.names[0]),
        request.stream,
    )


async def count_tokens(service: Service, request: MessagesRequest) -> Response:
    prompt = await asyncio.to_thread(lambda: service.prompt(request.conversation()))
    return json_response({"input_tokens": len(prompt.tokens)})


def _budget(thinking: Json | bool | None) -> int | None:
    return optional(thinking, "budget_tokens", int, "thinking") if isinstance(thinking, dict) else None


class _Reply(Blocks):
    def __init__(self, id: str, model: str) -> None:
        super().__init__()
        self._head: Json = {"id": id, "type": "message", "role": "assistant", "model": model}

    def started(self, start: Start) -> Iterator[Json]:
        usage = _usage(len(start.prompt_token_ids), start.cached_tokens, 0)
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Iterator[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = {"reasoning": ("thinking",) * 2, "text": ("text",) * 2, "call": ("input_json", "partial_json")}[
            block.kind
        ]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, finish: Finish) -> Iterator[Json]:
        result = self.result(finish)
        delta = {key: result[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": result["usage"]}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic()

    def result(self, finish: Finish) -> Json:
        sequence, usage = finish.stop_reason if isinstance(finish.stop_reason, str) else None, finish.usage
        reasons = {
            "stop": "stop_sequence" if sequence else "end_turn",
            "length": "max_tokens",
            "tool_calls": "tool_use",
        }
        return self._head | {
            "content": [_content(block) for block in self.blocks],
            "stop_reason": reasons[finish.reason],
            "stop_sequence": sequence,
            "usage": _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
        }


def _content(block: Block) -> Json:
    if block.call is None:
        thinking = {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        return thinking if block.kind == "reasoning" else {"type": "text", "text": block.text}
    try:
        arguments = json.loads(block.text)
    except ValueError:
        arguments = {}  # not written yet, or cut off by max_tokens
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """Here the input tokens are only those that were not cached."""
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, "output_tokens": output} | cache
