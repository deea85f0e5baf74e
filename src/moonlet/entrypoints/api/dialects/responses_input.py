"""Reads the input items of OpenAI's Responses API as messages."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported, parse_by_type, with_fields
from moonlet.entrypoints.api.dialects.replay import unpack_reasoning
from moonlet.entrypoints.api.dialects.responses_builtins import (
    LocalShellAction,
    PatchOperation,
    ShellAction,
    arguments_of,
)
from moonlet.entrypoints.api.dialects.responses_parts import read_content, read_part
from moonlet.entrypoints.api.dialects.responses_tools import ResponsesToolset
from moonlet.entrypoints.api.dialects.tools import flat_name
from moonlet.entrypoints.api.memory import take
from moonlet.entrypoints.api.response_store import ScopedStore, size_of
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Media, Message, ToolCall
from moonlet.inputs.chat.messages import compact, expect, is_reasoning, reasoning_text


class InputItem(ApiObject):
    id: Harmless = None
    status: Harmless = None


class MessageItem(InputItem):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any
    phase: Harmless = None  # it labels an earlier reply for OpenAI's models; no template has a place for it
    tool_calls: Annotated[Any, Unsupported("on this route, a call is a function_call item")] = None


class ReasoningItem(InputItem):
    content: Any = []
    summary: Any = []
    encrypted_content: str = ""


class CallItem(InputItem):
    call_id: str
    caller: Harmless = None


class NamedCallItem(CallItem):
    name: str
    namespace: str | None = None
    is_async: Annotated[Harmless, Field(alias="async")] = None


class FunctionCallItem(NamedCallItem):
    arguments: str = ""


class CustomCallItem(NamedCallItem):
    input: str = ""


class ShellCallItem(CallItem):
    action: ShellAction
    environment: Harmless = None


class LocalShellCallItem(CallItem):
    action: LocalShellAction


class PatchCallItem(CallItem):
    operation: PatchOperation


class SearchCallItem(InputItem):
    call_id: str = ""
    execution: Literal["server", "client"] = "server"
    arguments: Any = {}


class ResultItem(InputItem):
    """The output of a function, a custom tool or the local shell. It has a `call_id`, or else a `name` or an `id`."""

    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Any = ""
    caller: Harmless = None


class CommandOutcome(ApiObject):
    type: Literal["exit", "timeout"]
    exit_code: int = 0


class CommandOutput(ApiObject):
    outcome: CommandOutcome
    stdout: str = ""
    stderr: str = ""


class ShellResultItem(CallItem):
    output: list[CommandOutput]
    max_output_length: int | None = Field(None, ge=0)


class PatchResultItem(CallItem):
    status: Literal["completed", "failed"] = "completed"
    output: str = ""


class SearchResultItem(InputItem):
    call_id: str = ""
    execution: Literal["server", "client"] = "server"
    tools: list[Any] = []


class AdditionalToolsItem(InputItem):
    tools: list[Any]
    role: Harmless = None


class SkippedItem(InputItem):
    """The trace of a tool that is skipped. The reply that used the tool is an item of its own."""


ITEMS: dict[str, type[InputItem]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": ResultItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": ResultItem,
    "shell_call": ShellCallItem,
    "shell_call_output": ShellResultItem,
    "local_shell_call": LocalShellCallItem,
    "local_shell_call_output": ResultItem,
    "apply_patch_call": PatchCallItem,
    "apply_patch_call_output": PatchResultItem,
    "tool_search_call": SearchCallItem,
    "tool_search_output": SearchResultItem,
    "additional_tools": AdditionalToolsItem,
    "web_search_call": SkippedItem,
    "image_generation_call": SkippedItem,
}


def gather_items(input: str | list[Any], previous_id: str | None, store: ScopedStore) -> list[tuple[Json, str]]:
    """The items of the earlier turns and of this one, with references looked up. Each comes with its field."""
    items = []
    if previous_id:
        stored = store.get(previous_id, "previous_response_id")
        take(stored.size)
        items = [(item, "previous_response_id") for item in (*stored.input, *stored.response["output"])]
    if isinstance(input, str):
        input = [{"role": "user", "content": input}]
    for item, field in with_fields(input, "input"):
        if _is_reference(expect(item, dict, field)):
            item = store.item(expect(item.get("id"), str, f"{field}.id"), field)
            take(size_of(item))  # it costs as much as if it had been sent
        items.append((item, field))
    return items


def _is_reference(item: Json) -> bool:
    if item.get("type"):
        return bool(item["type"] == "item_reference")
    return item.keys() <= {"id", "type"}


def read_items(items: Sequence[tuple[Json, str]], tools: ResponsesToolset) -> list[Message]:
    """The items that bring tools add those to `tools`."""
    reader = _ItemReader(tools)
    for item, field in items:
        reader.read(parse_by_type(ITEMS, item, field, "items", default="message"), field)
    return reader.messages


class _ItemReader:
    def __init__(self, tools: ResponsesToolset) -> None:
        self.messages: list[Message] = []
        self._tools = tools
        self._calls: list[ToolCall] = []  # this is the very list that the latest assistant message holds
        self._call_ids: dict[str, str] = {}  # by the id of a local shell's call item

    def read(self, item: InputItem, field: str) -> None:
        match item:
            case MessageItem(role="assistant"):
                self._read_assistant_message(item.content, f"{field}.content")
            case MessageItem():
                role = "system" if item.role == "developer" else item.role
                self.messages.append(Message(role, read_content(item.content, f"{field}.content")))
            case ReasoningItem():
                text = (
                    reasoning_text(item.content, f"{field}.content")
                    or unpack_reasoning(item.encrypted_content)
                    or reasoning_text(item.summary, f"{field}.summary")
                )
                if text:
                    self._start_assistant_message(reasoning=text)

            case FunctionCallItem():
                self._add_call(ToolCall(item.call_id, flat_name(item.name, item.namespace), item.arguments or "{}"))
            case CustomCallItem():
                self._add_call(_call(item.call_id, flat_name(item.name, item.namespace), {"input": item.input}))
            case ShellCallItem():
                self._add_call(_call(item.call_id, "shell", arguments_of(item.action)))
            case LocalShellCallItem():
                self._call_ids[str(item.id)] = item.call_id
                self._add_call(_call(item.call_id, "local_shell", arguments_of(item.action)))
            case PatchCallItem():
                self._add_call(_call(item.call_id, "apply_patch", arguments_of(item.operation)))
            case SearchCallItem(execution="client"):
                self._add_call(_call(item.call_id, "tool_search", item.arguments))

            case ResultItem():
                self._read_result(item, field)
            case ShellResultItem():
                outputs = [_command_output(output, item.max_output_length) for output in item.output]
                self._add_result(item.call_id, "\n\n".join(outputs))
            case PatchResultItem():
                verdict = "The patch was applied." if item.status == "completed" else "Error: the patch failed."
                self._add_result(item.call_id, f"{verdict}\n{item.output}".rstrip())
            case SearchResultItem():
                names = self._tools.add(item.tools, f"{field}.tools", loaded=True)
                if item.execution == "client":
                    self._add_result(item.call_id, f"Tools found: {', '.join(names) or 'none'}.")
            case AdditionalToolsItem():
                self._tools.add(item.tools, f"{field}.tools")

    # The reasoning, the text and the calls of one turn are separate items here, and one message to a template.

    def _start_assistant_message(self, reasoning: str | None = None) -> None:
        self._calls = []
        self.messages.append(Message("assistant", reasoning=reasoning, tool_calls=self._calls))

    @property
    def _in_assistant_message(self) -> bool:
        return bool(self.messages) and self.messages[-1].role == "assistant"

    def _read_assistant_message(self, content: object, field: str) -> None:
        thoughts = []
        parts: list[str | Media] = []
        if isinstance(content, str):
            parts.append(content)
        else:
            for part, part_field in with_fields(content, field):
                if is_reasoning(part):
                    thoughts.append(reasoning_text(part, part_field))
                else:
                    parts.append(read_part(part, part_field))

        reasoning = "".join(thoughts) or None
        said = compact(parts)
        if reasoning or not self._in_assistant_message or (said and self.messages[-1].content):
            self._start_assistant_message(reasoning)
        if said:
            self.messages[-1] = replace(self.messages[-1], content=said)

    def _add_call(self, call: ToolCall) -> None:
        if not self._in_assistant_message:
            self._start_assistant_message()
        self._calls.append(call)

    def _read_result(self, item: ResultItem, field: str) -> None:
        content = read_content(item.output, f"{field}.output")
        if item.call_id:
            message = Message("tool", content, tool_call_id=item.call_id)
        elif item.name:
            message = Message("tool", content, name=flat_name(item.name, item.namespace))
        elif item.id:
            message = Message("tool", content, tool_call_id=self._call_ids.get(item.id, item.id))
        else:
            raise RequestError("is required", f"{field}.call_id")
        self.messages.append(message)

    def _add_result(self, call_id: str, text: str) -> None:
        self.messages.append(Message("tool", text, tool_call_id=call_id))


def _call(id: str, name: str, arguments: object) -> ToolCall:
    return ToolCall(id, name, json.dumps(arguments, ensure_ascii=False))


def _command_output(output: CommandOutput, max_length: int | None) -> str:
    lines = ["Timed out." if output.outcome.type == "timeout" else f"Exit code: {output.outcome.exit_code}"]
    for label, text in ("stdout", output.stdout), ("stderr", output.stderr):
        if max_length is not None and len(text) > max_length:
            text = f"{text[:max_length]}\n[{len(text) - max_length} more characters]"
        if text:
            lines.append(f"{label}:\n{text}")
    return "\n".join(lines)
