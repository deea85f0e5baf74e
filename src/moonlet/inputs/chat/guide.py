"""Steers one reply: it closes reasoning at its budget, and holds answers and tool calls to their grammars."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.markers import TaggedCalls, XmlCalls
from moonlet.inputs.chat.parser import Parser, ParserState

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from moonlet.inputs.chat.structured.compiler import CompiledGrammar


class Allowed(NamedTuple):
    """The next token must be `only` this one, or have its bit set in `mask`, or not be `banned`.

    But if the model's best is among the `preferred`, it is taken: it shows that the model means to think or to call.
    """

    only: int | None = None
    mask: bytes | None = None
    banned: Sequence[int] = ()
    preferred: Sequence[int] = ()
    forced: Sequence[int] = ()  # the next few tokens, where the text can go on in only one way


class Guide:
    """It reads the state of the reply's parser, which must be given each token before `advance` is."""

    def __init__(
        self,
        parser: Parser,
        stop_tokens: Sequence[int],
        *,
        budget: int | None = None,
        answer: "CompiledGrammar | None" = None,
        calls: "CompiledGrammar | None" = None,
        must_call: bool = False,
    ) -> None:
        """`budget` is the most tokens of reasoning."""
        self._parser = parser
        self._stop_tokens = list(stop_tokens)
        self._budget = budget
        self._answer = answer
        self._calls = calls
        self._must_call = must_call
        self._answer_matcher = answer.new_matcher() if answer else None
        self._calls_matcher = calls.new_matcher() if calls else None

        self._matcher: LLMatcher | None = None  # the one in force
        self._forced: deque[int] = deque()
        self._openers: dict[int, list[int]] = {}  # the markers that the model may prefer, by their first token
        self._may_think = parser.markers.thinking is not None and not parser.prompt_has_thinking
        self._reasoning_tokens = 0
        self._banned = self._banned_in_free_text()

    def allowed(self) -> Allowed:
        self._openers = {}
        if not self._forced and not self._matcher:
            self._choose_constraint()
        if self._forced:
            return Allowed(only=self._forced[0], preferred=list(self._openers), forced=list(self._forced))
        if self._matcher:
            return self._allowed_by(self._matcher)
        if self._calls and self._parser.undecided_text == XmlCalls.bare_opener[:-1]:
            return Allowed(banned=[*self._banned, *self._calls.bad_opener_endings])
        return Allowed(banned=self._banned)

    def advance(self, token: int, preferred: bool = False) -> None:
        parser = self._parser
        if preferred:
            self._forced = deque(self._openers[token])
            self._matcher = None
        if parser.state is ParserState.REASONING and parser.previous_state is ParserState.REASONING:
            self._reasoning_tokens += 1
        if self._forced:
            self._forced.popleft()

        if self._matcher:
            if self._matcher is self._answer_matcher:
                parser.stop_looking_for_markers()
            if token not in self._stop_tokens:  # with `ignore_eos`, the end is simply repeated
                self._matcher.consume_token(token)
        elif self._calls_matcher and parser.state not in (ParserState.REASONING, ParserState.ANSWER):
            # A token that ends an opener written as text may hold the start of the call as well.
            self._calls_matcher.try_consume_tokens(parser.tokenizer.encode_verbatim(parser.after_marker))
            self._matcher = self._calls_matcher

    def _allowed_by(self, matcher: "LLMatcher") -> Allowed:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise self._too_complex(matcher)
        return Allowed(mask=mask, preferred=list(self._openers), forced=matcher.compute_ff_tokens())

    def _choose_constraint(self) -> None:
        """Called while the text is free. It may force tokens, or put the answer's grammar in force."""
        encode = self._parser.tokenizer.encode_output
        thinking = self._parser.markers.thinking
        if thinking and self._parser.state is ParserState.REASONING:
            self._may_think = False
            if self._budget is not None and self._reasoning_tokens >= self._budget:
                self._forced += encode(thinking.close)
            return
        if not self._answer and not self._must_call:
            return

        call_format = self._parser.markers.calls if self._calls else None
        openers = [thinking.before + thinking.open] if thinking and self._may_think else []
        if thinking and thinking.padded and thinking.after and self._reasoning_tokens:
            self._forced += encode(thinking.after)
            self._reasoning_tokens = 0
        elif call_format and self._must_call:
            self._forced += encode(call_format.openers[0])
        else:
            self._matcher = self._answer_matcher
            if call_format:
                openers.append(call_format.openers[0])
        for opener in openers:
            tokens = encode(opener)
            self._openers.setdefault(tokens[0], tokens)
        self._may_think = False

    def _banned_in_free_text(self) -> list[int]:
        banned = []
        call_format = self._parser.markers.calls
        if self._calls and isinstance(call_format, TaggedCalls):
            # Markers that belong inside a section would begin a call that no grammar sees.
            control = self._parser.tokenizer.control
            inner = (call_format.call, call_format.arguments, call_format.end_call, call_format.end_section)
            banned += [control[marker] for marker in inner if marker in control]
        if self._answer or self._must_call:
            # A reply that owes an answer or a call cannot end while it is still thinking.
            banned += self._stop_tokens
        return banned

    def _too_complex(self, matcher: "LLMatcher") -> RequestError:
        grammar = self._calls if matcher is self._calls_matcher else self._answer
        assert grammar is not None
        cause = matcher.get_error().splitlines()[0]
        return RequestError("the grammar is too complex to follow any further", grammar.param, detail=cause)
