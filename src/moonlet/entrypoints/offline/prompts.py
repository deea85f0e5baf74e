"""From what a script passes to `generate` and `chat` to the engine's requests."""

import copy
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, Required, TypedDict

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.engine import Engine
from moonlet.engine.request import Request
from moonlet.entrypoints.offline.arrays import audio_source, image_source, is_array, video_source
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.markup import alternatives, well_formed
from moonlet.inputs.chat.messages import expect, read_messages, read_tool_choice, read_tools
from moonlet.inputs.prompt import Prompt
from moonlet.models.prompter import Prompter


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None  # by kind: an item, or a list with one for each placeholder
    multi_modal_uuids: object  # not needed, since media are told apart by their content
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str


class TextPrompt(_PromptOptions):
    prompt: Required[str]


class TokensPrompt(_PromptOptions):
    prompt_token_ids: Required[Sequence[int]]


class ChatOptions(TypedDict, total=False):
    """All but the last three are as in the HTTP API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template: str | None  # its source, in place of the model's
    chat_template_content_format: str  # not needed, since each family knows what its template takes
    voice: str  # also speak the answer, in this voice


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
Messages = str | Sequence[Mapping[str, Any]]  # a string is one user message


class Completions:
    """Prompts that no template sees. Their author writes the control tokens, and the placeholders of any media."""

    field = "prompts"

    def __init__(self, engine: Engine) -> None:
        self._engine, self._prompter = engine, engine.prompter

    def has_media(self, prompt: PromptType) -> bool:
        return isinstance(prompt, Mapping) and bool(prompt.get("multi_modal_data"))

    def request(self, prompt: PromptType, params: SamplingParams) -> Request:
        given = prompt_fields(prompt)
        if unknown := given.keys() - {*TextPrompt.__annotations__, *TokensPrompt.__annotations__}:
            raise RequestError("is not supported", min(map(str, unknown)))
        ids = given.get("prompt_token_ids")
        text = expect(given.get("prompt"), str, "prompt") if ids is None else None
        tokens = self._prompter.encode_plain(text) if text is not None else [*map(operator.index, ids)]  # type: ignore[arg-type]
        queues = _queues(given.get("multi_modal_data") or {})
        asked = self._filled(tokens, queues, given.get("mm_processor_kwargs") or {}) if queues else Prompt(tokens)
        return replace(self._engine.request(asked, replace(params), given.get("cache_salt") or ""), n=params.n)

    def text(self, prompt: PromptType, request: Request) -> str | None:
        return prompt_fields(prompt).get("prompt")

    def _filled(self, tokens: list[int], queues: Mapping[str, deque[Any]], options: Mapping[str, Any]) -> Prompt:
        prompter, tokenizer = self._prompter, self._prompter.tokenizer
        self._engine.intake.check_tokens(tokens, "prompt")
        markup = well_formed(tokenizer.decode(tokens))
        if tokenizer.encode(markup) != tokens:
            raise RequestError("with media, the ids must be those that their text is encoded to", "prompt_token_ids")
        pieces = alternatives(prompter.slots.values()).split(markup)
        if stray := alternatives(prompter.pads).search("\n".join(pieces[::2])):
            raise RequestError(f"{stray[0]} stands outside a placeholder; {_placeholders(prompter)}", "prompt")
        kinds = {slot: kind for kind, slot in prompter.slots.items()}
        media = [*self._media([kinds[slot] for slot in pieces[1::2]], queues, options)]
        options = {key: value for key, value in options.items() if not (key == "fps" and isinstance(value, list))}
        conversation = self._engine.intake.resolve(Conversation([Message("user", media)], media_options=options))
        prompter.check_options(conversation.media_options)
        return prompter.filled(markup, conversation)

    def _media(self, kinds: list[str], queues: Mapping[str, deque[Any]], options: Mapping[str, Any]) -> Iterator[Media]:
        """In the order of their placeholders. With `use_audio_in_video`, each video takes the next sound as its own."""
        given = {kind: len(queue) for kind, queue in queues.items()}
        wanted = {kind: kinds.count(kind) for kind in kinds}
        heard = options.get("use_audio_in_video") and given.get("audio", 0) > wanted.get("audio", 0)
        if heard and "video" in wanted:
            wanted["audio"] = wanted.get("audio", 0) + wanted["video"]
        if given != wanted:
            cause = f"has {_counted(given)}, and the prompt has places for {_counted(wanted)}"
            raise RequestError(f"{cause}; {_placeholders(self._prompter)}", "multi_modal_data")
        fps = options.get("fps")
        rates = iter(fps if isinstance(fps, list) else [fps] * len(kinds))  # Qwen's tools give one for each video
        for kind in kinds:
            part = Media(kind, queues[kind][0], f"multi_modal_data.{kind}[{given[kind] - len(queues[kind])}]")
            queues[kind].popleft()
            if kind == "video":
                yield _readable(part, self._prompter, next(rates, None), queues["audio"].popleft() if heard else None)
            else:
                yield _readable(part, self._prompter)


class Chats:
    """Conversations that share their options."""

    field = "conversations"

    def __init__(self, engine: Engine, options: ChatOptions) -> None:
        if unknown := options.keys() - ChatOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; sampling options go in SamplingParams")
        self._engine, self._prompter = engine, with_template(engine.prompter, options.get("chat_template"))
        self._shared = empty_conversation(options)

    def has_media(self, messages: Messages) -> bool:
        return any(replace(self._shared, messages=_read(messages)).media)

    def request(self, messages: Messages, params: SamplingParams) -> Request:
        def readable(message: Message) -> Message:
            if isinstance(message.content, str):
                return message
            parts = [p if isinstance(p, str) else _readable(p, self._prompter, fps) for p in message.content]
            return replace(message, content=parts)

        intake, fps = self._engine.intake, self._shared.media_options.get("fps")
        conversation = intake.resolve(replace(self._shared, messages=[*map(readable, _read(messages))]))
        request = intake.request(self._prompter.prompt(conversation), replace(params), "", "", conversation)
        return replace(request, n=params.n)

    def text(self, messages: Messages, request: Request) -> str:
        return self._prompter.tokenizer.decode(request.prompt.tokens)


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
    )


def with_template(prompter: Prompter, source: str | None) -> Prompter:
    if source:
        (prompter := copy.copy(prompter)).use_template(source)
    return prompter


def _read(messages: Messages) -> list[Message]:
    return read_messages([{"role": "user", "content": messages}] if isinstance(messages, str) else messages)


def prompt_fields(prompt: PromptType) -> Mapping[str, Any]:
    return (
        prompt if isinstance(prompt, Mapping) else {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    )


def _readable(part: Media, prompter: Prompter, fps: object = None, sound: object = None) -> Media:
    try:
        if part.kind == "video":
            source = video_source(part.source, prompter.reader, fps, None if sound is None else audio_source(sound))
        else:
            source = audio_source(part.source) if part.kind == "audio" else image_source(part.source)
    except RequestError as error:
        raise error.at(part.field) from None
    return replace(part, source=source)


def _queues(data: Mapping[str, Any]) -> dict[str, deque[Any]]:
    """The items of each kind that has any."""
    queues = {kind: deque(_items(kind, given)) for kind, given in data.items() if given is not None}
    for chunk in queues.pop("vision_chunk", ()):  # vLLM's name for Kimi-K2.5's pictures
        if not (isinstance(chunk, Mapping) and chunk.get("type") == "image"):
            raise RequestError('must be of type "image"; give videos as `video`', "multi_modal_data.vision_chunk")
        queues.setdefault("image", deque()).append(chunk.get("image"))
    return {kind: queue for kind, queue in queues.items() if queue}


def _items(kind: str, given: Any) -> Sequence[Any]:
    """A list or an array may also be one item: the frames of a video, or the samples of a sound."""
    if is_array(given):
        return given if given.ndim == {"image": 4, "video": 5}.get(kind) else [given]
    if isinstance(given, tuple) and kind == "image":
        return given
    if not isinstance(given, list):
        return [given]
    first = given[0] if given else None
    frame = hasattr(first, "getpixel") or getattr(first, "ndim", 4) < 4
    return [given] if (frame if kind == "video" else isinstance(first, Number)) else given


def _counted(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "nothing"


def _placeholders(prompter: Prompter) -> str:
    named = ", ".join(f"{slot} for {kind}" for kind, slot in prompter.slots.items())
    return f"this model's placeholders are {named}" if named else "this model takes only text"
