"""Reads messages and tools as OpenAI's API and the model cards write them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Media, Message, ToolCall

T = TypeVar("T")

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# The types of part that hold text, each with the key that it is under.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "think", "redacted_thinking", "reasoning", "reasoning_content", "reasoning_text")
# Where clients keep the text, in a message or in a part, the fullest first.
_REASONING_FIELDS = (
    "reasoning",
    "reasoning_content",
    "reasoning_text",
    "thinking",
    "thinking_blocks",
    "reasoning_details",
)
_REASONING_KEYS = (*_REASONING_FIELDS, "think", "text", "content", "summary")
_MEDIA_KINDS = ("image", "video", "audio")
_TYPE_NAMES = {str: "a string", list: "a list", dict: "an object", int: "a whole number", bool: "true or false"}


def expect(value: object, kind: type[T], field: str) -> T:
    if not isinstance(value, kind):
        raise RequestError("is required" if value is None else f"must be {_TYPE_NAMES[kind]}", field)
    return value


def optional(owner: Mapping[str, Any], key: str, kind: type[T], field: str) -> T | None:
    """`owner[key]`, where null counts as absent. `field` names the owner."""
    return None if owner.get(key) is None else expect(owner[key], kind, f"{field}.{key}")


def objects(values: object, field: str) -> list[tuple[dict[str, Any], str]]:
    """The objects in a list, each with the name of its field."""
    listed = values if isinstance(values, tuple) else expect(values, list, field)
    return [(expect(value, dict, f"{field}[{index}]"), f"{field}[{index}]") for index, value in enumerate(listed)]


def read_messages(messages: object) -> list[Message]:
    listed = objects(messages, "messages")
    if not listed:
        raise RequestError("must hold at least one message", "messages")
    return [_message(message, field) for message, field in listed]


def read_tools(tools: object) -> list[dict[str, Any]]:
    result = []
    for tool, field in objects(tools or [], "tools"):
        if tool.get("type", "function") != "function":
            raise RequestError('must be "function"', f"{field}.type")
        function = expect(tool.get("function"), dict, f"{field}.function")
        expect(function.get("name") or None, str, f"{field}.function.name")
        optional(function, "description", str, f"{field}.function")
        optional(function, "parameters", dict, f"{field}.function")
        optional(function, "strict", bool, f"{field}.function")
        if grammar := optional(function, "input_grammar", dict, f"{field}.function"):
            expect(grammar.get("definition"), str, f"{field}.function.input_grammar.definition")
            if grammar.get("syntax") not in ("lark", "regex"):
                raise RequestError("must be lark or regex", f"{field}.function.input_grammar.syntax")
        result.append(tool | {"function": _without_nulls(function)})
    return result


def read_tool_choice(choice: object) -> tuple[str, str | None]:
    """Returns the mode, and the name of the one tool to call if there is one."""
    if choice in (None, "auto", "none", "required"):
        return str(choice or "auto"), None
    if not isinstance(choice, dict) or choice.get("type") != "function":
        raise RequestError("must be auto, none, required or a function", "tool_choice")
    function = expect(choice.get("function"), dict, "tool_choice.function")
    return "required", expect(function.get("name"), str, "tool_choice.function.name")


def function_tool(tool: Mapping[str, Any], schema_key: str, field: str) -> dict[str, Any]:
    """Converts a tool from the flat shape of the other dialects to that of chat completions."""
    function: dict[str, Any] = {
        "name": expect(tool.get("name") or None, str, f"{field}.name"),
        "description": optional(tool, "description", str, field),
        "parameters": optional(tool, schema_key, dict, field),
    }
    is_strict = optional(tool, "strict", bool, field)
    if is_strict:
        function["strict"] = True
    return {"type": "function", "function": _without_nulls(function)}


def is_reasoning(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def reasoning_text(value: object, field: str, keys: Sequence[str] = _REASONING_KEYS) -> str:
    """Clients send reasoning back as text, a part, or a list of either. A part that is encrypted has none."""
    if isinstance(value, dict):
        return next((reasoning_text(value[key], f"{field}.{key}") for key in keys if value.get(key)), "")
    if isinstance(value, list | tuple):
        return "".join(reasoning_text(item, f"{field}[{index}]") for index, item in enumerate(value))
    return expect(value, str, field)


def compact(parts: Sequence[str | Media]) -> str | Sequence[str | Media]:
    """Makes a single piece of text a plain string, which some templates treat differently from a list."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return parts or ""


