"""How models mark reasoning and tool calls in their output. The names are vLLM's parser names."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    padded: bool = False  # newlines next to the markers are layout, not text


@dataclass(frozen=True)
class TaggedCalls:
    """The calls stand between `section` and `end_section`. Each is `call`, a name, `arguments`, JSON and `end_call`."""

    section: str
    call: str
    arguments: str
    end_call: str
    end_section: str
    numbered: bool = False  # a name is written as `functions.NAME:N`

    @property
    def openers(self) -> tuple[str, ...]:
        return self.section, self.call


@dataclass(frozen=True)
class JsonCalls:
    """An opener, then `{"name": ..., "arguments": ...}` and the closer; or, with no closer, a list of those."""

    openers: tuple[str, ...]
    closer: str | None = None


@dataclass(frozen=True)
class XmlCalls:
    """An opener, `<function=NAME>`, each value on lines of its own in `<parameter=KEY>`, and the closer."""

    openers: tuple[str, ...]
    closer: str
    bare_opener: ClassVar[str] = "<function="  # Qwen3-Coder often starts a call with this, and no opener


Calls = TaggedCalls | JsonCalls | XmlCalls


@dataclass(frozen=True)
class Markers:
    thinking: Thinking | None = None
    calls: Calls | None = None

    def among(self, tokens: Container[str]) -> "Markers":
        """Keeps only the markers that a vocabulary has tokens for."""
        return Markers(
            self.thinking if self.thinking and self.thinking.open in tokens else None,
            self.calls if self.calls and self.calls.openers[0] in tokens else None,
        )


THINKING = {
    "deepseek_r1": Thinking("<think>", "</think>", padded=True),
    "kimi": Thinking("◁think▷", "◁/think▷"),
    "kimi_k2": Thinking("<think>", "</think>"),
    "qwen3": Thinking("<think>", "</think>", padded=True),
}

CALLS: dict[str, Calls] = {
    "deepseek_v31": TaggedCalls(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "granite": JsonCalls(("<|tool_call|>", "<tool_call>")),
    "hermes": JsonCalls(("<tool_call>",), "</tool_call>"),
    "kimi_k2": TaggedCalls(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        numbered=True,
    ),
    "qwen3_coder": XmlCalls(("<tool_call>",), "</tool_call>"),
}
