"""What the prompts of all Moonshot's models share: the tokenizer."""

from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.models.processor_files import added_tokens
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint

# How text is split before BPE. It is in no data file of the checkpoints.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def has_kimi_vocabulary(checkpoint: Checkpoint) -> bool:
    """Moonshot publishes no tokenizer.json, but a fine-tune may have one."""
    return not checkpoint.has("tokenizer.json") or '"<|im_middle|>"' in checkpoint.text("tokenizer.json")


class KimiPrompter(Prompter):
    end_tokens = ("<|im_end|>", "[EOS]")  # the config files name only one of the two

    def load_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        from moonlet.inputs.chat.tiktoken import Tiktoken

        saved = checkpoint.json("tokenizer.json")
        if saved:
            return Tiktoken.from_json(saved, _PATTERN, added_tokens(checkpoint, saved))
        return Tiktoken.from_model(checkpoint.text("tiktoken.model"), _PATTERN, added_tokens(checkpoint))
