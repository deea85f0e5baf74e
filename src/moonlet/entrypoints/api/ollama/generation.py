"""Reads Ollama's /api/chat and /api/generate."""

import asyncio
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError, prompt_too_long
from moonlet.common.sampling import SamplingParams
from moonlet.engine.engine import Engine
from moonlet.engine.intake import truncated_prompt
from moonlet.engine.request import Request
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported, parse, with_fields
from moonlet.entrypoints.api.dialects.object_count import check_object_count
from moonlet.entrypoints.api.dialects.prompt_fields import PromptFields
from moonlet.entrypoints.api.dialects.tools import ToolChoice
from moonlet.entrypoints.api.dialects.truncation import truncated
from moonlet.entrypoints.api.ollama.fields import NDJSON, OllamaOptions, OllamaRunRequest
from moonlet.entrypoints.api.ollama.output import OllamaTranslator
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation, Media, Message, ToolCall
from moonlet.inputs.chat.messages import compact, inline, read_tools
from moonlet.inputs.prompt import Prompt
from moonlet.weights.other_apps.ollama import find_ollama_model

_ROLES = ("system", "user", "assistant", "tool")
# A Modelfile's other parameters are for Ollama's own runner. Its `num_ctx` gives way to --max-model-len.
_MODELFILE_OPTIONS = (
    "num_predict",
    "seed",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "stop",
)


class OllamaFunctionCall(ApiObject):
    name: str
    arguments: Json = {}
    index: Harmless = None


class OllamaToolCall(ApiObject):
    function: OllamaFunctionCall
    id: str = ""
    type: Harmless = None


