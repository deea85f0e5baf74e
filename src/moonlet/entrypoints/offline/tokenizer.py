"""What `get_tokenizer()` returns: the part of a `transformers` tokenizer that scripts use."""

import operator
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from moonlet.common.errors import RequestError
from moonlet.entrypoints.offline.conversations import ChatOptions, empty_conversation, with_template
from moonlet.inputs.chat.markup import unescape, well_formed
from moonlet.inputs.chat.messages import read_messages
from moonlet.inputs.chat.tokenizer import spelled_bytes
from moonlet.models.pooling.tokenizer import EncoderTokenizer
from moonlet.models.prompter import Prompter

# The characters in which a byte-level vocabulary spells its bytes.
_LETTERS = {spelled_bytes(chr(n))[0]: chr(n) for n in [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]}

# In transformers these are options of `apply_chat_template`. They must not be taken for the template's variables.
_UNSUPPORTED_OPTIONS = (
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_assistant_tokens_mask",
    "tokenizer_kwargs",
)


class BatchEncoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class TokenizerLike:
    """It also has `eos_token`, `eos_token_id` and their like, which are None if the checkpoint names no such token."""

    def __init__(self, prompter: Prompter, vocabulary: int, closing: Sequence[int] = ()) -> None:
        """`closing` are the special tokens that a pooling model has after a text."""
        self._closing = closing
        self._prompter = prompter
        self._tokenizer = prompter.tokenizer
        self._vocabulary = vocabulary
        special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | prompter.token_names
        for key, name in special_tokens.items():
            setattr(self, key, name)
            setattr(self, f"{key}_id", self._tokenizer.control.get(name or ""))
        self.all_special_ids = sorted(self._tokenizer.special)

    def __len__(self) -> int:
        return len(self.get_vocab())

    def __await__(self) -> Generator[None, None, Self]:
        """`AsyncLLM.get_tokenizer` is a coroutine in older versions of vLLM, and not in newer ones."""
        yield
        return self

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> BatchEncoding:
        rows = [self.encode(each, add_special_tokens) for each in ([text] if isinstance(text, str) else text)]
        columns = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        return BatchEncoding({key: column[0] if isinstance(text, str) else column for key, column in columns.items()})

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = self._tokenizer.encode(well_formed(text))
        return [*self._tokenizer.opening, *tokens, *self._closing] if add_special_tokens else tokens

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        if clean_up_tokenization_spaces:
            raise RequestError("is not supported; text is decoded as it was written", "clean_up_tokenization_spaces")
        ids = [operator.index(token) for token in (token_ids if isinstance(token_ids, Iterable) else [token_ids])]
        if skip_special_tokens:
            ids = [token for token in ids if token not in self._tokenizer.special]
        return self._tokenizer.decode(ids)

    def batch_decode(self, sequences: Iterable[Any], *args: bool, **options: bool) -> list[str]:
        return [self.decode(each, *args, **options) for each in sequences]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        return self._ids.get(tokens) if isinstance(tokens, str) else [*map(self._ids.get, tokens)]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [*map(self.convert_ids_to_tokens, ids)]
        if isinstance(self._tokenizer, EncoderTokenizer):
            return self._tokenizer.name_of(operator.index(ids))
        data = self._tokenizer.bytes_of(operator.index(ids))
        name = data.decode(errors="replace")
        return name if self._tokenizer.control.get(name) == ids else "".join(map(_LETTERS.__getitem__, data))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Takes one conversation or a list of them. Each media part leaves one placeholder."""
        for name in _UNSUPPORTED_OPTIONS:
            if variables.pop(name, None):
                raise RequestError("is not supported; this tokenizer returns whole, plain lists", name)
        options = ChatOptions(
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=variables,
        )
        prompter = with_template(self._prompter, chat_template)
        shared = empty_conversation(options)

        def render(messages: Sequence[Any]) -> str:
            read = read_messages([_with_sources(message) for message in messages])
            return unescape(prompter.render(replace(shared, messages=read)))

        many = conversation and not isinstance(conversation[0], Mapping)
        text = [*map(render, conversation)] if many else render(conversation)
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids

    @cached_property
    def _ids(self) -> dict[str, int]:
        tokens = self.convert_ids_to_tokens(range(self._vocabulary))
        return {token: id for id, token in enumerate(tokens) if token}


def _with_sources(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template needs only a part's type, so scripts write {"type": "image"} alone."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return {**message, "content": [{"url": ""} | part if isinstance(part, dict) else part for part in content]}
