"""Reads the messages and content blocks of Anthropic's Messages API."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.anthropic_tools import AnthropicToolset
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported, parse, parse_by_type, with_fields
from moonlet.entrypoints.api.dialects.replay import unpack_reasoning
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Media, Message, ToolCall
from moonlet.inputs.chat.messages import compact, expect, inline, is_reasoning, reasoning_text

Part = str | Media

_NO_CITATIONS = Unsupported("replies cite nothing", {}, {"enabled": False}, {"enabled": None})
_NO_TOOLSETS = Unsupported("toolsets are not supported")
_ALWAYS_RESIZED = Unsupported("a large image is always scaled down", {}, {"oversized_image": "downsize"})


class AnthropicMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: Any = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Harmless = None  # it holds only an effort, and the models have one level of that
    tool_calls: Annotated[Any, Unsupported("on this route, a call is a tool_use block")] = None


class ContentBlock(ApiObject):
    cache_control: Harmless = None


class TextBlock(ContentBlock):
    text: str
    citations: Harmless = None  # of an earlier reply, whose text is complete without them


class BlockSource(ApiObject):
    type: Literal["base64", "url", "text", "content"] = "base64"
    data: str | None = None
    url: str | None = None
    content: Any = None
    media_type: Harmless = None  # a file's own bytes tell its format


class ImageBlock(ContentBlock):
    source: BlockSource
    transformations: Annotated[Any, _ALWAYS_RESIZED] = None


class DocumentBlock(ContentBlock):
    source: BlockSource
    title: str = ""
    context: str = ""
    citations: Annotated[Any, _NO_CITATIONS] = None


class SearchResultBlock(ContentBlock):
    content: Any
    title: str = ""
    source: str = ""
    citations: Annotated[Any, _NO_CITATIONS] = None


class ToolReferenceBlock(ContentBlock):
    tool_name: str


class ThinkingBlock(ContentBlock):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(ContentBlock):
    id: str
    name: str
    input: Any = {}
    caller: Harmless = None
    toolset_name: Annotated[Any, _NO_TOOLSETS] = None


class ToolResultBlock(ContentBlock):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    toolset_name: Annotated[Any, _NO_TOOLSETS] = None


class ChangedTool(ApiObject):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Json | None = None


class ToolChangeBlock(ContentBlock):
    type: str
    tool: ChangedTool


class SkippedBlock(ContentBlock):
    """Another vendor's encrypted reasoning, or the trace of a tool that is skipped. Neither can be shown to a model."""


# These blocks become text or media, wherever they stand.
PART_BLOCKS: dict[str, type[ContentBlock]] = {
    "text": TextBlock,
    "image": ImageBlock,
    "document": DocumentBlock,
    "search_result": SearchResultBlock,
    "tool_reference": ToolReferenceBlock,
}
BLOCKS: dict[str, type[ContentBlock]] = {
    **PART_BLOCKS,
    "thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
    "tool_addition": ToolChangeBlock,
    "tool_removal": ToolChangeBlock,
    "redacted_thinking": SkippedBlock,
    "server_tool_use": SkippedBlock,
    "web_search_tool_result": SkippedBlock,
    "advisor_tool_result": SkippedBlock,
    "tool_search_tool_result": SkippedBlock,
}


def read_history(system: str | list[Any], messages: list[Any], tools: AnthropicToolset) -> list[Message]:
    """The blocks that load, add or remove a tool change `tools`."""
    reader = _BlockReader(tools)
    turns = [(parse(AnthropicMessage, message, field), field) for message, field in with_fields(messages, "messages")]
    last_user_turn = max((index for index, (turn, _) in enumerate(turns) if turn.role == "user"), default=-1)

    history = reader.turn("system", system, "system")
    for index, (turn, field) in enumerate(turns):
        is_cleared = turn.clear_at == "next_user_message" and index < last_user_turn
        if turn.role == "system" and (is_cleared or turn.content is None):
            continue
        history += reader.turn(turn.role, turn.content, f"{field}.content")
    return [message for message in history if message.content or message.role != "system"]


