"""Clients that were written for OpenAI name its models and voices. Those names stand for the server's own."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator

from moonlet.common.errors import RequestError

_OPENAI_MODEL_PREFIXES = ("gpt-", "tts-", "whisper-")
_OPENAI_VOICES = {  # by the voice of Qwen3-Omni that is most like them
    "chelsie": ("alloy", "coral", "marin", "nova", "sage", "shimmer"),
    "ethan": ("ash", "cedar", "echo", "onyx"),
    "aiden": ("ballad", "fable", "verse"),
}
_STAND_INS = {openai_voice: voice for voice, names in _OPENAI_VOICES.items() for openai_voice in names}


def is_openai_name(model: str) -> bool:
    return model.startswith(_OPENAI_MODEL_PREFIXES)


def _voice_name(voice: object) -> object:
    """OpenAI takes a voice as its name or as `{"id": name}`."""
    return voice.get("id") if isinstance(voice, dict) else voice


VoiceName = Annotated[str, BeforeValidator(_voice_name)]


def stand_in(name: str, voices: Sequence[str]) -> str:
    """Return the model's voice for one of OpenAI's, and any other name as it is. `voices` has the default first."""
    if not voices or name.lower() in voices or name.lower() not in _STAND_INS:
        return name
    similar = _STAND_INS[name.lower()]
    return similar if similar in voices else voices[0]


def resolve_voice(name: str, voices: Sequence[str], field: str) -> str:
    """Return the model's voice for this name, which is the default if the name is empty."""
    if not voices:
        raise RequestError("this model cannot speak, or the server was started with --no-speech", field)
    voice = stand_in(name, voices).lower() or voices[0]
    if voice not in voices:
        raise RequestError(f"there is no voice {name[:40]!r}; this model has {', '.join(voices)}", field)
    return voice
