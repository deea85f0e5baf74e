"""Tools for a model whose chat template has no place for them, such as Gemma 3, Qwen2.5-VL and DeepSeek-V3.

These functions work on the messages that a template is about to get. Those are escaped, and what is added is not.
"""

import json
from collections.abc import Sequence
from typing import Any

from moonlet.inputs.chat.conversation import Tool
from moonlet.inputs.chat.markers import CALLS, Calls, TaggedCalls

TemplateMessage = dict[str, Any]
Content = str | list[dict[str, str]]

_HERMES = CALLS["hermes"]


def can_describe(call_format: Calls | None) -> bool:
    return call_format == _HERMES or (isinstance(call_format, TaggedCalls) and not call_format.numbered)


def with_tools_described(
    messages: Sequence[TemplateMessage], tools: Sequence[Tool], call_format: Calls
) -> list[TemplateMessage]:
    """Adds the tools, and how to call one, to the system message."""
    listed = "\n".join(_json(tool) for tool in tools)
    text = (
        f"# Tools\n\nThese functions are yours to call where they help:\n<tools>\n{listed}\n</tools>\n\n"
        f"Write a call in exactly this form, with its arguments as a JSON object:\n{_example(call_format)}"
    )
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    first, *rest = messages
    return [first | {"content": _joined(first["content"], text, "\n\n")}, *rest]


def with_calls_as_text(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    """Writes past calls as the model writes them in Hermes's format, and their results as the user's turn."""
    result: list[TemplateMessage] = []
    follows_result = False
    for message in messages:
        content = message["content"]
        is_result = message["role"] == "tool"
        for call in message.get("tool_calls", ()):
            function = call["function"]
            content = _joined(content, _hermes_call(_json(function["name"]), _json(function["arguments"])), "\n")
        if is_result:
            content = _joined(_joined("<tool_response>\n", content), "\n</tool_response>")
        if follows_result and message["role"] in ("tool", "user"):
            result[-1]["content"] = _joined(result[-1]["content"], content, "\n")
        else:
            result.append({"role": "user" if is_result else message["role"], "content": content})
        follows_result = is_result
    return result


def with_tagged_calls_as_text(messages: Sequence[TemplateMessage], call_format: TaggedCalls) -> list[TemplateMessage]:
    """Writes past calls as the model writes them in DeepSeek's format. Their results are left to the template."""
    result = []
    for message in messages:
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            section = _tagged_section(call_format, [(each["name"], each["arguments"]) for each in functions])
            message = {"role": message["role"], "content": _joined(message["content"], section)}
        result.append(message)
    return result


def _example(call_format: Calls) -> str:
    if not isinstance(call_format, TaggedCalls):
        return _hermes_call('"NAME"', "ARGUMENTS")
    return _tagged_section(call_format, [("NAME", "ARGUMENTS")])


def _tagged_section(call_format: TaggedCalls, calls: Sequence[tuple[str, object]]) -> str:
    """Each call is a name and its arguments, which may be JSON text already."""
    written = []
    for name, arguments in calls:
        text = arguments if isinstance(arguments, str) else _json(arguments)
        body = f"{name}{call_format.arguments}{text}"
        if call_format.fenced:
            body = f"function{call_format.arguments}{name}\n```json\n{text}\n```"
        written.append(call_format.call + body + call_format.end_call)
    separator = "\n" if call_format.fenced else ""
    return call_format.section + separator.join(written) + call_format.end_section


def _hermes_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(first: Content, second: Content, separator: str = "") -> Content:
    """Texts that meet become one, since templates may trim each part or read only the first."""
    if not first:
        return second
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    before, after = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (first, second))
    if not after or before[-1]["type"] != "text" or after[0]["type"] != "text":
        return [*before, *after]
    return [*before[:-1], {"type": "text", "text": before[-1]["text"] + separator + after[0]["text"]}, *after[1:]]
