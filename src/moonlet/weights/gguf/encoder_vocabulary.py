"""The tokenizer.json of a BERT or a RoBERTa, written from a GGUF file's metadata."""

import base64
import re
from collections.abc import Sequence

from gguf import TokenType

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.header import Metadata

_WORD_START = "▁"
_BRACKETED = re.compile(r"\[.+\]")


def encoder_tokenizer(keys: Metadata, name: str) -> Config:
    """`keys` are those under `tokenizer.ggml`."""
    model = keys["model"]
    if model == "bert":
        return _word_piece(keys)
    if model == "t5":
        return _unigram(keys)
    if model == "gpt2" and keys.get("pre") in ("gpt-2", "roberta-bpe"):
        return _byte_level(keys)
    known = "WordPiece ('bert'), Unigram ('t5') and RoBERTa's BPE ('gpt2', split as 'gpt-2' or 'roberta-bpe')"
    raise LoadError(f"The tokenizer of {name} is {model!r}, split as {keys.get('pre')!r}; moonlet reads {known}.")


def post_processor(tokens: Sequence[str], first: Sequence[int | str], second: Sequence[int | str]) -> Config:
    """`first` is a single input, and `second` follows it in a pair. They hold token ids, and "A" or "B" for a text.

    The second half has token type 1, which a model with only one type reads as 0.
    """

    def pieces(layout: Sequence[int | str], type_id: int) -> list[Config]:
        return [
            {"Sequence" if isinstance(each, str) else "SpecialToken": {"id": str(each), "type_id": type_id}}
            for each in layout
        ]

    ids = [each for each in (*first, *second) if isinstance(each, int)]
    return {
        "type": "TemplateProcessing",
        "single": pieces(first, 0),
        "pair": pieces(first, 0) + pieces(second, 1),
        "special_tokens": {str(id): {"id": str(id), "ids": [id], "tokens": [tokens[id]]} for id in ids},
    }


def _word_piece(keys: Metadata) -> Config:
    tokens = [_original_piece(token, type) for token, type in zip(keys["tokens"], keys["token_type"], strict=True)]
    ids = {token: id for id, token in enumerate(tokens)}
    # Older files call [CLS] by its own name, and newer ones call it BOS. The format misspells "separator".
    opening = keys["cls_token_id"] if "cls_token_id" in keys else keys["bos_token_id"]
    separator = keys["seperator_token_id"]
    return {
        "added_tokens": _added_tokens(tokens, keys["token_type"]),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": keys.get("normalizer.strip_accents"),
            # Older files do not say, but only a model that keeps case has capital letters.
            "lowercase": keys.get("normalizer.lowercase", "A" not in ids),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": tokens[keys["unknown_token_id"]],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": post_processor(tokens, [opening, "A", separator], ["B", separator]),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _original_piece(token: str, type: int) -> str:
    """The converter marks the pieces that start a word, where WordPiece marks those that continue one."""
    if token.startswith(_WORD_START) and token != _WORD_START:
        return token.removeprefix(_WORD_START)
    if type == TokenType.CONTROL or _BRACKETED.fullmatch(token):
        return token
    return f"##{token}"


def _unigram(keys: Metadata) -> Config:
    charsmap = base64.b64encode(bytes(keys.get("precompiled_charsmap", []))).decode()
    prepend_scheme = "always" if keys.get("add_space_prefix", True) else "never"
    spaces = {"type": "Metaspace", "replacement": _WORD_START, "prepend_scheme": prepend_scheme, "split": True}
    return {
        "added_tokens": _added_tokens(keys["tokens"], keys["token_type"]),
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {
            "type": "Unigram",
            "vocab": list(zip(keys["tokens"], keys["scores"], strict=True)),
            "unk_id": keys["unknown_token_id"],
        },
        "post_processor": _roberta_processor(keys),
        "decoder": spaces,
    }


def _byte_level(keys: Metadata) -> Config:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    ids = {token: id for id, token in enumerate(keys["tokens"])}
    return {
        "added_tokens": _added_tokens(keys["tokens"], keys["token_type"]),
        "pre_tokenizer": as_bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": keys["merges"]},
        "post_processor": _roberta_processor(keys),
        "decoder": as_bytes,
    }


def _roberta_processor(keys: Metadata) -> Config:
    """This one gives every token type 0."""
    opening = keys["bos_token_id"]
    closing = keys["eos_token_id"]
    return {
        "type": "RobertaProcessing",
        "cls": (keys["tokens"][opening], opening),
        "sep": (keys["tokens"][closing], closing),
        "trim_offsets": False,
        "add_prefix_space": False,
    }


def _added_tokens(tokens: Sequence[str], types: Sequence[int]) -> list[Config]:
    as_spelled = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    added = []
    for id, (token, type) in enumerate(zip(tokens, types, strict=True)):
        if type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            is_word = type == TokenType.USER_DEFINED
            added.append({"id": id, "content": token, "special": not is_word, "normalized": is_word, **as_spelled})
    return added
