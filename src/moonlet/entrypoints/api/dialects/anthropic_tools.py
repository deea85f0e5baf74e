"""Reads the tools of Anthropic's Messages API."""

import json
import re
from typing import Any

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, parse, with_fields
from moonlet.entrypoints.api.dialects.tools import (
    INTEGER,
    STRING,
    AllowedCallers,
    ToolName,
    function_tool,
    object_schema,
    paragraphs,
    warn_of_skipped_tool,
)
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.messages import expect, optional

# These run on Anthropic's servers. Claude Code offers them unasked, so an error would stop it altogether.
SKIPPED_TOOLS = ("web_search", "advisor")
# These let the model find deferred tools. It is shown all of the tools instead.
SEARCH_TOOLS = ("tool_search_tool_regex", "tool_search_tool_bm25")

_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_EDIT_PARAMETERS = {
    **dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], STRING),
    "insert_line": INTEGER,
    "view_range": {"type": "array", "items": INTEGER},
}
_HOW_TO_EDIT = (
    "view shows the file or folder at path, or the lines from first to last in view_range. create writes file_text. "
    "str_replace puts new_str where old_str stands, which must be once. insert puts insert_text after insert_line."
)

# The client runs these. They come without a description or a schema, because Anthropic's models know them.
CLIENT_TOOLS = {
    "bash": (
        "Runs a command in a shell that keeps its state between calls. With restart, starts a new shell.",
        object_schema({"command": STRING, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        f"Reads and changes files. {_HOW_TO_EDIT}",
        object_schema({"command": {"enum": _EDIT_COMMANDS}, **_EDIT_PARAMETERS}, "command", "path"),
    ),
    "memory": (
        f"Keeps notes between conversations, in files under /memories. {_HOW_TO_EDIT} "
        "delete removes path. rename moves old_path to new_path.",
        object_schema(
            {
                "command": {"enum": [*_EDIT_COMMANDS, "delete", "rename"]},
                **_EDIT_PARAMETERS,
                "old_path": STRING,
                "new_path": STRING,
            },
            "command",
        ),
    ),
}


class AnthropicTool(ApiObject):
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: AllowedCallers = ["direct"]

    cache_control: Harmless = None
    eager_input_streaming: Harmless = None  # arguments are always streamed as they are written
    max_characters: Harmless = None  # the client cuts the files that it shows


def tool_family(kind: str) -> str:
    """A tool's type without the date of its version."""
    return re.sub(r"_\d{8}$", "", kind)


class AnthropicToolset:
    """The tools of one request. Its messages can load deferred tools, add others, and remove any."""

    def __init__(self, tools: list[Any]) -> None:
        self._functions: dict[str, Json] = {}
        self._deferred: set[str] = set()
        self._removed: set[str] = set()
        self._has_search = False
        for tool, field in with_fields(tools, "tools"):
            name = expect(tool, dict, field).get("name")
            if isinstance(name, str) and name in self._functions:
                raise RequestError("another tool has the same name", f"{field}.name")
            self.define(tool, field)

    def define(self, given: object, field: str) -> None:
        fields = expect(given, dict, field)
        kind = optional(fields, "type", str, field) or "custom"
        family = tool_family(kind)
        has_schema = family == "custom" or bool(fields.get("input_schema"))
        if has_schema or family in CLIENT_TOOLS:
            tool = parse(AnthropicTool, fields, field)
            description, schema = (tool.description, tool.input_schema) if has_schema else CLIENT_TOOLS[family]
            self._add(tool, description, schema)
        elif family in SEARCH_TOOLS:
            self._has_search = True
        elif family in SKIPPED_TOOLS:
            warn_of_skipped_tool(family)
        else:
            advice = "if the client runs this tool, give it an input_schema"
            raise RequestError(f"tools of type {kind[:40]!r} are not supported; {advice}", f"{field}.type")

    def load(self, name: str) -> None:
        """A deferred tool is shown to the model once the conversation has referred to it."""
        self._deferred.discard(name)

    def restore(self, name: str) -> None:
        self.load(name)
        self._removed.discard(name)

    def remove(self, name: str) -> None:
        self._removed.add(name)

    def functions(self) -> list[Json]:
        hidden = self._removed if self._has_search else self._removed | self._deferred
        return [function for name, function in self._functions.items() if name not in hidden]

    def _add(self, tool: AnthropicTool, description: str | None, schema: Json | None) -> None:
        if tool.input_examples:
            examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
            description = paragraphs(description, *examples)
        self._functions[tool.name] = function_tool(tool.name, description, schema, tool.strict)
        self._removed.discard(tool.name)
        if tool.defer_loading:
            self._deferred.add(tool.name)
