"""An inference engine for multimodal mixture-of-experts models.

The names below are the public interface, with `moonlet.sampling_params` and `moonlet.ray`. All else may change.
"""

import importlib
from typing import TYPE_CHECKING

from moonlet.common.errors import EngineError, LoadError, MoonletError, RequestError
from moonlet.common.pooling import PoolingParams
from moonlet.common.sampling import Logprobs, RequestOutputKind, SamplingParams, StructuredOutputsParams
from moonlet.inputs.chat.conversation import ToolCall
from moonlet.inputs.chat.events import (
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

if TYPE_CHECKING:
    from moonlet.entrypoints.offline.adapters import LoRARequest
    from moonlet.entrypoints.offline.arguments import AsyncEngineArgs, EngineArgs
    from moonlet.entrypoints.offline.async_llm import AsyncLLM, AsyncLLMEngine
    from moonlet.entrypoints.offline.llm import LLM
    from moonlet.entrypoints.offline.outputs import CompletionOutput, RequestOutput
    from moonlet.entrypoints.offline.pooling import PoolingRequestOutput
    from moonlet.entrypoints.offline.prompts import TextPrompt, TokensPrompt

# These are imported on first use, because importing torch takes seconds, which `moonlet --help` should not pay.
_LAZY = {
    "adapters": ("LoRARequest",),
    "arguments": ("AsyncEngineArgs", "EngineArgs"),
    "async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "llm": ("LLM",),
    "outputs": ("CompletionOutput", "RequestOutput"),
    "pooling": ("PoolingRequestOutput",),
    "prompts": ("TextPrompt", "TokensPrompt"),
}

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "Audio",
    "CallArguments",
    "CallStart",
    "CompletionOutput",
    "EngineArgs",
    "EngineError",
    "Event",
    "Finish",
    "LoRARequest",
    "LoadError",
    "Logprobs",
    "MoonletError",
    "PoolingParams",
    "PoolingRequestOutput",
    "Reasoning",
    "Reply",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "Start",
    "StructuredOutputsParams",
    "Text",
    "TextPrompt",
    "Token",
    "TokensPrompt",
    "ToolCall",
    "Usage",
]


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"moonlet.entrypoints.offline.{module}"), name)
    raise AttributeError(f"module 'moonlet' has no attribute {name!r}")
