"""Turns a request's tokens into events: parsing, stop strings and usage."""

from collections.abc import Sequence
from typing import Literal

from moonlet.chat.events import Event, Finish, Reasoning, Start, Text, Token, Usage
from moonlet.chat.parser import Parser, Piece, State
from moonlet.chat.scanner import Scanner
from moonlet.chat.tokenizer import Tokenizer
from moonlet.sampling import Logprobs, SamplingParams


class ReplyWriter:
    """Stop strings apply to the answer alone. One that cut the reasoning short would leave no answer."""

    def __init__(self, tokenizer: Tokenizer, parser: Parser, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._special, self._parser, self._params, self._prompt = tokenizer.special, parser, params, prompt
        self._stops = Scanner()
        self._tokens = self._reasoning_tokens = self._cached = 0
        self.finished = False

    def start(self, cached_tokens: int, prompt_logprobs: Sequence[Logprobs]) -> Start:
        self._cached = cached_tokens
        return Start(self._prompt, cached_tokens, prompt_logprobs)

    def add(self, token: Token, end: Literal["stop", "length"] | None) -> list[Event]:
        """`end` is "stop" if this token is a stop token, and "length" if it is the last allowed."""
        params, parser = self._params, self._parser
        hidden = (end == "stop" and not params.include_stop_str_in_output) or (
            params.skip_special_tokens and token.id in self._special
        )
        was_reasoning = parser.state is State.REASONING
        pieces = parser.feed(token.id, hidden)
        self._tokens += 1
        self._reasoning_tokens += was_reasoning and (parser.state is State.REASONING or _has_reasoning(pieces))
        if end:
            pieces += parser.finish(complete=end == "stop")

        events: list[Event] = [token]
        for piece in pieces:
            if not isinstance(piece, Text):
                events += [*_text(self._stops.flush()), piece]
                continue
            text, stop, _ = self._stops.feed(piece.text, params.stop_strings * (self._tokens > params.min_tokens))
            events += _text(text + stop if stop and params.include_stop_str_in_output else text)
            if stop:
                return [*events, self._finish("stop", stop)]
        if end:
            requested = token.id if end == "stop" and token.id in params.stop_token_ids else None
            events += [*_text(self._stops.flush()), self._finish(end, requested)]
        return events

    def _finish(self, end: Literal["stop", "length"], stop_reason: str | int | None) -> Finish:
        self.finished = True
        usage = Usage(len(self._prompt), self._tokens, self._cached, self._reasoning_tokens)
        return Finish("tool_calls" if end == "stop" and self._parser.calls.count else end, stop_reason, usage)


def _text(text: str) -> list[Text]:
    return [Text(text)] if text else []


def _has_reasoning(pieces: Sequence[Piece]) -> bool:
    return any(isinstance(piece, Reasoning) for piece in pieces)
