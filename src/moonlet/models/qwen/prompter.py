"""Qwen3's prompts, on which those of the models that see and hear build."""

from collections.abc import Mapping
from typing import Any

from moonlet.inputs.chat.markers import CALLS, THINKING, Markers
from moonlet.inputs.chat.tokenizer import JsonTokenizer, Tokenizer
from moonlet.models.processor_files import added_tokens
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint


class QwenPrompter(TemplatePrompter):
    end_tokens = ("<|im_end|>", "<|endoftext|>")
    splits_reasoning = True
    markers = Markers(THINKING["qwen3"], CALLS["hermes"])
    # How text is split before BPE. Only tokenizer.json holds it, which some checkpoints lack.
    split_pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )

    def load_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        if checkpoint.has("tokenizer.json"):
            return super().load_tokenizer(checkpoint)
        vocabulary = checkpoint.text("vocab.json")
        merges = checkpoint.text("merges.txt")
        return JsonTokenizer.from_merges(vocabulary, merges, self.split_pattern, added_tokens(checkpoint))

    def makers_sampling(self, thinking: bool) -> Mapping[str, Any]:
        if thinking:
            return {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
        return {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
