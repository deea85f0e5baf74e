"""Reads the messages and tools of chat completions, the deprecated `functions` among them."""

from dataclasses import replace
from typing import Annotated, Any

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.audio.spoken_turns import with_transcripts
from moonlet.entrypoints.api.dialects.base import ApiObject, Unsupported, parse, with_fields
from moonlet.entrypoints.api.dialects.object_count import check_object_count
from moonlet.entrypoints.api.dialects.prompt_fields import PromptFields, Verbosity, with_verbosity
from moonlet.entrypoints.api.dialects.tools import ToolChoice, ToolName, custom_tool, read_tool_choice
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.messages import expect, read_messages, read_tools


class ChatCustomTool(ApiObject):
    name: ToolName
    description: str | None = None
    format: Json | None = None


class LegacyFunction(ApiObject):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class LegacyFunctionCall(ApiObject):
    name: ToolName
    arguments: Any = None


class ChatPromptFields(PromptFields):
    """The fields of a chat request that decide its prompt. `/tokenize` takes them too."""

    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    functions: list[Any] = []
    function_call: Any = None
    verbosity: Verbosity = "medium"

    web_search_options: Annotated[Any, Unsupported("this server cannot search the web", None)] = None

    def conversation(self, service: Service, messages: list[Any]) -> Conversation:
        check_object_count(service, [*messages, *self.tools, *self.functions], "messages")
        messages = with_transcripts(messages, service.transcripts)
        history = with_verbosity(read_messages(_in_current_form(messages)), self.verbosity)
        return self.build_conversation(history, self._tools(), self._tool_choice())

    def _tools(self) -> list[Json]:
        if self.functions and self.tools:
            raise RequestError("cannot be combined with tools", "functions")
        tools = []
        for function, field in with_fields(self.functions, "functions"):
            parse(LegacyFunction, function, field)
            tools.append({"type": "function", "function": function})
        for tool, field in with_fields(self.tools, "tools"):
            if expect(tool, dict, field).get("type") == "custom":
                custom = parse(ChatCustomTool, tool.get("custom"), f"{field}.custom")
                tool = custom_tool(custom.name, custom.description, custom.format, f"{field}.custom")
            tools.append(tool)
        return read_tools(tools)

    def _tool_choice(self) -> ToolChoice:
        if self.function_call is None:
            choice = read_tool_choice(self.tool_choice or "auto", self.parallel_tool_calls)
        elif self.tool_choice is not None:
            raise RequestError("cannot be combined with tool_choice", "function_call")
        elif self.function_call in ("auto", "none"):
            choice = ToolChoice(self.function_call, parallel=self.parallel_tool_calls)
        else:
            name = parse(LegacyFunctionCall, self.function_call, "function_call").name
            if not self.tools and not any(function["name"] == name for function in self.functions):
                raise RequestError("asks for a function that is not among the functions", "function_call")
            choice = ToolChoice("required", only=name)
        # A reply has room for only one `function_call`.
        return replace(choice, parallel=False) if self.functions else choice


def _in_current_form(messages: list[Any]) -> list[Any]:
    """Turn function calls and their results into tool calls and theirs, and a refusal into what was said."""
    converted: list[Json] = []
    call_id = None
    for message, field in with_fields(messages, "messages"):
        if expect(message, dict, field).get("tools"):
            raise RequestError("tools must be declared in the request's own tools", f"{field}.tools")
        if message.get("refusal"):
            message = _with_refusal(message, field)
        if message.get("function_call") and not message.get("tool_calls"):
            call = parse(LegacyFunctionCall, message["function_call"], f"{field}.function_call")
            call_id = f"call_{len(converted)}"
            message = message | {"tool_calls": [{"id": call_id, "type": "function", "function": dict(call)}]}
        if message.get("role") == "function":
            message = message | {"role": "tool", "tool_call_id": call_id}
            call_id = None
        converted.append(message)
    return converted


def _with_refusal(message: Json, field: str) -> Json:
    refusal = expect(message["refusal"], str, f"{field}.refusal")
    content = message.get("content")
    if not content:
        return message | {"content": refusal}
    parts = content if isinstance(content, list) else [content]
    return message | {"content": [*parts, refusal]}
