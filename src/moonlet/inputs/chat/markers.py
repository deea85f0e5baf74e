"""How models mark reasoning and tool calls in their output. The names are vLLM's parser names."""

import json
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    padded: bool = False  # newlines next to the markers are layout, not text
    before: str = ""  # what a `padded` model writes before the opener
    after: str = "\n\n"  # and after the closer


@dataclass(frozen=True)
class TaggedCalls:
    """The calls stand between `section` and `end_section`. Each is `call`, a name, `arguments`, JSON and `end_call`."""

    section: str
    call: str
    arguments: str
    end_call: str
    end_section: str
    numbered: bool = False  # a name is written as `functions.NAME:N`
    fenced: bool = False  # `arguments` follows the word "function"; then come the name and a block of Markdown

    @property
    def openers(self) -> tuple[str, ...]:
        return self.section, self.call


@dataclass(frozen=True)
class OpenedCalls:
    """A call follows one of the openers, and a reader of its own takes it from there."""

    openers: tuple[str, ...]
    closer: str | None = None
    inner_markers: ClassVar[tuple[str, ...]] = ()  # the reader gets these as text, even if they are special tokens

    def bare_openers(self, tool_names: Collection[str]) -> Sequence[str]:
        """The first words of a call that the model may write without an opener."""
        return ()


@dataclass(frozen=True)
class JsonCalls(OpenedCalls):
    """An opener, then `{"name": ..., "arguments": ...}` and the closer; or, with no closer, a list of those."""


@dataclass(frozen=True)
class LlamaCalls(OpenedCalls):
    """One `{"name": ..., "parameters": ...}`, most often without an opener.

    Only the name of one of the tools tells that from an answer in JSON.
    """

    def bare_openers(self, tool_names: Collection[str]) -> Sequence[str]:
        names = [json.dumps(name, ensure_ascii=False) for name in tool_names]
        return [f'{{{kind}"name": {name},' for name in names for kind in ("", '"type": "function", ')]


@dataclass(frozen=True)
class MistralCalls(OpenedCalls):
    """An opener and a list in JSON. In later models each call is an opener, a name, `[ARGS]` and JSON."""

    inner_markers: ClassVar[tuple[str, ...]] = ("[CALL_ID]", "[ARGS]")


@dataclass(frozen=True)
class GlmCalls(OpenedCalls):
    """An opener, a name, each key and each value between markers, and the closer. GLM-4.5 puts them on lines."""

    inner_markers: ClassVar[tuple[str, ...]] = (
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
        "</tool_call>",
    )


@dataclass(frozen=True)
class XmlCalls(OpenedCalls):
    """An opener, `<function=NAME>`, each value on lines of its own in `<parameter=KEY>`, and the closer."""

    bare_opener: ClassVar[str] = "<function="  # Qwen3-Coder often starts a call with this, and no opener

    def bare_openers(self, tool_names: Collection[str]) -> Sequence[str]:
        return (self.bare_opener,)


@dataclass(frozen=True)
class HarmonyCalls:
    """gpt-oss addresses a message to a function. `harmony.py` has the parser and the guide of its whole format."""

    openers: tuple[str, ...] = ("<|channel|>",)


@dataclass(frozen=True)
class XtmlCalls:
    """Kimi-K3 writes a call as nested elements. `xtml.py` has the parser and the guide of its whole format."""

    open: ClassVar[str] = "<|open|>"
    close: ClassVar[str] = "<|close|>"
    separator: ClassVar[str] = "<|sep|>"

    openers: tuple[str, ...] = ("<|open|>tools<|sep|>",)

    @staticmethod
    def attribute(value: str) -> str:
        """Returns the value as it is written between quotes in a tag."""
        return value.replace("&", "&amp;").replace('"', "&quot;")


Calls = TaggedCalls | OpenedCalls | HarmonyCalls | XtmlCalls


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
    "glm45": Thinking("<think>", "</think>", padded=True, before="\n", after=""),
    "kimi": Thinking("◁think▷", "◁/think▷"),
    "kimi_k2": Thinking("<think>", "</think>"),
    "kimi_k3": Thinking("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "openai_gptoss": Thinking("<|channel|>analysis<|message|>", "<|end|>"),
    "qwen3": Thinking("<think>", "</think>", padded=True),
}

_DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)

CALLS: dict[str, Calls] = {
    "deepseek_v3": TaggedCalls(*_DEEPSEEK, fenced=True),
    "deepseek_v31": TaggedCalls(*_DEEPSEEK),
    "glm45": GlmCalls(("<tool_call>",), "</tool_call>"),
    "glm47": GlmCalls(("<tool_call>",), "</tool_call>"),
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
    "kimi_k3": XtmlCalls(),
    "llama3_json": LlamaCalls(("<|python_tag|>",)),
    "mistral": MistralCalls(("[TOOL_CALLS]",)),
    "openai": HarmonyCalls(),
    "qwen3_coder": XmlCalls(("<tool_call>",), "</tool_call>"),
}
