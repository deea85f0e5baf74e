"""Anthropic's tools. Those with a type come without a schema, since its own models know them."""

import logging
from collections.abc import Iterator
from functools import cache

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.messages import function_tool, objects, optional

log = logging.getLogger(__name__)

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset", "advisor")
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_EDITS = ["view", "create", "str_replace", "insert"]
_EDITING = {
    **dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], _TEXT),
    "insert_line": _NUMBER,
    "view_range": {"type": "array", "items": _NUMBER},
}
_HOW_TO_EDIT = (
    "view shows the file or folder at path, or the lines from first to last in view_range. create writes file_text. "
    "str_replace puts new_str where old_str stands, which must be once. insert puts insert_text after insert_line."
)


def _tool(description: str, properties: Json, *required: str) -> Json:
    schema = {"type": "object", "properties": properties, "required": [*required]}
    return {"description": description, "input_schema": schema}


# The client runs these, so the model only has to be told how to call them.
_TYPED = {
    "bash": _tool(
        "Runs a command in a shell that keeps its state between calls. With restart, starts a new shell.",
        {"command": _TEXT, "restart": {"type": "boolean"}},
    ),
    "text_editor": _tool(
        f"Reads and changes files. {_HOW_TO_EDIT}", {"command": {"enum": _EDITS}, **_EDITING}, "command", "path"
    ),
    "memory": _tool(
        f"Keeps notes between conversations, in files under /memories. {_HOW_TO_EDIT} "
        "delete removes path. rename moves old_path to new_path.",
        {"command": {"enum": [*_EDITS, "delete", "rename"]}, **_EDITING, "old_path": _TEXT, "new_path": _TEXT},
        "command",
    ),
}


def read_tools(tools: object) -> Iterator[Json]:
    for tool, field in objects(tools, "tools"):
        kind = optional(tool, "type", str, field) or "custom"
        if kind == "custom" or tool.get("input_schema"):
            yield function_tool(tool, "input_schema", field)
        elif known := _TYPED.get(kind.rpartition("_")[0]):  # its type ends in a date
            yield function_tool(tool | known, "input_schema", field)
        elif hosted := next(filter(kind.startswith, _HOSTED), None):
            _say_skipped(hosted)
        else:
            advice = "give it an input_schema"
            raise RequestError(f"the model does not know tools of type {kind[:40]!r}; {advice}", f"{field}.type")


@cache
def _say_skipped(kind: str) -> None:
    """Agents offer these with every request, so an error would stop them altogether."""
    log.warning(f"Requests have the tool {kind}, which runs on Anthropic's servers. The model is not shown it.")
