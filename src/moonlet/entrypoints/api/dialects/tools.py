"""What the dialects' tools have in common. To the model, every tool is a function in the shape of chat completions."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic_core import PydanticCustomError, from_json

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, parse, with_fields
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.messages import expect, optional

log = logging.getLogger(__name__)

STRING = {"type": "string"}
INTEGER = {"type": "integer"}

ToolName = Annotated[str, Field(min_length=1)]


def _check_callers(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise PydanticCustomError("unsupported", 'must include "direct"; the server runs no code')
    return callers


AllowedCallers = Annotated[list[str], AfterValidator(_check_callers)]


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or "none", or "required"
    only: str | None = None  # the one tool that must be called
    allowed: Sequence[str] = ()  # if there are any, only these may be called
    parallel: bool = True


def object_schema(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool = False) -> Json:
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def paragraphs(*texts: str | None) -> str | None:
    """Join the parts of a description that are present."""
    return "\n".join(text for text in texts if text) or None


def flat_name(name: str, namespace: str | None) -> str:
    """Models know no namespaces, so a tool's namespace becomes part of its name."""
    return f"{namespace}__{name}" if namespace else name


@cache
def warn_of_skipped_tool(kind: str) -> None:
    log.warning(f"Requests offer the hosted tool {kind}, which this server does not have. The model is not shown it.")


class InputGrammar(ApiObject):
    syntax: Literal["lark", "regex"]
    definition: str


def custom_tool(name: str, description: str | None, format: Json | None, field: str) -> Json:
    """A custom tool takes free text. To the model it is a function of one string."""
    parameters = object_schema({"input": STRING}, "input")
    if format is None or format.get("type") == "text":
        return function_tool(name, description, parameters)
    if format.get("type") != "grammar":
        raise RequestError("must be text or grammar", f"{field}.format.type")
    grammar = parse(InputGrammar, *_unnested(format, f"{field}.format"))
    tool = function_tool(name, description, parameters)
    tool["function"]["input_grammar"] = grammar.model_dump()
    return tool


def custom_input(arguments: str) -> str:
    """The input of a custom tool's call, or as much of it as was written."""
    with suppress(LookupError, TypeError, ValueError):
        return str(from_json(arguments, allow_partial="trailing-strings")["input"])
    return arguments


def read_tool_choice(
    choice: Any, parallel: bool, built_in: Sequence[str] = (), skipped: Sequence[str] = ()
) -> ToolChoice:
    """Read OpenAI's `tool_choice`. Tools of the types in `built_in` are named by their type.

    A list of allowed tools may also hold the `skipped` types, which the model never sees.
    """
    if choice in ("auto", "none", "required"):
        return ToolChoice(choice, parallel=parallel)
    if not isinstance(choice, dict):
        raise RequestError("must be auto, none, required or a tool", "tool_choice")
    if choice.get("type") != "allowed_tools":
        return ToolChoice("required", only=_chosen_name(choice, "tool_choice", built_in), parallel=parallel)

    allowed, field = _unnested(choice, "tool_choice")
    mode = allowed.get("mode") or "auto"
    if mode not in ("auto", "required"):
        raise RequestError("must be auto or required", f"{field}.mode")
    names = []
    for tool, tool_field in with_fields(allowed.get("tools"), f"{field}.tools"):
        if expect(tool, dict, tool_field).get("type") not in skipped:
            names.append(_chosen_name(tool, tool_field, built_in))
    if names:
        return ToolChoice(mode, allowed=names, parallel=parallel)
    if mode == "required":
        raise RequestError("must hold a tool that the model can call", f"{field}.tools")
    return ToolChoice("none")


def _chosen_name(tool: Json, field: str, built_in: Sequence[str]) -> str:
    kind = expect(tool.get("type"), str, f"{field}.type")
    if kind in built_in:
        return kind
    if kind not in ("function", "custom"):
        raise RequestError(f"the model cannot call tools of type {kind[:40]!r}", field)
    tool, field = _unnested(tool, field)
    name = expect(tool.get("name"), str, f"{field}.name")
    return flat_name(name, optional(tool, "namespace", str, field))


def _unnested(value: Json, field: str) -> tuple[Json, str]:
    """Chat completions keep an object's fields under the name of its type, and Responses keep them in the object."""
    kind = value["type"]
    if value.get(kind) is None:
        return value, field
    return expect(value[kind], dict, f"{field}.{kind}"), f"{field}.{kind}"
