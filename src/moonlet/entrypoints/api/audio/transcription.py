"""How a model that hears is asked for a recording's words, by the audio routes and by Realtime alike.

The instructions are worded as in Qwen3-Omni's model card.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.api.dialects.fields import finite
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.events import Event, Reply, Text, Token
from moonlet.inputs.chat.tokenizer import Tokenizer

_LANGUAGE_NAMES = {  # those that Qwen3-Omni is said to hear
    "ar": "Arabic",
    "de": "German",
    "en": "English",
    "es": "Spanish",
    "fr": "French",
    "id": "Indonesian",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "ms": "Malay",
    "nl": "Dutch",
    "pt": "Portuguese",
    "ru": "Russian",
    "th": "Thai",
    "tr": "Turkish",
    "ur": "Urdu",
    "vi": "Vietnamese",
    "yue": "Cantonese",
    "zh": "Chinese",
}
# Together these are far more than anyone says.
_BASE_TOKENS = 64
_TOKENS_PER_SECOND = 20

Languages = Annotated[list[str], Field(max_length=256)]
Keywords = Annotated[list[str], Field(max_length=4096)]


@dataclass(frozen=True)
class Hints:
    """What the client has said about a recording."""

    languages: Sequence[str] = ()  # codes of those that may be spoken. Empty ones are skipped
    keywords: Sequence[str] = ()
    context: str = ""

    @property
    def language_names(self) -> list[str]:
        return list(dict.fromkeys(language_name(code) for code in self.languages if code))


def language_name(code: str) -> str:
    """Return the English name for a code such as `pt` or `pt-BR`, or the code itself if it is not known."""
    return _LANGUAGE_NAMES.get(code.lower().replace("_", "-").partition("-")[0], code)


def conversation(audio: Media, hints: Hints, translate_to: str | None = None) -> Conversation:
    """`translate_to` is the name of a language."""
    names = hints.language_names
    all_known = all(name in _LANGUAGE_NAMES.values() for name in names)
    spoken = f"{' or '.join(names)} " if names and all_known else ""
    if translate_to:
        text = f"Listen to the provided {spoken}speech and produce a translation in {translate_to} text."
    elif names == ["Chinese"]:
        text = "请将这段中文语音转换为纯文本。"
    else:
        text = f"Transcribe the {spoken}audio into text."
    if not all_known:
        text += f" Its language code is {' or '.join(code for code in hints.languages if code)}."
    if hints.keywords:
        text += f" Keywords: {', '.join(hints.keywords)}."
    if hints.context:
        text += f" Context: {hints.context}"
    return Conversation([Message("user", [audio, text])])


def with_token_limit(params: SamplingParams, seconds: float) -> SamplingParams:
    """Limit the reply by the audio's length, unless the client has. A model that loops would fill its context."""
    if params.max_tokens is not None:
        return params
    # Thinking would use up the limit, so there is none unless the client has asked for some.
    thinking_tokens = params.thinking_token_budget or 0
    max_tokens = _BASE_TOKENS + round(_TOKENS_PER_SECOND * seconds) + max(0, thinking_tokens)
    return replace(params, max_tokens=max(max_tokens, params.min_tokens), thinking_token_budget=thinking_tokens)


def token_usage(replies: Sequence[Reply]) -> Json:
    input_tokens = sum(reply.usage.prompt_tokens for reply in replies)
    output_tokens = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "type": "tokens",
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }


def logprobs(tokenizer: Tokenizer, events: Iterable[Event]) -> list[Json]:
    return [
        {
            "token": tokenizer.decode([event.id]),
            "logprob": finite(event.logprobs.value),
            "bytes": list(tokenizer.bytes_of(event.id)),
        }
        for event in events
        if isinstance(event, Token) and event.logprobs
    ]


class TextDeltas:
    """Makes the fields of a stream's delta events."""

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs
        self._unsent_logprobs: list[Json] = []  # of tokens that have completed no text yet

    def of(self, events: Sequence[Event]) -> Json | None:
        """Return None if the events hold no text."""
        if self._with_logprobs:
            self._unsent_logprobs += logprobs(self._tokenizer, events)
        text = "".join(event.text for event in events if isinstance(event, Text))
        if not text:
            return None
        if not self._with_logprobs:
            return {"delta": text}
        fields = {"delta": text, "logprobs": self._unsent_logprobs}
        self._unsent_logprobs = []
        return fields
