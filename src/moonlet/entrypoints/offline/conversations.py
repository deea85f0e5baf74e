"""Turns the conversations that a script passes to `chat` into the engine's requests."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, get_args

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.config.requests import ContentFormat
from moonlet.engine.engine import Engine
from moonlet.engine.request import Request
from moonlet.entrypoints.offline.prompts import checked_salt, with_readable_source
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.messages import read_messages, read_tool_choice, read_tools
from moonlet.models.prompter import Prompter

Messages = str | Sequence[Mapping[str, Any]]  # a string is one user message


class ChatOptions(TypedDict, total=False):
    """All but the last three mean what they do in the HTTP API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool
    cache_salt: str | None
    chat_template: str | None  # the source of a template to use instead of the model's
    chat_template_content_format: ContentFormat  # as the flag of this name
    voice: str  # also speak the answer, in this voice


class ConversationReader:
    """Reads conversations that share their options."""

    field = "conversations"

    def __init__(self, engine: Engine, options: ChatOptions) -> None:
        engine.require("generate")
        check_chat_options(options)
        self._engine = engine
        self._prompter = with_template(engine.prompter, options.get("chat_template"))
        self._shared = empty_conversation(options)
        self._cache_salt = checked_salt(options.get("cache_salt"))

    def has_media(self, messages: Messages) -> bool:
        return any(replace(self._shared, messages=_read(messages)).media)

    def request(self, messages: Messages, params: SamplingParams) -> Request:
        intake = self._engine.intake
        readable = [self._with_readable_media(message) for message in _read(messages)]
        conversation = intake.resolve(replace(self._shared, messages=readable, answer_format=params.structured_outputs))
        prompt = self._prompter.prompt(conversation)
        # The copy checks the parameters again, since a script may have changed them.
        request = intake.request(prompt, replace(params), self._cache_salt, "", conversation)
        return replace(request, n=params.n)

    def text(self, messages: Messages, request: Request) -> str:
        return self._prompter.tokenizer.decode(request.prompt.tokens)

    def _with_readable_media(self, message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        fps = self._shared.media_options.get("fps")
        parts = [part if isinstance(part, str) else with_readable_source(part, fps) for part in message.content]
        return replace(message, content=parts)


def check_chat_options(options: ChatOptions) -> None:
    unknown = options.keys() - ChatOptions.__optional_keys__
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; sampling options go in SamplingParams")
    if options.get("chat_template_content_format") not in (None, *get_args(ContentFormat)):
        raise RequestError('must be "auto", "string" or "openai"', "chat_template_content_format")


def empty_conversation(options: ChatOptions) -> Conversation:
    continued = options.get("continue_final_message", False)
    if continued and options.get("add_generation_prompt"):
        raise RequestError("cannot be combined with add_generation_prompt", "continue_final_message")
    return Conversation(
        (),
        read_tools(options.get("tools")),
        *read_tool_choice(options.get("tool_choice")),
        add_generation_prompt=options.get("add_generation_prompt", not continued),
        continue_final_message=continued,
        template_variables=options.get("chat_template_kwargs") or {},
        media_options=options.get("mm_processor_kwargs") or {},
        voice=options.get("voice"),
        content_format=options.get("chat_template_content_format") or "auto",
    )


def with_template(prompter: Prompter, source: str | None) -> Prompter:
    """The engine's own prompter is left as it is."""
    if source:
        prompter = copy.copy(prompter)
        prompter.use_template(source)
    return prompter


def _read(messages: Messages) -> list[Message]:
    return read_messages([{"role": "user", "content": messages}] if isinstance(messages, str) else messages)
