"""An inference engine for multimodal mixture-of-experts models.

The names below are the public interface. Everything in the submodules may change.
"""

from typing import TYPE_CHECKING

from moonlet.chat.conversation import ToolCall
from moonlet.chat.events import (
    Audio,
    CallArguments,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Reply,
    Start,
    Text,
    Token,
    Usage,
)
from moonlet.errors import EngineError, LoadError, MoonletError, RequestError
from moonlet.sampling import Logprobs, SamplingParams

if TYPE_CHECKING:
    from moonlet.engine.llm import LLM

__all__ = [
    "LLM",
    "Audio",
    "CallArguments",
    "CallStart",
    "EngineError",
    "Event",
    "Finish",
    "LoadError",
    "Logprobs",
    "MoonletError",
    "Reasoning",
    "Reply",
    "RequestError",
    "SamplingParams",
    "Start",
    "Text",
    "Token",
    "ToolCall",
    "Usage",
]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `moonlet --help` should not pay.
    if name == "LLM":
        from moonlet.engine.llm import LLM

        return LLM
    raise AttributeError(f"module 'moonlet' has no attribute {name!r}")
