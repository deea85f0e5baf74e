"""Reads the items and tools of OpenAI's Responses API."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.tools import custom_tool, flat_name
from moonlet.entrypoints.api.response_store import Shelf, size_of
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.budget import take
from moonlet.inputs.chat.conversation import Media, Message, ToolCall
from moonlet.inputs.chat.messages import (
    compact,
    expect,
    function_tool,
    inline,
    is_reasoning,
    objects,
    optional,
    reasoning_text,
)

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Declared:
    name: str
    namespace: str | None
    custom: bool
    function: Json  # as the model sees it


def read_tools(tools: object, field: str = "tools", namespace: str | None = None) -> Iterator[Declared]:
    """Hosted tools, such as a web search, are skipped: they would run on the vendor's servers."""
    for tool, at in objects(tools, field):
        if tool.get("type") == "namespace":
            yield from read_tools(tool.get("tools") or [], f"{at}.tools", expect(tool.get("name"), str, f"{at}.name"))
        elif tool.get("type") in ("function", "custom"):
            name, custom = expect(tool.get("name"), str, f"{at}.name"), tool["type"] == "custom"
            shown = tool | {"name": flat_name(name, namespace)}
            function = custom_tool(shown, at) if custom else function_tool(shown, "parameters", at)
            yield Declared(name, namespace, custom, function)


def gathered(input: str | Sequence[object], previous: str | None, shelf: Shelf) -> list[tuple[Json, str]]:
    """The items of the earlier turns and of this one, with references looked up. Each comes with its field."""
    items = []
    if previous:
        stored = shelf.get(previous, "previous_response_id")
        take(stored.size)
        items = [(item, "previous_response_id") for item in (*stored.input, *stored.response["output"])]
    for item, field in objects([{"role": "user", "content": input}] if isinstance(input, str) else input, "input"):
        refers = item.get("type") == "item_reference" or (not item.get("type") and item.keys() <= {"id", "type"})
        if refers:
            item = shelf.item(expect(item.get("id"), str, f"{field}.id"), field)
            take(size_of(item))  # as if it had been sent
        items.append((item, field))
    return items


def read_items(items: Sequence[tuple[Json, str]]) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items here, and one message to a template."""
    turns: list[tuple[Message, list[ToolCall]]] = []
    for item, field in items:
        if (message := _item(item, field)) is None:
            continue
        last, calls = turns[-1] if turns else (None, [])
        if (
            last
            and last.role == message.role == "assistant"
            and not (message.reasoning or (message.content and last.content))
        ):
            calls += message.tool_calls
            turns[-1] = replace(last, content=last.content or message.content), calls
        else:
            turns.append((message, [*message.tool_calls]))
    return [replace(message, tool_calls=calls) for message, calls in turns]


def _item(item: Json, field: str) -> Message | None:
    match item.get("type") or "message":
        case "message":
            if (role := expect(item.get("role"), str, f"{field}.role")) not in _ROLES:
                raise RequestError(f"must be one of {', '.join(_ROLES)}", f"{field}.role")
            content, at = item.get("content"), f"{field}.content"
            if role != "assistant" or isinstance(content, str):
                return Message(_ROLES[role], _content(content, at))
            parts = objects(content, at)
            reasoning = "".join(reasoning_text(*pair) for pair in parts if is_reasoning(pair[0]))
            said = compact([_part(*pair) for pair in parts if not is_reasoning(pair[0])])
            return Message(role, said, reasoning=reasoning or None)
        case "reasoning":
            text = reasoning_text(item, field)
            return Message("assistant", reasoning=text) if text else None
        case "function_call" | "custom_tool_call" as kind:
            name = flat_name(expect(item.get("name"), str, f"{field}.name"), optional(item, "namespace", str, field))
            arguments = optional(item, "arguments", str, field) or "{}"
            if kind == "custom_tool_call":
                arguments = json.dumps({"input": item.get("input")}, ensure_ascii=False)
            call = ToolCall(expect(item.get("call_id"), str, f"{field}.call_id"), name, arguments)
            return Message("assistant", tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            id = expect(item.get("call_id"), str, f"{field}.call_id")
            return Message("tool", _content(item.get("output") or "", f"{field}.output"), tool_call_id=id)
        case str(kind) if kind.endswith(("_call", "_call_output")):
            return None  # the trace of a hosted tool
        case kind:
            raise RequestError(f"items of type {str(kind)[:40]!r} are not supported", f"{field}.type")


def _content(content: object, field: str) -> str | Sequence[str | Media]:
    return content if isinstance(content, str) else compact([_part(*pair) for pair in objects(content, field)])


def _part(part: Json, field: str) -> str | Media:
    match part.get("type"):
        case "input_text" | "output_text" | "text":
            return expect(part.get("text"), str, f"{field}.text")
        case "refusal":
            return expect(part.get("refusal"), str, f"{field}.refusal")
        case "input_image":
            url = expect(part.get("image_url"), str, f"{field}.image_url")
            return Media("image", url, field, low_detail=part.get("detail") == "low")
        case "input_file":
            url = optional(part, "file_url", str, field) or inline(
                expect(part.get("file_data"), str, f"{field}.file_data")
            )
            return Media("file", url, field)
        case kind:
            raise RequestError(f"parts of type {str(kind)[:40]!r} are not supported", f"{field}.type")