class OllamaMessage(ApiObject):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = []
    tool_calls: list[OllamaToolCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaTextRequest(OllamaRunRequest, PromptFields):
    stream: bool = True
    format: Any = None
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    truncate: bool = False  # Ollama's default is to cut, and here a conversation is cut only on request
    cache_salt: str = ""

    shift: Annotated[Any, Unsupported("a reply ends when the context is full")] = None


class OllamaChatRequest(OllamaTextRequest):
    messages: list[Any] = []
    tools: list[Any] = []

    @property
    def is_empty(self) -> bool:
        return not self.messages


class OllamaGenerateRequest(OllamaTextRequest):
    prompt: str = ""
    system: str = ""
    images: list[str] = []
    suffix: str = ""
    raw: bool = False
    context: list[int] = []

    template: Annotated[Any, Unsupported("a client's template is never run; send a raw prompt")] = None
    width: Annotated[Any, Unsupported("this server makes no images")] = None
    height: Annotated[Any, Unsupported("this server makes no images")] = None
    steps: Annotated[Any, Unsupported("this server makes no images")] = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps beside the weights of a model that it has downloaded. Other models have none of it."""

    system: str = ""
    messages: Sequence[Json] = ()
    options: Json = field(default_factory=dict)


_modelfiles: weakref.WeakKeyDictionary[Engine, Modelfile] = weakref.WeakKeyDictionary()


def read_modelfile(model: str) -> Modelfile:
    stored = find_ollama_model(model)
    if stored is None:
        return Modelfile()
    options = {name: value for name, value in stored.parameters.items() if name in _MODELFILE_OPTIONS}
    return Modelfile(stored.system, stored.messages, options)


async def chat(service: Service, request: OllamaChatRequest) -> Response:
    modelfile = await _modelfile(service.engine)
    options, params = _options_and_params(request, modelfile)

    def prepare() -> list[Request]:
        check_object_count(service, [*request.messages, *request.tools], "messages")
        messages = _read_messages(request.messages)
        opening = _opening(modelfile, "" if messages[0].role == "system" else modelfile.system)
        tools = read_tools([_with_type_lists(tool) for tool in request.tools])
        conversation = _conversation(service, request, [*opening, *messages], tools)
        if request.truncate:
            length = _context_length(service, options)
            conversation = replace(conversation, answer_format=params.structured_outputs)
            conversation = truncated(
                conversation, lambda each: len(service.prompt(each).tokens), length, params.max_tokens
            )
        return [
            _within_context(service, service.request(conversation, params, request.cache_salt), options, "messages")
        ]

    translator = OllamaTranslator(service, request.model, is_chat=True)
    return await service.respond(prepare, translator, request.stream, media_type=NDJSON)


async def generate(service: Service, request: OllamaGenerateRequest) -> Response:
    for name in ("system", "context", "images", "think"):
        if getattr(request, name) and (request.raw or request.suffix):
            raise RequestError("cannot be combined with raw or with a suffix", name)
    if request.raw and request.suffix:
        raise RequestError("cannot be combined with raw", "suffix")
    if request.truncate and not request.raw:
        raise RequestError("works only with raw, or in /api/chat, where whole turns can be dropped", "truncate")
    if request.context and request.images:
        raise RequestError("cannot be combined with images; use /api/chat", "context")
    modelfile = await _modelfile(service.engine)
    options, params = _options_and_params(request, modelfile)

    def prepare() -> list[Request]:
        if request.suffix:
            prepared = service.gap_request(request.prompt, request.suffix, params, cache_salt=request.cache_salt)
            return [_within_context(service, prepared, options, "prompt")]
        if request.raw:
            prompt = Prompt(service.encode_plain(request.prompt, add_special_tokens=True))
            if request.truncate:
                prompt = truncated_prompt(
                    prompt, replace(params, truncate_prompt_tokens=-1), _context_length(service, options)
                )
            prepared = service.request(prompt, params, request.cache_salt)
            return [_within_context(service, prepared, options, "prompt")]

        if request.context:  # the earlier turns already hold the Modelfile's opening
            opening = _opening(Modelfile(), request.system)
        else:
            opening = _opening(modelfile, request.system or modelfile.system)
        question = Message("user", _content(request.prompt, request.images, "images"))
        conversation = _conversation(service, request, [*opening, question], [])
        prepared = service.request(conversation, params, request.cache_salt)
        if request.context:
            service.engine.intake.check_tokens(request.context, "context")
            prepared = replace(prepared, prompt=Prompt([*request.context, *prepared.prompt.tokens]))
        return [_within_context(service, prepared, options, "prompt")]

    gives_context = not (request.raw or request.suffix or request.images)
    translator = OllamaTranslator(service, request.model, is_chat=False, gives_context=gives_context)
    return await service.respond(prepare, translator, request.stream, media_type=NDJSON)


async def _modelfile(engine: Engine) -> Modelfile:
    if engine not in _modelfiles:
        _modelfiles[engine] = await asyncio.to_thread(read_modelfile, engine.settings.model.model)
    return _modelfiles[engine]


def _options_and_params(request: OllamaTextRequest, modelfile: Modelfile) -> tuple[OllamaOptions, SamplingParams]:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    given = {name: value for name, value in request.options.items() if value is not None}
    options = parse(OllamaOptions, modelfile.options | given, "options")
    return options, options.sampling(request.format, request.top_logprobs if request.logprobs else None)


def _opening(modelfile: Modelfile, system: str) -> list[Message]:
    instructions = [Message("system", system)] if system else []
    return instructions + _read_messages(list(modelfile.messages))


def _conversation(
    service: Service, request: OllamaTextRequest, messages: list[Message], tools: list[Json]
) -> Conversation:
    """As in Ollama, a reply continues a last message that is the assistant's."""
    if request.think and not service.engine.capabilities["reasoning"]:
        raise RequestError("this model does not support thinking", "think")
    if isinstance(request.think, bool):
        request.enable_thinking = request.think
    effort = request.think if isinstance(request.think, str) else None
    last = messages[-1]
    continues = last.role == "assistant" and bool(last.content) and not last.tool_calls
    return request.build_conversation(messages, tools, ToolChoice(), effort=effort, continues=continues)


def _context_length(service: Service, options: OllamaOptions) -> int:
    served = service.engine.memory.context_length
    return min(served, options.num_ctx or served)


def _within_context(service: Service, request: Request, options: OllamaOptions, field: str) -> Request:
    """`num_ctx` bounds the prompt and the reply together. Ollama would cut a longer prompt, and here it is refused."""
    length = _context_length(service, options)
    tokens = len(request.prompt.tokens)
    if tokens >= length:
        cause = " for options.num_ctx" if length == options.num_ctx else ""
        raise prompt_too_long(length, f"{tokens} tokens, which is too many{cause}", field, tokens=tokens)
    max_tokens = min(request.params.max_tokens or length, length - tokens)
    return replace(request, params=replace(request.params, max_tokens=max_tokens))


def _read_messages(given: list[Any]) -> list[Message]:
    messages = []
    for each, place in with_fields(given, "messages"):
        message = parse(OllamaMessage, each, place)
        if message.role.lower() not in _ROLES:
            raise RequestError(f"must be one of {', '.join(_ROLES)}", f"{place}.role")
        calls = [
            ToolCall(call.id, call.function.name, json.dumps(call.function.arguments, ensure_ascii=False))
            for call in message.tool_calls
        ]
        messages.append(
            Message(
                role=message.role.lower(),
                content=_content(message.content, message.images, f"{place}.images"),
                name=message.tool_name,
                reasoning=message.thinking or None,
                tool_calls=calls,
                tool_call_id=message.tool_call_id,
            )
        )
    return messages


def _content(text: str, images: list[str], place: str) -> str | Sequence[str | Media]:
    """Ollama puts a message's images before its text."""
    parts: list[str | Media] = [Media("image", inline(data), each) for data, each in with_fields(images, place)]
    return compact([*parts, text] if text else parts)


def _with_type_lists(tool: Any) -> Any:
    """Ollama's Python client writes the types of a parameter like `int | str` as the one string "integer, string"."""
    try:
        for schema in tool["function"]["parameters"]["properties"].values():
            if isinstance(schema, dict) and isinstance(schema.get("type"), str) and "," in schema["type"]:
                schema["type"] = sorted(name.strip() for name in schema["type"].split(","))
    except (TypeError, KeyError, AttributeError):
        pass  # it has no parameters, or `read_tools` says what is wrong with it
    return tool
