"""Turns text into tokens, and each token into its bytes."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import tokenizers

from moonlet.common.errors import LoadError
from moonlet.inputs.chat.markup import TOKEN_BORDER, alternatives, unescape

AddedTokens = Mapping[int, Mapping[str, Any]]  # by id, each with its `content` and whether it is `special`

# Gemma's vocabulary adds these tags, so that a web page takes fewer tokens.
_HTML_TAG = re.compile(
    r"</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|su[bp]|table"
    r"|t[dhr]|tbody|tfoot|thead|u|ul)>"
)
_LONGEST_MATCH = 32  # in bytes
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece falls back on these for a character that it lacks


def is_control(name: str, special: bool) -> bool:
    """Markers such as <think> are not flagged special, since replies must keep them. Other added tokens are words."""
    return special or bool(re.fullmatch(r"<.+>|\[.+\]", name) and not _HTML_TAG.fullmatch(name))


class Tokenizer(ABC):
    """Control tokens are those that ordinary text never encodes to. Special ones are also left out of replies."""

    opening: Sequence[int] = ()  # what goes before a plain prompt, such as a BOS token
    adds_prefix_space = False  # it puts a space before a text, which is no part of the text

    def __init__(self, control: Mapping[str, int], special: Collection[int]) -> None:
        self.control = control
        self.special = frozenset(special)
        self._bytes = {id: name.encode() for name, id in control.items()}  # other tokens join as they are met
        self._plain_texts = dict.fromkeys([*control.values(), *special], "")
        self._split = alternatives(control).split

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Encodes to ordinary tokens only, whatever the text spells. The text may continue another."""

    def encode_verbatim(self, text: str) -> list[int]:
        """Like `encode_text`, but without normalizing, so that the tokens spell exactly this text."""
        return self.encode_text(text)

    @abstractmethod
    def _ordinary_bytes(self, token: int) -> bytes: ...

    def encode(self, markup: str) -> list[int]:
        """Encodes text in which the names of control tokens mean those tokens, unless they were escaped."""
        pieces = self._split(markup)  # Text and names alternate.
        tokens = []
        for index, piece in enumerate(pieces):
            if index % 2:
                tokens.append(self.control[piece])
            elif piece:
                before = pieces[index - 1] if index else None
                after = pieces[index + 1] if index + 1 < len(pieces) else None
                for text in piece.split(TOKEN_BORDER):
                    tokens += self._encode_between(unescape(text), before, after)
        return tokens

    def encode_output(self, markup: str) -> list[int]:
        """Like `encode`, for what is forced into a reply: the tokens spell exactly this."""
        tokens = []
        for index, piece in enumerate(self._split(markup)):
            tokens += [self.control[piece]] if index % 2 else self.encode_verbatim(piece)
        return tokens

    def _encode_between(self, text: str, before: str | None, after: str | None) -> list[int]:
        """Encodes the text between two control tokens of a prompt. None stands for the prompt's start or end."""
        return self.encode_text(text)

    def bytes_of(self, token: int) -> bytes:
        """The bytes may be only part of a character. They are empty for the unused ids that pad a vocabulary."""
        if token not in self._bytes:
            self._bytes[token] = self._ordinary_bytes(token)
        return self._bytes[token]

    def plain_text(self, token: int) -> str:
        """The token's text. It is empty for a control token, and for one that is not whole characters."""
        if token not in self._plain_texts:
            try:
                self._plain_texts[token] = self.bytes_of(token).decode()
            except UnicodeDecodeError:
                self._plain_texts[token] = ""
        return self._plain_texts[token]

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
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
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
        self._strip_before = {token.content for token in added.values() if token.lstrip}
        self._strip_after = {token.content for token in added.values() if token.rstrip}
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._has_byte_tokens = "ByteFallback" in repr(tokenizer.decoder)
        self._has_word_endings = "BPEDecoder" in repr(tokenizer.decoder)

        self.adds_prefix_space = b"".join(map(self.bytes_of, self._encode("a"))).startswith(b" ")
        # The library tells the start of a prompt from text after a token. This one stands in for a control token.
        self._stand_in = uuid.uuid4().hex if self.adds_prefix_space else ""
        if self._stand_in:
            self._tokenizer.add_tokens([tokenizers.AddedToken(self._stand_in, normalized=False)])
            self._bytes[self._encode(self._stand_in)[0]] = b""

    def encode_text(self, text: str) -> list[int]:
        return self.encode_verbatim(text) if self.adds_prefix_space else self._encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        text = super().decode(tokens)
        return text.removeprefix(" ") if self.adds_prefix_space and not self._is_byte_level else text

    def _encode_between(self, text: str, before: str | None, after: str | None) -> list[int]:
        if before in self._strip_after:
            text = text.lstrip()
        if after in self._strip_before:
            text = text.rstrip()
        if before and self._stand_in:
            return self._encode(self._stand_in + text)[1:]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        # The batch form lets go of the GIL, so a long prompt does not hold up the engine's thread.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        # A SentencePiece model has control tokens among its own pieces, and so may find one in a user's text.
        spelled = {token for token in self._control_ids.intersection(ids) if self.bytes_of(token).decode() in text}
        if not spelled:
            return ids
        return [each for id in ids for each in (self._longest_matches(self.bytes_of(id)) if id in spelled else [id])]

    def encode_verbatim(self, text: str) -> list[int]:
        if self._is_byte_level:
            pieces = [piece for piece, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(text)]
        else:
            pieces = [text.replace(" ", "▁")]
        tokens = [token.id for piece in pieces for token in self._tokenizer.model.tokenize(piece)]
        data = text.encode()
        if b"".join(map(self.bytes_of, tokens)) == data and self._control_ids.isdisjoint(tokens):
            return tokens
        return self._longest_matches(data)

    def _longest_matches(self, data: bytes) -> list[int]:
        """Spells what the model's own algorithm would change. A byte that no token starts with is left out."""
        tokens = []
        start = 0
        while start < len(data):
            prefixes = (data[start:stop] for stop in range(min(len(data), start + _LONGEST_MATCH), start, -1))
            match = next((prefix for prefix in prefixes if prefix in self._token_by_bytes), None)
            if match:
                tokens.append(self._token_by_bytes[match])
            start += len(match) if match else 1
        return tokens

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        return frozenset(self.control.values())

    @cached_property
    def _token_by_bytes(self) -> dict[bytes, int]:
        """Byte tokens come first in a vocabulary, so a character's own token takes the place of its byte's."""
        ordinary = (token for token in range(self._tokenizer.get_vocab_size()) if token not in self._control_ids)
        return {self.bytes_of(token): token for token in ordinary}

    def _ordinary_bytes(self, token: int) -> bytes:
        if self._is_byte_level and token in self._words:
            return str(self._words[token]).encode()
        spelling = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level or not spelling:
            return spelled_bytes(spelling)
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        decoder = self._tokenizer.decoder
        if decoder is None:
            return f" {spelling}".encode()  # The library then joins tokens with spaces.
        # A decoder treats the first or the last token of a text apart, so this one gets a neighbour.
        if self._has_word_endings:
            return str(decoder.decode([spelling, "a"])).removesuffix("a").encode()
        return str(decoder.decode(["a", spelling])).removeprefix("a").encode()


def spelled_bytes(spelling: str) -> bytes:
    """The bytes of an entry in a byte-level vocabulary."""
    return spelling.translate(_byte_of()).encode("latin-1")


@cache
def _byte_of() -> dict[int, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the others as characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return dict(enumerate(others, 256))
