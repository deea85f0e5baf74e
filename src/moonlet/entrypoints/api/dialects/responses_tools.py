"""Reads the tools of OpenAI's Responses API."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, parse_by_type, with_fields
from moonlet.entrypoints.api.dialects.responses_builtins import BUILT_IN_TOOLS
from moonlet.entrypoints.api.dialects.tools import (
    STRING,
    AllowedCallers,
    ToolName,
    custom_tool,
    flat_name,
    function_tool,
    object_schema,
    paragraphs,
    warn_of_skipped_tool,
)
from moonlet.entrypoints.api.transport import Json

# These run on OpenAI's servers. Codex offers them unasked, so an error would stop it altogether.
SKIPPED_TOOLS = (
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "image_generation",
)
# A `tool_choice` names these by their type alone.
NAMED_BY_TYPE = (*BUILT_IN_TOOLS, "tool_search")


class NamedTool(ApiObject):
    name: ToolName
    description: str | None = None
    defer_loading: bool = False
    allowed_callers: AllowedCallers = ["direct"]
    is_async: Annotated[Harmless, Field(alias="async")] = None  # it lets the model go on without the result


class ResponsesFunction(NamedTool):
    parameters: Json | None = None
    strict: bool = False
    output_schema: Json | None = None


class ResponsesCustomTool(NamedTool):
    format: Json | None = None


class ToolNamespace(ApiObject):
    name: ToolName
    description: str = ""
    tools: list[Any] = []


class ShellSkill(ApiObject):
    name: str
    description: str
    path: str


class ShellEnvironment(ApiObject):
    type: Literal["local"]  # a container would run on OpenAI's servers
    skills: list[ShellSkill] = []


class BuiltInDeclaration(ApiObject):
    type: str
    environment: ShellEnvironment | None = None
    allowed_callers: AllowedCallers = ["direct"]


class ToolSearch(ApiObject):
    execution: Literal["server", "client"] = "server"
    description: str = "Searches for more tools, which can then be called."
    parameters: Json = object_schema({"query": STRING}, "query")


class SkippedTool(ApiObject):
    type: str


NAMESPACE_TOOLS: dict[str, type[ApiObject]] = {"function": ResponsesFunction, "custom": ResponsesCustomTool}
TOOLS: dict[str, type[ApiObject]] = {
    **NAMESPACE_TOOLS,
    "namespace": ToolNamespace,
    "tool_search": ToolSearch,
    **dict.fromkeys(BUILT_IN_TOOLS, BuiltInDeclaration),
    **dict.fromkeys(SKIPPED_TOOLS, SkippedTool),
}


@dataclass(frozen=True)
class DeclaredTool:
    type: str  # function, custom, or one of `NAMED_BY_TYPE`
    name: str
    function: Json  # what the model is shown
    namespace: str | None = None
    deferred: bool = False


class ResponsesToolset:
    """The tools of one request, by the names that the model sees. Items of its input can add more."""

    def __init__(self) -> None:
        self.by_name: dict[str, DeclaredTool] = {}

    def add(self, tools: object, field: str, loaded: bool = False) -> list[str]:
        """Returns their names. `loaded` says that a search has found them, so that they are no longer deferred."""
        added: dict[str, DeclaredTool] = {}
        for given, tool_field in with_fields(tools, field):
            for tool in _read_tool(given, tool_field):
                name = flat_name(tool.name, tool.namespace)
                if name in added:
                    raise RequestError(f"another tool has the name {name[:80]!r}", tool_field)
                added[name] = replace(tool, deferred=False) if loaded else tool
        self.by_name |= added
        return list(added)

    def functions(self, chosen: Collection[str | None]) -> list[Json]:
        """Deferred tools are left out only if the client can search for them, and they have not been `chosen`."""
        search = self.by_name.get("tool_search")
        can_search = search is not None and search.type == "tool_search"
        return [
            tool.function for name, tool in self.by_name.items() if not (can_search and tool.deferred) or name in chosen
        ]


def _read_tool(given: object, field: str) -> list[DeclaredTool]:
    match tool := parse_by_type(TOOLS, given, field, "tools"):
        case NamedTool():
            return [_named_tool(tool, field)]
        case ToolNamespace():
            return _namespace_tools(tool, field)
        case BuiltInDeclaration():
            return [_built_in_tool(tool)]
        case ToolSearch(execution="client"):
            function = function_tool("tool_search", tool.description, tool.parameters)
            return [DeclaredTool("tool_search", "tool_search", function)]
        case SkippedTool():
            warn_of_skipped_tool(tool.type)
    return []  # a search on the server is not needed, because the model is then shown all of the tools


def _namespace_tools(namespace: ToolNamespace, field: str) -> list[DeclaredTool]:
    """The namespace's description can be long, so only its first tool has it."""
    tools: list[DeclaredTool] = []
    for given, tool_field in with_fields(namespace.tools, f"{field}.tools"):
        tool = parse_by_type(NAMESPACE_TOOLS, given, tool_field, "tools")
        assert isinstance(tool, NamedTool)
        if namespace.description and not tools:
            about = f"About all {flat_name('*', namespace.name)} tools: {namespace.description}"
            tool.description = paragraphs(tool.description, about)
        tools.append(_named_tool(tool, tool_field, namespace.name))
    return tools


def _named_tool(tool: NamedTool, field: str, namespace: str | None = None) -> DeclaredTool:
    name = flat_name(tool.name, namespace)
    if isinstance(tool, ResponsesCustomTool):
        function = custom_tool(name, tool.description, tool.format, field)
        return DeclaredTool("custom", tool.name, function, namespace, tool.defer_loading)

    assert isinstance(tool, ResponsesFunction)
    description = tool.description
    if tool.output_schema:
        schema = json.dumps(tool.output_schema, ensure_ascii=False)
        description = paragraphs(description, f"The result follows this JSON schema: {schema}")
    function = function_tool(name, description, tool.parameters, tool.strict)
    return DeclaredTool("function", tool.name, function, namespace, tool.defer_loading)


def _built_in_tool(declaration: BuiltInDeclaration) -> DeclaredTool:
    tool = BUILT_IN_TOOLS[declaration.type]
    skills = declaration.environment.skills if declaration.environment else []
    notes = [f"The skill {skill.name} is described in {skill.path}: {skill.description}" for skill in skills]
    function = function_tool(declaration.type, paragraphs(tool.description, *notes), tool.parameters)
    return DeclaredTool(declaration.type, declaration.type, function)
