"""Turns a request's tokens into events: decoding, stop strings and usage."""

import codecs
from collections.abc import Sequence
from typing import Literal

from moonlet.chat.events import Event, Finish, Start, Text, Token, Usage
from moonlet.chat.scanner import Scanner
from moonlet.chat.tokenizer import Tokenizer
from moonlet.sampling import Logprobs, SamplingParams


class ReplyWriter:
    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._tokenizer, self._params, self._prompt = tokenizer, params, prompt
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token may end inside a character
        self._stops = Scanner()
        self._stop_string: str | None = None
        self._tokens = self._cached = 0
        self.finished = False

    def start(self, cached_tokens: int, prompt_logprobs: Sequence[Logprobs]) -> Start:
        self._cached = cached_tokens
        return Start(self._prompt, cached_tokens, prompt_logprobs)

    def add(self, token: Token, end: Literal["stop", "length"] | None) -> list[Event]:
        """`end` is "stop" if this token is a stop token, and "length" if it is the last allowed."""
        params = self._params
        self._tokens += 1
        hidden = (end == "stop" and not params.include_stop_str_in_output) or (
            params.skip_special_tokens and token.id in self._tokenizer.special
        )
        text = self._until_stop(self._utf8.decode(b"" if hidden else self._tokenizer.bytes_of(token.id), bool(end)))
        if end:
            text += self._stops.flush()

        events: list[Event] = [token, Text(text)] if text else [token]
        if self._stop_string:
            events.append(self._finish("stop", self._stop_string))
        elif end:
            events.append(self._finish(end, token.id if end == "stop" and token.id in params.stop_token_ids else None))
        return events

    def _until_stop(self, text: str) -> str:
        params = self._params
        text, self._stop_string, _ = self._stops.feed(text, params.stop_strings * (self._tokens > params.min_tokens))
        return text + self._stop_string if self._stop_string and params.include_stop_str_in_output else text

    def _finish(self, reason: Literal["stop", "length"], stop_reason: str | int | None) -> Finish:
        self.finished = True
        return Finish(reason, stop_reason, Usage(len(self._prompt), self._tokens, self._cached))
