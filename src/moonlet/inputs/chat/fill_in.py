"""Fill in the middle: a code model writes the text that belongs between a prefix and a suffix."""

from collections.abc import Mapping
from typing import NamedTuple

from moonlet.common.errors import RequestError

# The tokens that stand before the prefix, before the suffix and before the middle.
_PREFIX_FIRST: list[tuple[str, ...]] = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
]
_SUFFIX_FIRST = "[SUFFIX]", "[PREFIX]"  # Mistral's Codestral then simply goes on with the prefix.
# A model that was trained on whole repositories may end the middle by starting the next file.
_ENDINGS = "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|repo_name|>", "<filename>"


class FillFormat(NamedTuple):
    layout: str  # a format string with `prefix` and `suffix`
    stop_token_ids: list[int]


def fill_format(control: Mapping[str, int]) -> FillFormat:
    """Recognizes the format by the control tokens of the vocabulary."""
    layouts = {names: "{}{{prefix}}{}{{suffix}}{}".format(*names) for names in _PREFIX_FIRST}
    layouts[_SUFFIX_FIRST] = "{}{{suffix}}{}{{prefix}}".format(*_SUFFIX_FIRST)
    for names, layout in layouts.items():
        if all(name in control for name in names):
            return FillFormat(layout, [control[name] for name in (*names, *_ENDINGS) if name in control])
    raise RequestError("this model's vocabulary has no tokens for filling in the middle", "suffix")
