"""What `get_tokenizer()` returns: the part of a `transformers` tokenizer that scripts use."""

import operator
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from moonlet.entrypoints.offline.prompts import ChatOptions, empty_conversation, with_template
from moonlet.inputs.chat.markup import unescape, well_formed
from moonlet.inputs.chat.messages import read_messages
from moonlet.inputs.chat.tokenizer import spelled_bytes
from moonlet.models.prompter import Prompter

# The characters in which a byte-level vocabulary spells its bytes.
_LETTERS = {spelled_bytes(chr(n))[0]: chr(n) for n in [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]}


class Encoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class TokenizerLike:
    """It also has `eos_token`, `eos_token_id` and their like, which are None if the checkpoint names no such token."""

    def __init__(self, prompter: Prompter, vocabulary: int) -> None:
        self._prompter, self._tokenizer, self._vocabulary = prompter, prompter.tokenizer, vocabulary
        for key, name in (dict.fromkeys(("bos_token", "eos_token", "pad_token")) | prompter.token_names).items():
            vars(self).update({key: name, f"{key}_id": self._tokenizer.control.get(name or "")})
        self.all_special_ids = sorted(self._tokenizer.special)

    def __len__(self) -> int:
        return len(self.get_vocab())

    def __await__(self) -> Generator[None, None, Self]:
        """`AsyncLLM.get_tokenizer` is a coroutine in older versions of vLLM, and not in newer ones."""
        yield
        return self

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        rows = [self.encode(each, add_special_tokens) for each in ([text] if isinstance(text, str) else text)]
        columns = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        return Encoding({key: column[0] if isinstance(text, str) else column for key, column in columns.items()})

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [*(self._tokenizer.opening if add_special_tokens else ()), *self._tokenizer.encode(well_formed(text))]

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        ids = map(operator.index, token_ids if isinstance(token_ids, Iterable) else [token_ids])
        return self._tokenizer.decode(id for id in ids if not (skip_special_tokens and id in self._tokenizer.special))

    def batch_decode(self, sequences: Iterable[Any], *args: bool, **options: bool) -> list[str]:
        return [self.decode(each, *args, **options) for each in sequences]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        return self._ids.get(tokens) if isinstance(tokens, str) else [*map(self._ids.get, tokens)]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [*map(self.convert_ids_to_tokens, ids)]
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
        """Of one conversation or a list of them. Each media part leaves one placeholder."""
        options = ChatOptions(
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=variables,
        )
        prompter, shared = with_template(self._prompter, chat_template), empty_conversation(options)

        def render(messages: Sequence[Any]) -> str:
            return unescape(prompter.render(replace(shared, messages=read_messages([*map(_with_sources, messages)]))))

        many = conversation and not isinstance(conversation[0], Mapping)
        text = [*map(render, conversation)] if many else render(conversation)
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: id for id in range(self._vocabulary) if (token := self.convert_ids_to_tokens(id))}


def _with_sources(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template needs only a part's type, so scripts write {"type": "image"} alone."""
    if not isinstance(content := message.get("content"), list):
        return message
    return {**message, "content": [{"url": ""} | part if isinstance(part, dict) else part for part in content]}
