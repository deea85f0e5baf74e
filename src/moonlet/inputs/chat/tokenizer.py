"""Byte-level BPE tokenizers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import tokenizers

from moonlet.common.errors import LoadError
from moonlet.inputs.chat.markup import alternatives, unescape

AddedTokens = Mapping[int, Mapping[str, Any]]  # by id, each with its `content` and whether it is `special`


def is_control(name: str, special: bool) -> bool:
    """Markers such as <think> are not flagged special, since replies must keep them. Other added tokens are words."""
    return special or bool(re.fullmatch(r"<.+>|\[.+\]", name))


class Tokenizer(ABC):
    """Control tokens are those that ordinary text never encodes to. Special ones are also left out of replies."""

    opening: Sequence[int] = ()  # what goes before a plain prompt, such as a BOS token

    def __init__(self, control: Mapping[str, int], special: Collection[int]) -> None:
        self.control = control
        self.special = frozenset(special)
        self._bytes = {id: name.encode() for name, id in control.items()}  # other tokens join as they are met
        self._split = alternatives(control).split

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Encodes to ordinary tokens only, whatever the text spells."""

    def encode_verbatim(self, text: str) -> list[int]:
        """Like `encode_text`, but without normalizing, so that the tokens spell exactly this text."""
        return self.encode_text(text)

    @abstractmethod
    def _ordinary_bytes(self, token: int) -> bytes: ...

    def encode(self, markup: str) -> list[int]:
        """Encodes text in which the names of control tokens mean those tokens, unless they were escaped."""
        tokens = []
        for index, piece in enumerate(self._split(markup)):
            if index % 2:  # `split` puts the names between the pieces of text
                tokens.append(self.control[piece])
            elif piece:
                tokens += self.encode_text(unescape(piece))
        return tokens

    def bytes_of(self, token: int) -> bytes:
        """The bytes may be only part of a character. They are empty for the unused ids that pad a vocabulary."""
        if token not in self._bytes:
            self._bytes[token] = self._ordinary_bytes(token)
        return self._bytes[token]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")


class JsonTokenizer(Tokenizer):
    """A tokenizer that the `tokenizers` library runs."""

    @classmethod
    def from_json(cls, text: str) -> "JsonTokenizer":
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise LoadError(f"tokenizer.json cannot be read ({error}); download it again.") from None
        if "ByteLevel" not in repr(tokenizer.decoder):
            raise LoadError("tokenizer.json is not a byte-level tokenizer, the only kind that moonlet reads.")
        return cls(tokenizer)

    @classmethod
    def from_merges(cls, vocabulary: str, merges: str, pattern: str, added: AddedTokens) -> "JsonTokenizer":
        """Builds one from `vocab.json` and `merges.txt`. It normalizes text to NFC and splits it at `pattern`."""
        try:
            # A merge may begin with "#", and the version line is optional.
            lines = [line for line in merges.split("\n") if line and not line.startswith("#version")]
            pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
            ids = json.loads(vocabulary) | {entry["content"]: id for id, entry in added.items()}
            tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs))
        except Exception as error:
            raise LoadError(f"vocab.json and merges.txt cannot be read ({error}); download them again.") from None
        steps = tokenizers.pre_tokenizers
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.pre_tokenizer = steps.Sequence(
            [
                steps.Split(tokenizers.Regex(pattern), "isolated"),
                steps.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(e["content"], special=e.get("special", False), normalized=False)
                for e in added.values()
            ]
        )
        return cls(tokenizer)

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        self._words = {id: token.content for id, token in added.items()}
        control = {token.content: id for id, token in added.items() if is_control(token.content, token.special)}
        super().__init__(control, [id for id, token in added.items() if token.special])
        self._tokenizer.add_special_tokens(list(control))
        self._tokenizer.encode_special_tokens = True  # that is, as ordinary text
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.opening = self._tokenizer.encode("").ids

    def encode_text(self, text: str) -> list[int]:
        # The batch form lets go of the GIL, so a long prompt does not hold up the engine's thread.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_verbatim(self, text: str) -> list[int]:
        pieces = self._tokenizer.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for piece, _ in pieces for token in self._tokenizer.model.tokenize(piece)]

    def _ordinary_bytes(self, token: int) -> bytes:
        if token in self._words:
            return str(self._words[token]).encode()
        return spelled_bytes(self._tokenizer.id_to_token(token) or "")


def spelled_bytes(spelling: str) -> bytes:
    """The bytes of an entry in a byte-level vocabulary."""
    return spelling.translate(_byte_of()).encode("latin-1")


@cache
def _byte_of() -> dict[int, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the others as characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return dict(enumerate(others, 256))
