"""What OpenAI's two dialects have beyond functions: custom tools, and a choice among some of the tools."""

from contextlib import suppress

from pydantic_core import from_json

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.messages import expect, function_tool, objects, optional, read_tool_choice

# A custom tool takes free text. To the model it is a function of one string.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_tool(tool: Json, field: str) -> Json:
    """As the model sees it."""
    grammar = _unnested(optional(tool, "format", dict, field) or {}, f"{field}.format").get("definition")
    notes = [tool.get("description"), grammar and f"The input must follow this grammar:\n{grammar}"]
    description = "\n".join(map(str, filter(None, notes))) or None
    return function_tool(tool | {"parameters": _FREE_TEXT, "description": description}, "parameters", field)


def free_text(arguments: str) -> str:
    """The input of a custom tool's call, or as much of it as was written."""
    with suppress(LookupError, TypeError, ValueError):
        return str(from_json(arguments, allow_partial="trailing-strings")["input"])
    return arguments


def chosen(choice: object) -> Json:
    """A `tool_choice`, as arguments for a `Conversation`."""
    if not isinstance(choice, dict) or choice.get("type") not in ("function", "custom", "allowed_tools"):
        return {"tool_choice": read_tool_choice(choice)[0]}
    if choice["type"] != "allowed_tools":
        return {"tool_choice": "required", "only_tool": _name(choice, "tool_choice")}
    allowed = _unnested(choice, "tool_choice")
    if (mode := allowed.get("mode", "auto")) not in ("auto", "required"):
        raise RequestError("must be auto or required", "tool_choice.mode")
    listed = objects(allowed.get("tools"), "tool_choice.tools")
    names = [_name(tool, field) for tool, field in listed if tool.get("type") in ("function", "custom")]
    if mode == "required" and not names:
        raise RequestError("must hold a function or a custom tool", "tool_choice.tools")
    return {"tool_choice": mode if names else "none", "allowed_tools": names}


def _name(tool: Json, field: str) -> str:
    inner, at = _unnested(tool, field), f"{field}.{tool['type']}" if tool["type"] in tool else field
    return flat_name(expect(inner.get("name"), str, f"{at}.name"), optional(inner, "namespace", str, at))


def _unnested(value: Json, field: str) -> Json:
    """Chat completions keep an object's fields under the name of its type. Responses do not."""
    return optional(value, str(value.get("type")), dict, field) or value
