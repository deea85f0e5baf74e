"""The encoders' tokenizers. They are WordPiece or SentencePiece, so their tokens do not spell a text's bytes."""

from collections.abc import Iterable, Sequence

import tokenizers

from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.models.pooling.special_tokens import SpecialTokens


class EncoderTokenizer(Tokenizer):
    """An encoder's input has no roles to forge, so a name such as [SEP] in a text is that token, as in training."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = tokenizer.get_added_tokens_decoder()
        control = {token.content: id for id, token in added.items() if token.special}
        super().__init__(control, control.values())
        self._tokenizer = tokenizer
        self.special_tokens = SpecialTokens.of(tokenizer)

    def encode_text(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def name_of(self, token: int) -> str:
        """Returns the entry of the vocabulary, such as "##ing". It is empty for an id that has none."""
        return str(self._tokenizer.id_to_token(token) or "")

    def _ordinary_bytes(self, token: int) -> bytes:
        return self.decode([token]).encode()
