"""Turns a request's tokens into events, and decides where the reply ends."""

from collections.abc import Sequence, Set
from typing import Literal

from moonlet.common.sampling import Logprobs, SamplingParams
from moonlet.inputs.chat.events import Event, Finish, Reasoning, Start, Text, Token, Usage
from moonlet.inputs.chat.parser import Parser, ParserState, Piece
from moonlet.inputs.chat.scanner import Scanner
from moonlet.inputs.chat.structured.checks import OutputChecker


class ReplyWriter:
    """Stop strings apply to the answer alone. One that cut the reasoning short would leave no answer."""

    def __init__(
        self,
        parser: Parser,
        params: SamplingParams,
        prompt: Sequence[int],
        stop_tokens: Set[int],
        requested_stops: Set[int],
        checker: OutputChecker | None = None,
    ) -> None:
        """`requested_stops` are those of the `stop_tokens` that the request gave. They are reported as the reason."""
        self._parser = parser
        self._params = params
        self._prompt = prompt
        self._stop_tokens = stop_tokens
        self._requested_stops = requested_stops
        self._checker = checker
        self._stop_strings = params.stop_strings
        self._stop_scanner = Scanner()
        self._tokenizer = parser.tokenizer
        self._marker_characters = parser.marker_characters | {string[0] for string in self._stop_strings}
        self._prose_kind: type[Reasoning | Text] | None = None  # what an ordinary token is now, if nothing is held back

        self.finished = False
        self._num_tokens = 0
        self._num_reasoning_tokens = 0
        self._num_cached_tokens = 0

        # Speech reads out the answer's tokens. They are pending while they may turn out to begin a stop string.
        self._answer_tokens: list[int] = []
        self._pending_tokens: list[int] = []
        self._pending_text = ""  # the part of their text that has been passed on

    def start(self, cached_tokens: int, prompt_logprobs: Sequence[Logprobs]) -> list[Event]:
        self._num_cached_tokens = cached_tokens
        start = Start(self._prompt, cached_tokens, prompt_logprobs)
        return [start, self._finish("length", None)] if self._params.max_tokens == 0 else [start]

    def add(self, token: Token) -> list[Event]:
        """Raises `RequestError` if the token finishes a call or an answer that does not fit its schema."""
        self._num_tokens += 1
        if self._prose_kind and self._num_tokens != self._params.max_tokens and token.id not in self._stop_tokens:
            text = self._tokenizer.plain_text(token.id)
            if text and self._marker_characters.isdisjoint(text):
                return self._add_prose(token, self._prose_kind(text))
        events = self._add_any(token)
        self._prose_kind = None if self._stop_scanner.held else self._parser.prose_kind()
        return events

    def take_answer_tokens(self) -> list[int]:
        """The answer's new tokens, without reasoning, calls or a stop string."""
        tokens = self._answer_tokens
        self._answer_tokens = []
        return tokens

    def _add_prose(self, token: Token, piece: Reasoning | Text) -> list[Event]:
        """Does what `_add_any` would for a token that can begin no marker or stop string, in a fifth of the time."""
        if type(piece) is Text:
            self._answer_tokens.append(token.id)
        else:
            self._num_reasoning_tokens += 1
        if self._checker:
            self._checker.observe([piece])
        return [token, piece]

    def _add_any(self, token: Token) -> list[Event]:
        is_stop = token.id in self._stop_tokens
        is_last = is_stop or self._num_tokens == self._params.max_tokens
        pieces = self._parser.feed(token.id, hidden=self._is_hidden(token.id))
        self._classify(token.id, pieces)
        if is_last:
            pieces += self._parser.finish(complete=is_stop)

        events, stop_string = self._cut_at_stop_string(pieces, is_last)
        self._update_answer_tokens(events, stop_string)
        if stop_string:
            events.append(self._finish("stop", stop_string))
        elif is_last:
            stop_reason = token.id if token.id in self._requested_stops else None
            events.append(self._finish("stop" if is_stop else "length", stop_reason))
        if self._checker:
            self._checker.observe(events)
        return [token, *events]

    def abort(self) -> list[Event]:
        """Ends the reply where it is, which may be before its start."""
        events: list[Event] = [] if self._num_tokens else [Start(self._prompt, 0, ())]
        rest, _ = self._cut_at_stop_string(self._parser.finish(complete=False), is_last=True)
        return [*events, *rest, self._finish("abort", None)]

    def _is_hidden(self, token: int) -> bool:
        if token in self._stop_tokens and not self._params.include_stop_str_in_output:
            return True
        return self._params.skip_special_tokens and token in self._parser.tokenizer.special

    def _classify(self, token: int, pieces: Sequence[Piece]) -> None:
        """Counts the token as reasoning, or notes it as part of the answer. A marker is neither."""
        before, after = self._parser.previous_state, self._parser.state
        if before is ParserState.REASONING:
            if after is ParserState.REASONING or any(isinstance(piece, Reasoning) for piece in pieces):
                self._num_reasoning_tokens += 1
        elif before is ParserState.ANSWER and after is ParserState.ANSWER and token not in self._stop_tokens:
            closes_call = self._parser.calls.count and not any(isinstance(piece, Text) for piece in pieces)
            if not closes_call:
                self._pending_tokens.append(token)

    def _cut_at_stop_string(self, pieces: Sequence[Piece], is_last: bool) -> tuple[list[Event], str | None]:
        stop_strings = self._stop_strings if self._num_tokens > self._params.min_tokens else []
        events: list[Event] = []
        for piece in pieces:
            if not isinstance(piece, Text):
                events += [*_text_events(self._stop_scanner.flush()), piece]
                continue
            text, stop_string, _ = self._stop_scanner.feed(piece.text, stop_strings)
            if stop_string:
                kept = stop_string if self._params.include_stop_str_in_output else ""
                return [*events, *_text_events(text + kept)], stop_string
            events += _text_events(text)
        if is_last:
            events += _text_events(self._stop_scanner.flush())
        return events, None

    def _update_answer_tokens(self, events: Sequence[Event], stop_string: str | None) -> None:
        self._pending_text += "".join(event.text for event in events if isinstance(event, Text))
        if stop_string:
            self._pending_tokens = self._parser.tokenizer.encode_text(self._pending_text)
        if not self._stop_scanner.held:
            self._answer_tokens += self._pending_tokens
            self._pending_tokens = []
            self._pending_text = ""

    def _finish(self, reason: Literal["stop", "length", "abort"], stop_reason: str | int | None) -> Finish:
        self.finished = True
        usage = Usage(len(self._prompt), self._num_tokens, self._num_cached_tokens, self._num_reasoning_tokens)
        made_calls = reason == "stop" and self._parser.calls.count > 0
        return Finish("tool_calls" if made_calls else reason, stop_reason, usage)


def _text_events(text: str) -> list[Text]:
    return [Text(text)] if text else []
