"""Tokenizers that rank their tokens, as Kimi's do, and have no list of merges."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import tiktoken

from moonlet.common.errors import LoadError
from moonlet.inputs.chat.tokenizer import AddedTokens, Tokenizer, is_control, spelled_bytes

_RESERVED = 256  # control ids after the ordinary ones

# The regex engine gives up on very long input. Moonshot's tokenizer cuts text at these lengths, and
# the cuts decide token borders, so ours are the same.
_MAX_SLICE = 400_000
_MAX_RUN = 25_000  # of characters that are all whitespace, or all not


class Tiktoken(Tokenizer):
    @classmethod
    def from_model(cls, model: str, pattern: str, added: AddedTokens) -> "Tiktoken":
        """Reads `tiktoken.model`, which has one line for each ordinary token, with its bytes in base64 and its rank."""
        try:
            pairs = (line.split() for line in model.splitlines() if line.strip())
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except ValueError:
            raise LoadError("tiktoken.model is not a list of tokens and ranks; download it again.") from None
        return cls(ranks, pattern, added)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], pattern: str, added: AddedTokens) -> "Tiktoken":
        """Reads the `tokenizer.json` that `transformers` converts it to. That file has another model's pattern."""
        try:
            ranks = {spelled_bytes(token): rank for token, rank in saved["model"]["vocab"].items() if rank not in added}
        except (AttributeError, LookupError, UnicodeError):
            raise LoadError("tokenizer.json does not hold a byte-level vocabulary; download it again.") from None
        return cls(ranks, pattern, added)

    def __init__(self, ranks: dict[bytes, int], pattern: str, added: AddedTokens) -> None:
        """The ids of `added` have gaps, which must stay."""
        reserved = {id: {"content": f"<|reserved_token_{id}|>"} for id in range(len(ranks), len(ranks) + _RESERVED)}
        entries = [(id, entry["content"], entry.get("special", True)) for id, entry in {**reserved, **added}.items()]
        control = {name: id for id, name, special in entries if is_control(name, special)}
        words = {name: id for id, name, _ in entries if name not in control}
        super().__init__(control, [id for id, _, special in entries if special])
        self._encoding = tiktoken.Encoding("checkpoint", pat_str=pattern, mergeable_ranks=ranks, special_tokens=words)
        self._ordinary = {*ranks.values(), *words.values()}

    def encode_text(self, text: str) -> list[int]:
        tokens = []
        for start in range(0, len(text), _MAX_SLICE):
            for piece in _cut_runs(text[start : start + _MAX_SLICE]):
                tokens += self._encoding.encode(piece, allowed_special="all")
        return tokens

    def _ordinary_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token) if token in self._ordinary else b""


def _cut_runs(text: str) -> list[str]:
    if len(text) <= _MAX_RUN:
        return [text]
    cuts: list[int] = []
    for run in re.finditer(r"\s+|\S+", text):
        cuts += range(run.start() + _MAX_RUN, run.end(), _MAX_RUN)
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
