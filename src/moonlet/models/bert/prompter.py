"""Loads the tokenizer of a BERT or a RoBERTa."""

import tokenizers

from moonlet.common.errors import LoadError
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.models.pooling.tokenizer import EncoderTokenizer
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import JsonConfig


class _WordPieceConfig(JsonConfig):
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True


class BertPrompter(Prompter):
    def load_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        if checkpoint.has("tokenizer.json"):
            text = checkpoint.text("tokenizer.json")
            try:
                return EncoderTokenizer(tokenizers.Tokenizer.from_str(text))
            except Exception as error:  # The library raises nothing more specific.
                raise LoadError(f"tokenizer.json cannot be read ({error}); download it again.") from None
        if checkpoint.has("vocab.txt"):
            return EncoderTokenizer(_word_piece(checkpoint))
        raise LoadError(f"{checkpoint.name} has neither tokenizer.json nor vocab.txt.")


def _word_piece(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    config = checkpoint.parse(_WordPieceConfig, "tokenizer_config.json")
    words = checkpoint.text("vocab.txt").removesuffix("\n").split("\n")
    try:
        built = tokenizers.BertWordPieceTokenizer(
            {word: id for id, word in enumerate(words)},
            handle_chinese_chars=config.tokenize_chinese_chars,
            strip_accents=config.strip_accents,
            lowercase=config.do_lower_case,
        )
    except TypeError as error:  # [CLS] or [SEP] is missing
        raise LoadError(f"{checkpoint.describe('vocab.txt')} is not a BERT vocabulary ({error}).") from None
    return tokenizers.Tokenizer.from_str(built.to_str())
