"""The tokenizer's files, written from a GGUF file's metadata in the layout of the original checkpoint."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from gguf import TokenType

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.header import Header


class _Splitting(NamedTuple):
    """What happens to text before BPE. A file only names it, in `tokenizer.ggml.pre`."""

    patterns: Sequence[str]  # each splits the pieces that the one before left
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # the default, if the file does not say


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35 = f"(?i:{_CONTRACTIONS})|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _gpt4(digits: str) -> str:
    return "|".join([f"(?i:{_CONTRACTIONS})", _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(ending: str, digits: str) -> str:
    """GPT-4o and Tekken start a new word at a capital letter."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        # Granite's files say "refact", for which llama.cpp splits digits off first. Granite's own tokenizer does not.
        ("gpt-2", "refact"): _Splitting([_GPT2]),
        ("smollm", "starcoder"): _Splitting([r"\p{N}", _GPT2]),
        ("qwen2", "deepseek-r1-qwen"): _Splitting([_gpt4(r"\p{N}")], nfc=True),
        ("qwen35",): _Splitting([_QWEN35], nfc=True),
        ("llama-bpe", "llama3", "llama-v3"): _Splitting([_gpt4(r"\p{N}{1,3}")], ignore_merges=True, adds_bos=True),
        ("glm4",): _Splitting([_gpt4(r"\p{N}{1,3}")], ignore_merges=True),
        ("gpt-4o",): _Splitting([_by_case(f"(?i:{_CONTRACTIONS})?", r"\p{N}{1,3}")], ignore_merges=True),
        ("tekken",): _Splitting([_by_case("", r"\p{N}")], ignore_merges=True, adds_bos=True),
        ("deepseek-v3",): _Splitting([r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK]),
        ("kimi-k2",): _Splitting([]),  # the family brings its pattern, as no file of Moonshot's has it
    }.items()
    for name in names
}
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}

# The converter makes control tokens of these too, but replies must keep them.
_MARKER = re.compile(r"</?think>|<\|tool_calls?_\w+\|>")
# The files of many fine-tunes of Gemma have these as ordinary pieces, which no text would be encoded to.
_GEMMA_CONTROL = frozenset(("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"))


class GgufVocabulary:
    def __init__(self, header: Header, name: str, overrides: Config | None = None) -> None:
        """`overrides` replace parts of tokenizer.json."""
        self._keys = header.under("tokenizer.ggml.")
        self._sampling = header.under("general.sampling.")
        self.template: str = header.metadata.get("tokenizer.chat_template", "")
        model = self._keys.get("model")
        if model not in ("gpt2", "llama"):
            known = "byte-level BPE ('gpt2') and SentencePiece ('llama')"
            raise LoadError(f"The tokenizer of {name} is {model!r}; moonlet reads {known}.")
        pre = self._keys.get("pre")
        if model == "gpt2" and pre not in _SPLITTINGS:
            raise LoadError(f"{name} splits text as {pre!r} (tokenizer.ggml.pre), not as {', '.join(_SPLITTINGS)}.")
        self._tokens: list[str] = self._keys["tokens"]
        self._types: list[int] = [
            TokenType.CONTROL if token in _GEMMA_CONTROL else type
            for token, type in zip(self._tokens, self._keys["token_type"], strict=True)
        ]
        self._added = {
            id: {"content": token, "special": type != TokenType.USER_DEFINED and not _MARKER.match(token)}
            for id, (token, type) in enumerate(zip(self._tokens, self._types, strict=True))
            if type not in (TokenType.NORMAL, TokenType.UNUSED, TokenType.BYTE)
        }
        architecture = str(header.metadata.get("general.architecture"))
        is_kimi = architecture.startswith("kimi-") or (architecture == "deepseek2" and self.has_added("<|im_middle|>"))
        if pre == "kimi-k2" and not is_kimi:
            raise LoadError(f"{name} has Kimi's tokenizer in another family's model, which moonlet does not support.")
        if model == "llama":
            tokenizer = partial(self._sentencepiece, self._keys["scores"])
        else:
            tokenizer = partial(self._byte_level, _SPLITTINGS[str(pre)])
        self.files: dict[str, Callable[[], str]] = {
            "tokenizer_config.json": lambda: json.dumps(self._tokenizer_config()),
            "generation_config.json": lambda: json.dumps(self._generation_config()),
            "tokenizer.json": cache(lambda: json.dumps(tokenizer() | (overrides or {}))),
        }

    def has_added(self, token: str) -> bool:
        return any(entry["content"] == token for entry in self._added.values())

    def _id(self, role: str) -> int | None:
        id = self._keys.get(f"{role}_token_id", -1)
        return id if 0 <= id < len(self._tokens) else None

    def _tokenizer_config(self) -> Config:
        ids = {key: self._id(role) for role, key in _NAMED.items()}
        named = {key: self._tokens[id] for key, id in ids.items() if id is not None}
        return {**named, "added_tokens_decoder": self._added, "chat_template": self.template or None}

    def _generation_config(self) -> Config:
        # The file holds float32, in which 0.6 is 0.60000002.
        advice = {key: round(self._sampling[own], 6) for own, key in _SAMPLING.items() if own in self._sampling}
        return {**advice, "eos_token_id": [id for id in map(self._id, ("eos", "eot", "eom")) if id is not None]}

    def _sentencepiece(self, scores: Sequence[float]) -> Config:
        """SentencePiece joins the two neighbours that make the piece with the best score, which BPE does by rank."""
        pieces = [token.replace(" ", "▁") for token in self._tokens]  # The converter gave added pieces real spaces.
        ids = {piece: id for id, piece in enumerate(pieces) if self._types[id] != TokenType.UNUSED}
        joinable = [
            piece for piece, id in ids.items() if self._types[id] == TokenType.NORMAL or not piece.strip("▁\n\t")
        ]
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(joinable, key=lambda piece: -scores[ids[piece]])
            for cut in reversed(range(1, len(piece)))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        as_spelled = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
        added = [
            {"id": id, **entry, **as_spelled, "content": pieces[id], "normalized": pieces[id] != self._tokens[id]}
            for id, entry in self._added.items()
        ]
        has_prefix = self._keys.get("add_space_prefix", True)
        prefix = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
        return {
            "added_tokens": added,
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "pre_tokenizer": prefix if has_prefix else None,
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
            "post_processor": self._bos_processor() if self._keys.get("add_bos_token", True) else None,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _byte_level(self, splitting: _Splitting) -> Config:
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitting.patterns
        ]
        as_spelled = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        ids = {token: id for id, token in enumerate(self._tokens) if self._types[id] != TokenType.UNUSED}
        return {
            "added_tokens": [{"id": id, **entry, **as_spelled} for id, entry in self._added.items()],
            "normalizer": {"type": "NFC"} if splitting.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
            "model": {
                "type": "BPE",
                "vocab": ids,
                "merges": self._keys["merges"],
                "ignore_merges": splitting.ignore_merges,
            },
            "post_processor": self._bos_processor() if self._keys.get("add_bos_token", splitting.adds_bos) else None,
            "decoder": as_bytes,
        }

    def _bos_processor(self) -> Config | None:
        bos = self._id("bos")
        if bos is None:
            return None
        pieces = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        tokens = {"bos": {"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}}
        return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}