def inline(data: str) -> str:
    """Makes base64 data a URL. Some clients already send a URL in its place."""
    return data if data.startswith(("data:", "http:", "https:")) else f"data:;base64,{data}"


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A template would print a null as though the tool's author had written it."""
    return {key: value for key, value in fields.items() if value is not None}


def _message(message: dict[str, Any], field: str) -> Message:
    role = expect(message.get("role"), str, f"{field}.role")
    if role not in _ROLES:
        raise RequestError(f"must be one of {', '.join(_ROLES)}", f"{field}.role")
    content = message.get("content")
    if content is None and role in ("user", "system", "developer"):
        raise RequestError("is required", f"{field}.content")
    content, reasoning = _content("" if content is None else content, f"{field}.content", role)
    calls = objects(message.get("tool_calls") or [], f"{field}.tool_calls")
    return Message(
        role=_ROLES[role],
        content=content,
        name=optional(message, "name", str, field),
        reasoning=reasoning_text(message, field, _REASONING_FIELDS) or reasoning or None,
        tool_calls=[_tool_call(call, call_field) for call, call_field in calls],
        tool_call_id=optional(message, "tool_call_id", str, field),
    )


def _content(content: object, field: str, role: str) -> tuple[str | Sequence[str | Media], str]:
    """Returns what is said, and the reasoning that an assistant's turn may hold among its parts."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list | tuple):
        raise RequestError("must be a string or a list of parts", field)
    parts: list[str | Media] = []
    thoughts = []
    for index, part in enumerate(content):
        if role == "assistant" and is_reasoning(part):
            thoughts.append(reasoning_text(part, f"{field}[{index}]"))
        else:
            parts.append(part if isinstance(part, str) else _part(part, f"{field}[{index}]"))
    if thoughts:
        return compact(parts), "".join(thoughts)
    return parts or "", ""


def _part(given: object, field: str) -> str | Media:
    part = expect(given, dict, field)
    type = expect(part.get("type"), str, f"{field}.type")
    if type in _TEXT_PARTS:
        key = _TEXT_PARTS[type]
        return expect(part.get(key), str, f"{field}.{key}")

    if type == "input_audio":
        data = expect(expect(part.get(type), dict, f"{field}.{type}").get("data"), str, f"{field}.{type}.data")
        return Media("audio", inline(data), field)
    if type == "file":
        file = expect(part.get(type), dict, f"{field}.file")
        if file.get("file_id") and not file.get("file_data"):
            raise RequestError("the server keeps no files; send file_data", f"{field}.file.file_id")
        return Media("file", inline(expect(file.get("file_data"), str, f"{field}.file.file_data")), field)

    kind = "image" if type == "image_pil" else type.removesuffix("_url")
    if kind not in _MEDIA_KINDS:
        raise RequestError(f"parts of type {type[:40]!r} are not supported", f"{field}.type")
    # OpenAI nests the URL and its options under the type's name. Model cards keep them in the part.
    options = part[type] if isinstance(part.get(type), dict) else part
    source = next((options[key] for key in ("url", "path", type) if options.get(key) is not None), None)
    if source is None:
        raise RequestError("needs a url", f"{field}.{type}")
    if options.get("detail") not in (None, "auto", "low", "high", "original"):
        raise RequestError("must be auto, low or high", f"{field}.{type}.detail")
    return Media(kind, source, field, low_detail=options.get("detail") == "low")


def _tool_call(call: dict[str, Any], field: str) -> ToolCall:
    if call.get("type") == "custom":
        # To the model, a custom tool is a function of one string.
        custom = expect(call.get("custom"), dict, f"{field}.custom")
        name = expect(custom.get("name"), str, f"{field}.custom.name")
        call = call | {"function": {"name": name, "arguments": {"input": custom.get("input")}}}
    function = expect(call.get("function"), dict, f"{field}.function")
    arguments = function.get("arguments") or "{}"
    return ToolCall(
        id=optional(call, "id", str, field) or "",
        name=expect(function.get("name"), str, f"{field}.function.name"),
        arguments=arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    )
