"""The built-in tools of the Responses API that run on the client: `shell`, `local_shell` and `apply_patch`.

OpenAI's models know these tools. Any other model is shown a function with the tool's type as its name, and its calls
are turned into the tool's own items.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, ValidationError

from moonlet.entrypoints.api.dialects.base import ApiObject
from moonlet.entrypoints.api.dialects.tools import STRING, object_schema
from moonlet.entrypoints.api.transport import Json

_STRINGS = {"type": "array", "items": STRING, "minItems": 1}
_LIMIT = {"type": "integer", "minimum": 1, "maximum": 2**31 - 1}


class ShellAction(ApiObject):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class LocalShellAction(ApiObject):
    type: Literal["exec"] = "exec"
    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    working_directory: str | None = None
    timeout_ms: int | None = None
    user: str | None = None


class PatchOperation(ApiObject):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


@dataclass(frozen=True)
class BuiltInTool:
    description: str
    parameters: Json
    action_key: str  # where a call item keeps what the model asked for
    action: type[ApiObject]

    def read_call(self, arguments: str) -> Json | None:
        """The fields of the call item, or None if the arguments do not fit the tool."""
        try:
            action = self.action.model_validate_json(arguments)
        except ValidationError:
            return None
        if isinstance(action, PatchOperation) and action.type == "delete_file":
            return {self.action_key: action.model_dump(exclude={"diff"})}
        return {self.action_key: action.model_dump()}


def arguments_of(action: ApiObject) -> Json:
    """The arguments that the model wrote for a call item of the history."""
    if isinstance(action, PatchOperation):
        return action.model_dump()
    return action.model_dump(exclude_defaults=True)


BUILT_IN_TOOLS = {
    "shell": BuiltInTool(
        "Runs shell commands on the user's machine, one after another, and returns the output and exit code of each.",
        object_schema({"commands": _STRINGS, "timeout_ms": _LIMIT, "max_output_length": _LIMIT}, "commands"),
        "action",
        ShellAction,
    ),
    "local_shell": BuiltInTool(
        "Runs a program on the user's machine and returns its output. "
        'command holds the program and its arguments, such as ["bash", "-lc", "ls | head"].',
        object_schema(
            {
                "command": _STRINGS,
                "working_directory": STRING,
                "env": {"type": "object", "additionalProperties": STRING},
                "timeout_ms": _LIMIT,
            },
            "command",
        ),
        "action",
        LocalShellAction,
    ),
    "apply_patch": BuiltInTool(
        "Creates, changes or deletes one file. For create_file, diff is the file's text with + before every line. "
        "For update_file, diff has one or more hunks without file headers or line numbers. A hunk starts with a line "
        "@@, and each of its other lines starts with a space (unchanged), - (removed) or + (added). Give about three "
        "unchanged lines around each change. For delete_file, diff is empty.",
        object_schema(
            {
                "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
                "path": STRING,
                "diff": STRING,
            },
            "type",
            "path",
            "diff",
        ),
        "operation",
        PatchOperation,
    ),
}
