"""How models mark reasoning and tool calls in their output. The names are vLLM's parser names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    padded: bool = False  # newlines next to the markers are layout, not text


@dataclass(frozen=True)
class TaggedCalls:
    """section, then for each call: call, `functions.NAME:N`, arguments, the JSON, end_call; then end_section."""

    section: str
    call: str
    arguments: str
    end_call: str
    end_section: str

    @property
    def openers(self) -> tuple[str, ...]:
        return self.section, self.call


@dataclass(frozen=True)
class JsonCalls:
    """An opener, then `{"name": ..., "arguments": ...}` and the closer; or, with no closer, a list of those."""

    openers: tuple[str, ...]
    closer: str | None = None


@dataclass(frozen=True)
class Markers:
    thinking: Thinking | None = None
    calls: TaggedCalls | JsonCalls | None = None


THINKING = {
    "kimi": Thinking("◁think▷", "◁/think▷"),
    "kimi_k2": Thinking("<think>", "</think>"),
    "qwen3": Thinking("<think>", "</think>", padded=True),
}

CALLS: dict[str, TaggedCalls | JsonCalls] = {
    "granite": JsonCalls(("<|tool_call|>", "<tool_call>")),
    "hermes": JsonCalls(("<tool_call>",), "</tool_call>"),
    "kimi_k2": TaggedCalls(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
}
