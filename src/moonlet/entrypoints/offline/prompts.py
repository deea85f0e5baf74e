"""Turns the prompts that a script passes to `generate` into the engine's requests."""

import operator
from collections import Counter, deque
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
from moonlet.inputs.chat.messages import expect
from moonlet.inputs.prompt import Prompt
from moonlet.models.prompter import Prompter


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None  # for each kind, an item or a list with one for each placeholder
    multi_modal_uuids: object  # these are not needed, because media are told apart by their content
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str


class TextPrompt(_PromptOptions):
    prompt: Required[str]


class TokensPrompt(_PromptOptions):
    prompt_token_ids: Required[Sequence[int]]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt

_PROMPT_FIELDS = {*TextPrompt.__annotations__, *TokensPrompt.__annotations__}
_BATCH_AXES = {"image": 4, "video": 5}  # an array with so many axes holds several items


class PromptReader:
    """Reads prompts that no template sees. Their author writes the control tokens and the placeholders of media."""

    field = "prompts"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._prompter = engine.prompter

    def has_media(self, prompt: PromptType) -> bool:
        return isinstance(prompt, Mapping) and bool(prompt.get("multi_modal_data"))

    def request(self, prompt: PromptType, params: SamplingParams) -> Request:
        salt = checked_salt(_fields(prompt).get("cache_salt"))
        # The copy checks the parameters again, since a script may have changed them.
        return replace(self._engine.request(self.prompt(prompt), replace(params), salt), n=params.n)

    def prompt(self, prompt: PromptType, add_special_tokens: bool = True) -> Prompt:
        fields = _fields(prompt)
        unknown = fields.keys() - _PROMPT_FIELDS
        if unknown:
            raise RequestError("is not supported", min(map(str, unknown)))
        if fields.get("prompt_token_ids") is None:
            tokens = self._engine.encode_plain(expect(fields.get("prompt"), str, "prompt"), add_special_tokens)
        else:
            tokens = [operator.index(token) for token in fields["prompt_token_ids"]]
        items = _items_by_kind(fields.get("multi_modal_data") or {})
        return self._with_media(tokens, items, fields.get("mm_processor_kwargs") or {}) if items else Prompt(tokens)

    def text(self, prompt: PromptType, request: Request) -> str | None:
        return prompt_text(prompt)

    def _with_media(self, tokens: list[int], items: Mapping[str, deque[Any]], options: Mapping[str, Any]) -> Prompt:
        prompter = self._prompter
        self._engine.intake.check_tokens(tokens, "prompt")
        markup = well_formed(prompter.tokenizer.decode(tokens))
        if prompter.tokenizer.encode(markup) != tokens:
            raise RequestError("with media, the ids must be those that their text is encoded to", "prompt_token_ids")
        pieces = alternatives(prompter.slots.values()).split(markup)  # text and placeholders alternate
        stray = alternatives(prompter.pads).search("\n".join(pieces[::2]))
        if stray:
            raise RequestError(f"{stray[0]} stands outside a placeholder; {_placeholders(prompter)}", "prompt")
        kind_of_placeholder = {placeholder: kind for kind, placeholder in prompter.slots.items()}
        media = list(self._media([kind_of_placeholder[piece] for piece in pieces[1::2]], items, options))
        if isinstance(options.get("fps"), list):  # each video has taken its own rate
            options = {key: value for key, value in options.items() if key != "fps"}
        conversation = self._engine.intake.resolve(Conversation([Message("user", media)], media_options=options))
        prompter.check_options(conversation.media_options)
        return prompter.filled(markup, conversation)

    def _media(self, kinds: list[str], items: Mapping[str, deque[Any]], options: Mapping[str, Any]) -> Iterator[Media]:
        """Yields a part for each placeholder. With `use_audio_in_video`, each video takes the next sound as its own."""
        given = Counter({kind: len(queue) for kind, queue in items.items()})
        wanted = Counter(kinds)
        videos_have_sound = options.get("use_audio_in_video") and given["audio"] > wanted["audio"]
        if videos_have_sound and wanted["video"]:
            wanted["audio"] += wanted["video"]
        if given != wanted:
            cause = f"has {_counted(given)}, and the prompt has places for {_counted(wanted)}"
            raise RequestError(f"{cause}; {_placeholders(self._prompter)}", "multi_modal_data")
        fps = options.get("fps")
        rates = iter(fps if isinstance(fps, list) else [fps] * len(kinds))  # Qwen's tools give one for each video
        for kind in kinds:
            index = given[kind] - len(items[kind])
            part = Media(kind, items[kind].popleft(), f"multi_modal_data.{kind}[{index}]")
            if kind == "video":
                sound = items["audio"].popleft() if videos_have_sound else None
                yield with_readable_source(part, next(rates, None), sound)
            else:
                yield with_readable_source(part)


def is_token_id(item: object) -> bool:
    """An element of a flat array or tensor has an empty shape, and a row of token ids does not."""
    return not isinstance(item, Mapping | Sequence) and not getattr(item, "shape", None)


def prompt_text(prompt: PromptType) -> str | None:
    return _fields(prompt).get("prompt")


def checked_salt(cache_salt: object) -> str:
    """A salt such as 0 would otherwise count as none, and share its cache with everyone."""
    if cache_salt is None:
        return ""
    if not isinstance(cache_salt, str):
        raise RequestError("must be a string", "cache_salt")
    return cache_salt


def with_readable_source(part: Media, fps: object = None, sound: object = None) -> Media:
    """Replaces an array or a tensor by a source that the engine reads."""
    try:
        if part.kind == "video":
            source = video_source(part.source, fps, None if sound is None else audio_source(sound))
        elif part.kind == "audio":
            source = audio_source(part.source)
        else:
            source = image_source(part.source)
    except RequestError as error:
        raise error.at(part.field) from None
    return replace(part, source=source)


def _fields(prompt: PromptType) -> Mapping[str, Any]:
    if isinstance(prompt, Mapping):
        return prompt
    return {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": prompt}


def _items_by_kind(data: Mapping[str, Any]) -> dict[str, deque[Any]]:
    """Kinds without items are left out."""
    items = {kind: deque(_as_items(kind, given)) for kind, given in data.items() if given is not None}
    for chunk in items.pop("vision_chunk", ()):  # this is vLLM's name for Kimi-K2.5's pictures
        if not (isinstance(chunk, Mapping) and chunk.get("type") == "image"):
            raise RequestError('must be of type "image"; give videos as `video`', "multi_modal_data.vision_chunk")
        items.setdefault("image", deque()).append(chunk.get("image"))
    return {kind: queue for kind, queue in items.items() if queue}


def _as_items(kind: str, given: Any) -> Sequence[Any]:
    """A list or an array may also be a single item: the frames of a video, or the samples of a sound."""
    if is_array(given):
        return given if given.ndim == _BATCH_AXES.get(kind) else [given]
    if isinstance(given, tuple) and kind == "image":
        return given
    if not isinstance(given, list):
        return [given]
    if not given:
        return []
    if kind == "video":
        is_one_item = hasattr(given[0], "getpixel") or (is_array(given[0]) and given[0].ndim < 4)
    else:
        is_one_item = isinstance(given[0], Number)
    return [given] if is_one_item else given


def _counted(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "nothing"


def _placeholders(prompter: Prompter) -> str:
    named = ", ".join(f"{placeholder} for {kind}" for kind, placeholder in prompter.slots.items())
    return f"this model's placeholders are {named}" if named else "this model takes only text"
