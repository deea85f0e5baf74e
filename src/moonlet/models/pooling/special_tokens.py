"""The special tokens that a tokenizer puts around one text or a pair, such as [CLS] and [SEP]."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import tokenizers

from moonlet.weights.checkpoint import Checkpoint

_FIRST = 2**31 - 1  # These two ids stand for the texts, and are in no vocabulary.
_SECOND = 2**31 - 2


class _TokenizerFile(msgspec.Struct):
    post_processor: dict[str, Any] | None = None


class SpecialTokens(NamedTuple):
    opening: Sequence[int] = ()
    closing: Sequence[int] = ()
    pair_opening: Sequence[int] = ()
    pair_middle: Sequence[int] = ()
    pair_closing: Sequence[int] = ()
    # If the second text has token type 1, this many of the middle tokens still have type 0.
    middle_of_first_type: int | None = None

    def are_missing_from(self, tokens: Sequence[int]) -> bool:
        """Returns whether the tokenizer adds any, and `tokens` neither start nor end with them."""
        opens = self.opening and list(tokens[: len(self.opening)]) == list(self.opening)
        closes = self.closing and list(tokens[-len(self.closing) :]) == list(self.closing)
        return bool(self.opening or self.closing) and not (opens or closes)

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> "SpecialTokens":
        """The library has several kinds of post-processor, so this watches what it does to two stand-ins."""
        if tokenizer.post_processor is None:
            return cls()
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": _FIRST, "b": _SECOND}))
        probe.post_processor = tokenizer.post_processor
        single = probe.encode("a").ids
        pair = probe.encode("a", "b")
        text = single.index(_FIRST)
        first = pair.ids.index(_FIRST)
        second = pair.ids.index(_SECOND)
        return cls(
            opening=single[:text],
            closing=single[text + 1 :],
            pair_opening=pair.ids[:first],
            pair_middle=pair.ids[first + 1 : second],
            pair_closing=pair.ids[second + 1 :],
            middle_of_first_type=pair.type_ids[first + 1 : second].count(0) if pair.type_ids[second] else None,
        )

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "SpecialTokens":
        """Reads only the post-processor out of a tokenizer.json that is known to be valid."""
        if not checkpoint.has("tokenizer.json"):
            return cls()
        file = msgspec.json.decode(checkpoint.text("tokenizer.json"), type=_TokenizerFile)
        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        return cls.of(tokenizers.Tokenizer.from_str(json.dumps({"model": model, **msgspec.structs.asdict(file)})))
