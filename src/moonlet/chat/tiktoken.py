"""A `tiktoken.model`: one line for each ordinary token, with its bytes in base64 and its rank."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import tiktoken

from moonlet.chat.tokenizer import Tokenizer
from moonlet.errors import LoadError

_RESERVED = 256  # control ids after the ordinary ones

# The regex engine gives up on very long input. Moonshot's tokenizer cuts text at these lengths, and
# the cuts decide token borders, so ours are the same.
_SLICE, _RUN = 400_000, 25_000


class Tiktoken(Tokenizer):
    def __init__(self, model: str, pattern: str, added: Mapping[str, Mapping[str, Any]]) -> None:
        """`added` is `added_tokens_decoder` of tokenizer_config.json. Its ids have gaps, which must stay."""
        try:
            pairs = (line.split() for line in model.splitlines() if line.strip())
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except ValueError:
            raise LoadError("tiktoken.model is not a list of tokens and ranks; download it again.") from None
        self._encoding = tiktoken.Encoding("checkpoint", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        self._count = len(ranks)

        entries = {id: {"content": f"<|reserved_token_{id}|>"} for id in range(len(ranks), len(ranks) + _RESERVED)}
        entries |= {int(id): dict(entry) for id, entry in added.items()}
        special = [id for id, entry in entries.items() if entry.get("special", True)]
        super().__init__({entry["content"]: id for id, entry in entries.items()}, special)

    def encode_text(self, text: str) -> list[int]:
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        return [
            token for part in slices for piece in _cut_runs(part) for token in self._encoding.encode_ordinary(piece)
        ]

    def _ordinary_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token) if 0 <= token < self._count else b""


def _cut_runs(text: str) -> list[str]:
    if len(text) <= _RUN:
        return [text]
    cuts = [cut for run in re.finditer(r"\s+|\S+", text) for cut in range(run.start() + _RUN, run.end(), _RUN)]
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
