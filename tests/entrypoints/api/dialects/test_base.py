"""Every field of the official SDKs' request types is declared: as honoured, as harmless, or as unsupported.

When a new release of an SDK fails this, decide what the new field does to a reply, and declare it.
"""

from typing import TypedDict, get_args

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from moonlet.entrypoints.api.dialects import anthropic_input, anthropic_tools, responses_input, responses_tools
from moonlet.entrypoints.api.dialects.anthropic import CONTEXT_EDITS, MessagesRequest, ThinkingTurns
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported
from moonlet.entrypoints.api.dialects.chat import ChatRequest
from moonlet.entrypoints.api.dialects.chat_input import LegacyFunction, LegacyFunctionCall
from moonlet.entrypoints.api.dialects.completions import CompletionRequest
from moonlet.entrypoints.api.dialects.output_formats import FORMATS, SchemaFormat
from moonlet.entrypoints.api.dialects.responses import ResponsesRequest
from moonlet.entrypoints.api.dialects.responses_parts import PARTS

# A field that holds plain JSON is read later, by a model, by a table of models for each `type`, or by hand.
# Types that a table lacks are refused. For the readers by hand, these sets list the keys at every depth.
CHAT_MESSAGE_KEYS = {
    *("role", "content", "name", "audio", "id", "refusal", "function_call", "tool_calls", "tool_call_id"),
    *("function", "arguments", "custom", "input", "text", "image_url", "url", "detail", "input_audio", "data"),
    *("file", "file_data"),
    "file_id",  # without `file_data` the part is refused
    *("format", "filename", "prompt_cache_breakpoint", "mode", "ttl"),  # harmless
}
GRAMMAR_KEYS = {"grammar", "syntax", "definition"}
TOOL_CHOICE_KEYS = {"function", "custom", "name", "allowed_tools", "mode", "tools", "server_label"}
ANTHROPIC_TOOLS = dict.fromkeys(["custom", *anthropic_tools.CLIENT_TOOLS], anthropic_tools.AnthropicTool)
READERS = {
    "ChatRequest.messages": CHAT_MESSAGE_KEYS,
    "ChatRequest.tools": {"function", "custom", "name", "description", "parameters", "strict", "format"} | GRAMMAR_KEYS,
    "ChatRequest.tool_choice": TOOL_CHOICE_KEYS,
    "ChatRequest.functions": LegacyFunction,
    "ChatRequest.function_call": LegacyFunctionCall,
    "ChatRequest.response_format": FORMATS,
    "AudioOptions.voice": {"id"},
    "SchemaFormat.json_schema": SchemaFormat,
    "ResponsesRequest.input": responses_input.ITEMS,
    "ResponsesRequest.tools": responses_tools.TOOLS,
    "ResponsesRequest.tool_choice": TOOL_CHOICE_KEYS,
    "TextOptions.format": FORMATS,
    "MessageItem.content": PARTS,
    "ResultItem.output": PARTS,
    "ReasoningItem.content": {"text"},
    "ReasoningItem.summary": {"text"},
    "SearchResultItem.tools": responses_tools.TOOLS,
    "AdditionalToolsItem.tools": responses_tools.TOOLS,
    "ToolNamespace.tools": responses_tools.NAMESPACE_TOOLS,
    "ResponsesCustomTool.format": GRAMMAR_KEYS,
    "MessagesRequest.messages": anthropic_input.AnthropicMessage,
    "MessagesRequest.system": anthropic_input.BLOCKS,
    "MessagesRequest.tools": ANTHROPIC_TOOLS,
    "MessagesRequest.output_format": FORMATS,
    "OutputConfig.format": FORMATS,
    "ContextManagement.edits": CONTEXT_EDITS,
    "ClearThinking.keep": ThinkingTurns,
    "AnthropicMessage.content": anthropic_input.BLOCKS,
    "AnthropicTool.input_schema": {"properties", "required"},
    "BlockSource.content": anthropic_input.PART_BLOCKS,
    "SearchResultBlock.content": anthropic_input.PART_BLOCKS,
    "ToolResultBlock.content": anthropic_input.PART_BLOCKS,
    "ChangedTool.definition": ANTHROPIC_TOOLS,
}
SKIPPED = (anthropic_input.SkippedBlock, responses_input.SkippedItem, responses_tools.SkippedTool)
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
HARMLESS = get_args(Harmless)[1].description


def leaves(annotation):
    inner = get_args(annotation)
    return [leaf for each in inner for leaf in leaves(each)] if inner else [annotation]


def objects_in(annotation):
    return [leaf for leaf in leaves(annotation) if is_typeddict(leaf)]


def types_of(sdk_type):
    return [leaf for leaf in leaves(get_type_hints(sdk_type).get("type")) if isinstance(leaf, str)]


def undeclared(sdk_type, reader, seen):
    """The names of the fields, in `sdk_type` or below it, that `reader` does not know."""
    if (sdk_type, id(reader)) in seen:
        return []
    seen.add((sdk_type, id(reader)))
    hints = {name: hint for name, hint in get_type_hints(sdk_type).items() if name not in {"type", *SENT_AS_HEADERS}}

    if isinstance(reader, set):
        below = [each for hint in hints.values() for each in objects_in(hint)]
        unknown = [f"{sdk_type.__name__}.{name}" for name in hints.keys() - reader]
        return unknown + [name for each in below for name in undeclared(each, reader, seen)]
    if isinstance(reader, dict):
        kinds = [kind if kind in reader else anthropic_tools.tool_family(kind) for kind in types_of(sdk_type)]
        models = [reader[kind] for kind in kinds if kind in reader and reader[kind] not in SKIPPED]
        return [name for model in models for name in undeclared(sdk_type, model, seen)]

    reader.model_rebuild()
    fields = {field.alias or name: field for name, field in reader.model_fields.items()}
    taken = [leaf for leaf in leaves(fields["type"].annotation) if isinstance(leaf, str)] if "type" in fields else []
    if taken and types_of(sdk_type) and not set(taken) & set(types_of(sdk_type)):
        return []  # its type is refused

    unknown = []
    for name, hint in hints.items():
        field = fields.get(name)
        if field is None:
            unknown.append(f"{sdk_type.__name__}.{name}")
        elif field.description != HARMLESS and not any(isinstance(each, Unsupported) for each in field.metadata):
            models = [each for each in leaves(field.annotation) if isinstance(each, type(ApiObject))]
            for inner in objects_in(hint):
                unknown += undeclared(inner, models[0] if models else READERS[f"{reader.__name__}.{name}"], seen)
    return unknown


@pytest.mark.parametrize(
    ("sdk_type", "model"),
    [
        (chat_params.CompletionCreateParamsStreaming, ChatRequest),
        (completion_create_params.CompletionCreateParamsStreaming, CompletionRequest),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
        (input_token_count_params.InputTokenCountParams, ResponsesRequest),
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (message_count_tokens_params.MessageCountTokensParams, MessagesRequest),
        (beta_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (beta_count_params.MessageCountTokensParams, MessagesRequest),
    ],
)
def test_every_field_of_the_sdk_is_declared(sdk_type, model):
    assert undeclared(sdk_type, model, set()) == []


def test_a_field_that_is_not_declared_is_found():
    class Reasoning(TypedDict):
        effort: str
        mood: str

    class Params(TypedDict):
        reasoning: Reasoning
        colour: str

    assert undeclared(Params, ResponsesRequest, set()) == ["Reasoning.mood", "Params.colour"]
