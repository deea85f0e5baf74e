"""Finds a checkpoint's formats of reasoning and of tool calls, and the parser that goes with them.

The architecture does not tell: DeepSeek's distilled models and many fine-tunes bring formats of their own.
"""

from collections.abc import Container

from moonlet.common.errors import LoadError
from moonlet.inputs.chat import harmony, xtml
from moonlet.inputs.chat.markers import CALLS, THINKING, Calls, HarmonyCalls, Markers, Thinking, XtmlCalls
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.tokenizer import Tokenizer


def markers_of(template: str, control: Container[str]) -> Markers:
    """`control` has the names of the vocabulary's control tokens."""
    if harmony.CHANNEL in template and all(name in control for name in harmony.TOKENS):
        return Markers(THINKING["openai_gptoss"], CALLS["openai"])
    return Markers(_thinking_of(template), _calls_of(template, control))


def parser_type(markers: Markers) -> type[Parser]:
    if markers.thinking == THINKING["kimi_k3"] or isinstance(markers.calls, XtmlCalls):
        return xtml.XtmlParser
    is_harmony = markers.thinking == THINKING["openai_gptoss"] or isinstance(markers.calls, HarmonyCalls)
    return harmony.HarmonyParser if is_harmony else Parser


def check_markers(markers: Markers, tokenizer: Tokenizer) -> None:
    """Raises for a format that the operator has named, and that the vocabulary cannot write."""
    parser = parser_type(markers)
    if parser is xtml.XtmlParser and not all(name in tokenizer.control for name in xtml.TOKENS):
        raise LoadError("The parser kimi_k3 needs Kimi-K3's tokens, which this model lacks.")
    if parser is xtml.XtmlParser and markers != Markers(THINKING["kimi_k3"], CALLS["kimi_k3"]):
        raise LoadError("The parser kimi_k3 reads both reasoning and tool calls, so it cannot be paired with another.")
    if parser is harmony.HarmonyParser and not all(name in tokenizer.control for name in harmony.TOKENS):
        raise LoadError("The parsers openai and openai_gptoss need gpt-oss's tokens, which this model lacks.")


def _thinking_of(template: str) -> Thinking | None:
    if "[THINK]" in template:
        return THINKING["mistral"]
    if "think>" not in template:
        return None
    return THINKING["glm45" if "<arg_key>" in template else "deepseek_r1"]


def _calls_of(template: str, control: Container[str]) -> Calls | None:
    if "<｜tool▁call▁begin｜>" in template:
        return CALLS["deepseek_v3" if "```json" in template else "deepseek_v31"]
    signs = {"<arg_key>": "glm45", "<function=": "qwen3_coder", "[TOOL_CALLS]": "mistral", "<tool_call>": "hermes"}
    for sign, name in signs.items():
        if sign in template:
            return CALLS[name]
    if '"parameters"' in template and "<|python_tag|>" in control:
        return CALLS["llama3_json"]
    return None
