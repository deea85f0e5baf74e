"""Clients that were written for OpenAI name its models and voices. Those names stand for the server's own."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from moonlet.common.errors import RequestError

_MODEL_PREFIXES = ("gpt-", "tts-", "whisper-")
_LIKENESSES = {
    "chelsie": ("alloy", "coral", "marin", "nova", "sage", "shimmer"),
    "ethan": ("ash", "cedar", "echo", "onyx"),
    "aiden": ("ballad", "fable", "verse"),
}
_STAND_INS = {name: own for own, names in _LIKENESSES.items() for name in names}


def unless_openais(model: str | None) -> str | None:
    return None if model and model.startswith(_MODEL_PREFIXES) else model


AnyModel = Annotated[str | None, AfterValidator(unless_openais)]
VoiceName = Annotated[str, BeforeValidator(lambda voice: voice.get("id") if isinstance(voice, dict) else voice)]


def stand_in(name: str, voices: Sequence[str]) -> str:
    """The model's voice for one of OpenAI's. Any other name is left as it is. `voices` has the default first."""
    if name.lower() in voices or not (voices and (like := _STAND_INS.get(name.lower()))):
        return name
    return like if like in voices else voices[0]


def own_voice(name: str, voices: Sequence[str], field: str) -> str:
    if not voices:
        raise RequestError("this model cannot speak, or the server was started with --no-speech", field)
    if (voice := stand_in(name, voices).lower() or voices[0]) not in voices:
        raise RequestError(f"there is no voice {name[:40]!r}; this model has {', '.join(voices)}", field)
    return voice
