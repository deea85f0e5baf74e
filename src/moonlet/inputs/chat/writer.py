"""Turns a request's tokens into events, and decides where the reply ends."""

from collections.abc import Sequence, Set
from typing import Literal

from moonlet.common.sampling import Logprobs, SamplingParams
from moonlet.inputs.chat.events import Event, Finish, Reasoning, Start, Text, Token, Usage
from moonlet.inputs.chat.parser import Parser, Piece, State
from moonlet.inputs.chat.scanner import Scanner


class ReplyWriter:
    """Stop strings apply to the answer alone. One that cut the reasoning short would leave no answer."""

    def __init__(
        self, parser: Parser, params: SamplingParams, prompt: Sequence[int], stop_tokens: Set[int], requested: Set[int]
    ) -> None:
        """The stop tokens that were `requested` are reported as the reason."""
        self._parser, self._params, self._prompt, self._stop_tokens = parser, params, prompt, stop_tokens
        self._requested, self._stop_strings, self._stops = requested, params.stop_strings, Scanner()
        self._tokens = self._reasoning_tokens = self._cached = 0
        self._answer_tokens: list[int] = []
        self._doubtful: list[int] = []  # of the answer, unless they turn out to begin a stop string
        self._doubtful_text = ""  # what has been passed on of those
        self.finished = False

    def start(self, cached_tokens: int, prompt_logprobs: Sequence[Logprobs]) -> list[Event]:
        self._cached = cached_tokens
        start = Start(self._prompt, cached_tokens, prompt_logprobs)
        return [start, self._finish("length", None)] if self._params.max_tokens == 0 else [start]

    def add(self, token: Token) -> list[Event]:
        params, parser = self._params, self._parser
        self._tokens += 1
        stopped = token.id in self._stop_tokens
        hidden = (stopped and not params.include_stop_str_in_output) or (
            params.skip_special_tokens and token.id in parser.tokenizer.special
        )
        pieces, before = parser.feed(token.id, hidden), parser.previous_state
        if before is State.REASONING:
            self._reasoning_tokens += parser.state is before or any(isinstance(piece, Reasoning) for piece in pieces)
        closes_call = parser.calls.count and not any(isinstance(piece, Text) for piece in pieces)
        if before is parser.state is State.ANSWER and not (stopped or closes_call):
            self._doubtful.append(token.id)
        if last := stopped or self._tokens == params.max_tokens:
            pieces += parser.finish(complete=stopped)

        events, stop_string = self._until_stop(pieces, last)
        self._settle(events, stop_string)
        if stop_string:
            events.append(self._finish("stop", stop_string))
        elif last:
            requested = token.id if token.id in self._requested else None
            events.append(self._finish("stop" if stopped else "length", requested))
        return [token, *events]

    def take_answer_tokens(self) -> list[int]:
        """The answer's new tokens, without reasoning, calls or a stop string: those that speech reads out."""
        tokens, self._answer_tokens = self._answer_tokens, []
        return tokens

    def _until_stop(self, pieces: Sequence[Piece], last: bool) -> tuple[list[Event], str | None]:
        params, events = self._params, list[Event]()
        for piece in pieces:
            if not isinstance(piece, Text):
                events += [*_text(self._stops.flush()), piece]
                continue
            text, stop, _ = self._stops.feed(piece.text, self._stop_strings * (self._tokens > params.min_tokens))
            events += _text(text + stop if stop and params.include_stop_str_in_output else text)
            if stop:
                return events, stop
        return [*events, *_text(self._stops.flush() if last else "")], None

    def _settle(self, events: Sequence[Event], stop_string: str | None) -> None:
        self._doubtful_text += "".join(event.text for event in events if isinstance(event, Text))
        if stop_string:
            self._doubtful = self._parser.tokenizer.encode_text(self._doubtful_text)
        if not self._stops.holding:
            self._answer_tokens += self._doubtful
            self._doubtful, self._doubtful_text = [], ""

    def _finish(self, end: Literal["stop", "length"], stop_reason: str | int | None) -> Finish:
        self.finished = True
        usage = Usage(len(self._prompt), self._tokens, self._cached, self._reasoning_tokens)
        return Finish("tool_calls" if end == "stop" and self._parser.calls.count else end, stop_reason, usage)


def _text(text: str) -> list[Text]:
    return [Text(text)] if text else []
