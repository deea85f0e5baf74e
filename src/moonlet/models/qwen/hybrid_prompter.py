"""Qwen3.5's prompts. They are Qwen3's and Qwen3-VL's, with a new vocabulary."""

from collections.abc import Mapping
from typing import Any

from moonlet.models.qwen.prompter import QwenPrompter
from moonlet.models.qwen.vl_prompter import Qwen3VlPrompter


class Qwen35Prompter(QwenPrompter):
    # Unlike in Qwen3, a combining mark is part of its word.
    split_pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )

    def makers_sampling(self, thinking: bool) -> Mapping[str, Any]:
        advice = super().makers_sampling(thinking)
        return {**advice, "temperature": 1.0} if thinking else advice


class Qwen35VlPrompter(Qwen35Prompter, Qwen3VlPrompter):
    pass
