"""How a model that hears is asked for a recording's words. The wordings are those of Qwen3-Omni's model card."""

from collections.abc import Sequence
from dataclasses import replace

from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.events import Reply

LANGUAGES = {  # those that it is said to hear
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
_SPARE_TOKENS, _TOKENS_PER_SECOND = 64, 20  # far more than anyone says


def language_name(code: str) -> str | None:
    return LANGUAGES.get(code.lower().replace("_", "-").partition("-")[0])


def question(audio: Media, language: str = "", context: str = "", translate: bool = False) -> Conversation:
    name = language_name(language)
    spoken = f"{name} " if name else ""
    if translate:
        text = f"Listen to the provided {spoken}speech and produce a translation in English text."
    else:
        text = "请将这段中文语音转换为纯文本。" if name == "Chinese" else f"Transcribe the {spoken}audio into text."
    if language and not name:
        text += f" Its language code is {language}."
    if context:
        text += f" Context: {context}"
    return Conversation([Message("user", [audio, text])])


def bounded(params: SamplingParams, seconds: float) -> SamplingParams:
    """A model that falls into a loop would otherwise fill its context before the next piece is heard."""
    if params.max_tokens is not None:
        return params
    return replace(params, max_tokens=_SPARE_TOKENS + round(_TOKENS_PER_SECOND * seconds), thinking_token_budget=0)


def token_usage(replies: Sequence[Reply]) -> Json:
    read = sum(reply.usage.prompt_tokens for reply in replies)
    written = sum(reply.usage.completion_tokens for reply in replies)
    return {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}