class _BlockReader:
    def __init__(self, tools: AnthropicToolset) -> None:
        self._tools = tools

    def turn(self, role: str, content: object, field: str) -> list[Message]:
        """Tool results become messages of their own. They come first, because they must follow their calls."""
        if isinstance(content, str):
            return [Message(role, content)]
        results: list[Message] = []
        parts: list[Part] = []
        calls: list[ToolCall] = []
        thoughts: list[str] = []
        for given, block_field in with_fields(content, field):
            if is_reasoning(given) and given["type"] not in BLOCKS:  # a proxy may keep another API's spelling
                given = {"type": "thinking", "thinking": reasoning_text(given, block_field)}
            match block := parse_by_type(BLOCKS, given, block_field, "blocks"):
                case ThinkingBlock() | ToolUseBlock() if role != "assistant":
                    raise RequestError("only the assistant's messages can hold this block", block_field)
                case ThinkingBlock():
                    thoughts.append(block.thinking or unpack_reasoning(block.signature))
                case ToolUseBlock():
                    self._tools.load(block.name)
                    calls.append(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
                case ToolResultBlock():
                    results.append(self._result(block, block_field))
                case ToolChangeBlock():
                    self._change_tools(block, block_field)
                case _:
                    parts += self._parts(block, block_field)

        texts = [part for part in parts if isinstance(part, str)]
        if role == "system" and texts == parts:
            parts = ["\n\n".join(texts)]
        reasoning = "".join(thoughts) or None
        if results and not (parts or calls or reasoning):
            return results
        return [*results, Message(role, compact(parts), reasoning=reasoning, tool_calls=calls)]

    def _result(self, block: ToolResultBlock, field: str) -> Message:
        parts = self._content(block.content, f"{field}.content")
        if block.is_error or block.status == "failed":
            # Templates have no place for the flag, so it is put in words.
            if parts and isinstance(parts[0], str):
                parts[0] = f"Error: {parts[0]}".rstrip()
            else:
                parts.insert(0, "Error:")
        return Message("tool", compact(parts), tool_call_id=block.tool_use_id)

    def _change_tools(self, block: ToolChangeBlock, field: str) -> None:
        if block.type == "tool_removal":
            self._tools.remove(block.tool.name)
        elif block.tool.type == "tool_reference":
            self._tools.restore(block.tool.name)
        else:
            self._tools.define(block.tool.definition, f"{field}.tool.definition")

    def _content(self, content: object, field: str) -> list[Part]:
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []
        for given, block_field in with_fields(content, field):
            parts += self._parts(parse_by_type(PART_BLOCKS, given, block_field, "blocks"), block_field)
        return parts

    def _parts(self, block: ContentBlock, field: str) -> list[Part]:
        match block:
            case TextBlock():
                return [block.text]
            case ToolReferenceBlock():
                self._tools.load(block.tool_name)
                return [block.tool_name]
            case ImageBlock():
                return self._source("image", block.source, field)
            case DocumentBlock():
                return [*_heading(Title=block.title, Context=block.context), *self._source("file", block.source, field)]
            case SearchResultBlock():
                passages = self._passages(block.content, f"{field}.content")
                return [*_heading(Title=block.title, Source=block.source), *passages]
        return []

    def _source(self, kind: str, source: BlockSource, field: str) -> list[Part]:
        if source.type == "content":
            return self._passages(source.content, f"{field}.source.content")
        if source.type == "url":
            return [Media(kind, expect(source.url, str, f"{field}.source.url"), field)]
        data = expect(source.data, str, f"{field}.source.data")
        return [data if source.type == "text" else Media(kind, inline(data), field)]

    def _passages(self, content: object, field: str) -> list[Part]:
        """Each passage ends its line, because most templates join parts with nothing between them."""
        return [f"{part}\n" if isinstance(part, str) else part for part in self._content(content, field)]


def _heading(**labels: str) -> Sequence[str]:
    lines = "".join(f"{label}: {text}\n" for label, text in labels.items() if text)
    return [lines] if lines else []
