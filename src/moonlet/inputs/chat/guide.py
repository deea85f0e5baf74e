"""Steers one reply: it closes reasoning at its budget, and holds answers and tool calls to their grammars."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.markers import TaggedCalls
from moonlet.inputs.chat.parser import Parser, State

if TYPE_CHECKING:
    from llguidance import LLMatcher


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
        answer: "LLMatcher | None" = None,
        calls: "LLMatcher | None" = None,
        must_call: bool = False,
    ) -> None:
        self._parser, self._budget = parser, budget
        self._answer, self._calls, self._must_call = answer, calls, must_call
        self._encode, markers = parser.tokenizer.encode, parser.markers
        self._stop_tokens = list(stop_tokens)
        self._forced: deque[int] = deque()
        self._active: LLMatcher | None = None
        self._openers: dict[int, list[int]] = {}  # the markers that the model may prefer, by their first token
        self._may_think = markers.thinking is not None and not parser.thought
        self._reasoning_tokens = 0

        # Markers that belong inside a section would begin a call that no grammar sees.
        form = markers.calls if calls else None
        inner = (form.call, form.arguments, form.end_call, form.end_section) if isinstance(form, TaggedCalls) else ()
        self._banned = [parser.tokenizer.control[marker] for marker in inner if marker in parser.tokenizer.control]

    def allowed(self) -> Allowed:
        self._openers = {}
        if not self._forced and not self._active:
            self._decide()
        if self._forced:
            return Allowed(only=self._forced[0], preferred=[*self._openers], forced=[*self._forced])
        if self._active:
            mask = self._active.compute_bitmask()
            if self._active.is_error():
                cause = self._active.get_error().splitlines()[0]
                field = "tools" if self._active is self._calls else "structured_outputs"
                raise RequestError(f"the grammar is too complex to follow any further ({cause})", field)
            return Allowed(mask=mask, preferred=[*self._openers], forced=self._active.compute_ff_tokens())
        # A reply that owes an answer or a call cannot end while it is still thinking.
        return Allowed(banned=self._banned + self._stop_tokens * bool(self._answer or self._must_call))

    def advance(self, token: int, preferred: bool = False) -> None:
        if preferred:
            self._forced, self._active = deque(self._openers[token]), None
        parser, forced = self._parser, bool(self._forced)
        self._reasoning_tokens += parser.state is State.REASONING and parser.previous_state is State.REASONING
        if forced:
            self._forced.popleft()
        if self._active:
            if token not in self._stop_tokens:  # with `ignore_eos`, the end is simply repeated
                self._active.consume_token(token)
        elif self._calls and parser.state not in (State.REASONING, State.ANSWER):
            # A token that ends an opener written as text may hold the start of the call as well.
            begun = parser.tokenizer.encode_text(parser.after_marker)
            self._calls.try_consume_tokens(begun)
            self._active = self._calls

    def _decide(self) -> None:
        thinking, form = self._parser.markers.thinking, self._parser.markers.calls
        if thinking and self._parser.state is State.REASONING:
            self._may_think = False
            if self._budget is not None and self._reasoning_tokens >= self._budget:
                self._forced += self._encode(thinking.close)
        elif self._answer or self._must_call:
            openers = [thinking.open] if thinking and self._may_think else []
            if thinking and thinking.padded and self._reasoning_tokens:
                self._forced += self._encode("\n\n")
                self._reasoning_tokens = 0
            elif form and self._calls and self._must_call:
                self._forced += self._encode(form.openers[0])
            else:
                self._active = self._answer
                openers += form.openers[:1] if form and self._calls else ()
            self._openers = {tokens[0]: tokens for tokens in map(self._encode, reversed(openers))}
            self._may_think = False
