"""Kimi-K3's chat format, XTML, in which a reply is made of nested elements.

Below, `[name]` stands for `<|open|>name<|sep|>` and `[/name]` for `<|close|>name<|sep|>`:

    [think]REASONING[/think][response]ANSWER[/response]
    [tools][call tool="NAME" index="1"][argument key="KEY" type="string"]VALUE[/argument][/call][/tools]
    [/message]<|end_of_msg|>

The prompt ends after `[think]`, or after `[response]` if thinking is off. A tag's name is ordinary text, and the three
markers around it count only as control tokens. So text that spells a tag is text.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from moonlet.inputs.chat.calls import CallEvent, CallWriter
from moonlet.inputs.chat.guide import Allowed, Guide
from moonlet.inputs.chat.markers import Markers, XtmlCalls
from moonlet.inputs.chat.parser import Parser, ParserState, Piece
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.chat.xml_calls import ParameterTypes, typed_value

OPEN = XtmlCalls.open
CLOSE = XtmlCalls.close
SEP = XtmlCalls.separator
END_OF_MESSAGE = "<|end_of_msg|>"
TOKENS = (OPEN, CLOSE, SEP, END_OF_MESSAGE)

_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
_CALL_ELEMENTS = ("tools", "call", "argument", "json")
# The element that each of them lies in. The message itself has no name here.
_PARENTS = {"think": "", "response": "", "tools": "", "call": "tools", "argument": "call", "json": "call"}
_STATES = {
    "": ParserState.ANSWER,
    "think": ParserState.REASONING,
    "response": ParserState.ANSWER,
    "tools": ParserState.SECTION,
    "call": ParserState.SECTION,
    "argument": ParserState.ARGUMENTS,
    "json": ParserState.ARGUMENTS,
}


class XtmlParser(Parser):
    """A model may leave out a closing tag, so any tag ends the elements that it cannot lie in."""

    def __init__(
        self,
        markers: Markers,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        parameter_types: ParameterTypes | None = None,
        tool_names: Collection[str] = (),
        starts_turn: bool = False,
    ) -> None:
        super().__init__(Markers(), tokenizer, tool_names=tool_names)
        self.markers = markers
        self._names = {tokenizer.control[name]: name for name in (OPEN, CLOSE, SEP)}
        self._call = _CallReader(self.calls)
        self._tag: list[int] = []  # the tokens of the tag that is being read, from its marker on
        self.element = self._open_at_end_of(prompt)  # the innermost one
        self.prompt_has_thinking = bool(self.element)
        self.state = self.previous_state = _STATES[self.element]

    def feed(self, token: int, hidden: bool = False) -> list[Piece]:
        self.previous_state = self.state
        marker = self._names.get(token)
        if marker in (OPEN, CLOSE):
            pieces = self._flush_text()
            self._tag = [token]
            self.state = ParserState.NAME
            return pieces
        if marker == SEP:
            return self._end_tag() if self._tag else []
        if hidden:
            return []
        if self._tag:
            self._tag.append(token)
            return []
        return self._write(self._utf8.decode(self.tokenizer.bytes_of(token)))

    def finish(self, complete: bool) -> list[Piece]:
        pieces = self._flush_text()
        return [*pieces, *self._call.end()] if complete else pieces

    def _open_at_end_of(self, prompt: Sequence[int]) -> str:
        """The prompt's last tag tells whether the reply starts in the reasoning or in the answer."""
        places = (place for place in reversed(range(len(prompt))) if self._names.get(prompt[place]) in (OPEN, CLOSE))
        start = next(places, len(prompt))
        for name in "think", "response":
            tag = self.tokenizer.encode_output(f"{OPEN}{name}{SEP}")
            if list(prompt[start : start + len(tag)]) == tag:
                return name
        return ""

    def _end_tag(self) -> list[Piece]:
        marker, *tokens = self._tag
        self._tag = []
        self.state = _STATES[self.element]
        text = self.tokenizer.decode(tokens)
        name = text.partition(" ")[0]
        if name in _CALL_ELEMENTS and not self.markers.calls:  # Without tools a call is text, as in other formats.
            return self._write(self._names[marker] + text + SEP)
        if name not in _PARENTS:
            return []

        opens = self._names[marker] == OPEN
        events = self._call.end_value() if _PARENTS[name] == "call" else self._call.end()
        attributes = {key: _unescaped(value) for key, value in _ATTRIBUTE.findall(text)}
        if opens and name == "call":
            events += self._call.start(attributes.get("tool", ""))
        elif opens and name == "argument":
            events += self._call.start_argument(attributes.get("key", ""), attributes.get("type", "string"))
        elif opens and name == "json":
            self._call.start_json()
        self.element = name if opens else _PARENTS[name]
        self.state = _STATES[self.element]
        return list(events)

    def _flush_text(self) -> list[Piece]:
        return self._write(self._utf8.decode(b"", final=True))

    def _write(self, text: str) -> list[Piece]:
        if self.state is ParserState.ARGUMENTS:
            return list(self._call.write(text))
        return self._write_prose(text) if self.state in (ParserState.REASONING, ParserState.ANSWER) else []


class _CallReader:
    """Passes a call's arguments on as one JSON object. What stands outside a call that has a name is dropped."""

    def __init__(self, writer: CallWriter) -> None:
        self._writer = writer
        self._takes_arguments = False
        self._has_arguments = False
        self._type: str | None = None  # of the value that is being read
        self._pieces: list[str] = []  # of that value, unless it is passed on as it comes
        self._is_in_json = False

    def start(self, name: str) -> list[CallEvent]:
        self._takes_arguments = bool(name)
        return self._writer.start(name) if name else []

    def start_argument(self, key: str, type: str) -> list[CallEvent]:
        if not self._takes_arguments:
            return []
        separator = ", " if self._has_arguments else "{"
        quote = '"' if type == "string" else ""
        self._has_arguments = True
        self._type = type
        return self._writer.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: {quote}")

    def start_json(self) -> None:
        """A call may hold all its arguments as one block of JSON."""
        if self._takes_arguments and not self._has_arguments:
            self._takes_arguments = False
            self._is_in_json = True

    def write(self, text: str) -> list[CallEvent]:
        if self._is_in_json:
            return self._writer.arguments(text)
        if self._type == "string":  # It is not held back, since it may be a whole file.
            return self._writer.arguments(json.dumps(text, ensure_ascii=False)[1:-1])
        self._pieces.append(text)
        return []

    def end_value(self) -> list[CallEvent]:
        ending = ""
        if self._type is not None:
            ending = '"' if self._type == "string" else typed_value("".join(self._pieces), set())
        self._type = None
        self._pieces = []
        self._is_in_json = False
        return self._writer.arguments(ending)

    def end(self) -> list[CallEvent]:
        events = self.end_value()
        if self._has_arguments:
            events += self._writer.arguments("}")
        self._takes_arguments = False
        self._has_arguments = False
        return events + self._writer.end()


class XtmlGuide(Guide):
    """The model chooses where an element ends, and whether calls follow the answer. The guide writes the tags."""

    _parser: XtmlParser

    def __init__(
        self,
        parser: XtmlParser,
        stop_tokens: Sequence[int],
        mask_of: Callable[[Collection[int]], bytes],
        **options: Any,
    ) -> None:
        """`mask_of` gives the mask that allows some tokens. The `options` are those of a `Guide`."""
        super().__init__(parser, stop_tokens, **options)
        self._mask_of = mask_of
        control = parser.tokenizer.control
        self._open = control[OPEN]
        self._close = control[CLOSE]
        self._banned += [self._open, control[SEP]]
        self._has_answer = False  # The answer's grammar has taken a token.
        self._is_past_response = False
        self._has_ended = False
        if not parser.element and (self._answer or self._must_call):
            self._force(f"{OPEN}response{SEP}")

    def allowed(self) -> Allowed:
        element = self._parser.element
        if not self._forced and self._must_close(element):
            self._forced.append(self._close)
        if self._forced:
            return Allowed(only=self._forced[0], forced=list(self._forced))
        if self._matcher:
            return self._allowed_by(self._matcher)
        if element == "response" and self._answer_matcher:
            return self._allowed_in_answer()
        if element in ("think", "response"):
            return Allowed(banned=self._banned)
        if self._has_ended:
            return Allowed(mask=self._mask_of(self._stop_tokens))
        if self._is_past_response and (self._calls or self._answer):
            return self._allowed_after_response()
        return Allowed()

    def advance(self, token: int, preferred: bool = False) -> None:
        parser = self._parser
        if self._forced:
            self._forced.popleft()
        if self._forced:
            return
        is_in_answer = parser.element == "response" and parser.previous_state is ParserState.ANSWER
        if self._matcher:
            if token not in self._stop_tokens:  # with `ignore_eos`, the end is simply repeated
                self._matcher.consume_token(token)
        elif token in (self._open, self._close):
            self._finish_tag(token)
        elif parser.element == "tools":
            self._matcher = self._calls_matcher
        elif parser.state is parser.previous_state is ParserState.REASONING:
            self._reasoning_tokens += 1
        elif self._answer_matcher and is_in_answer and token not in self._stop_tokens:
            self._answer_matcher.consume_token(token)
            self._has_answer = True

    def _must_close(self, element: str) -> bool:
        if element == "think":
            return self._budget is not None and self._reasoning_tokens >= self._budget
        return element == "response" and self._must_call

    def _finish_tag(self, marker: int) -> None:
        """Only one tag can follow a marker at each place."""
        if self._parser.element == "think":
            self._force(f"think{SEP}{OPEN}response{SEP}")
        elif self._parser.element == "response":
            self._force(f"response{SEP}")
            self._is_past_response = True
        elif self._is_past_response and (self._calls or self._answer):
            self._force(f"tools{SEP}" if marker == self._open else f"message{SEP}")
            self._has_ended = marker == self._close

    def _allowed_in_answer(self) -> Allowed:
        """The model ends an answer by closing it, and leaves it empty if it means to call a tool."""
        assert self._answer_matcher
        allowed = self._allowed_by(self._answer_matcher)
        if not (self._answer_matcher.is_accepting() or (self._calls and not self._has_answer)):
            return allowed
        assert allowed.mask is not None
        mask = bytearray(allowed.mask)
        mask[self._close // 8] |= 1 << self._close % 8
        return Allowed(mask=bytes(mask))

    def _allowed_after_response(self) -> Allowed:
        owes_answer = self._answer_matcher is not None and not self._answer_matcher.is_accepting()
        if self._must_call or owes_answer:
            return Allowed(only=self._open)
        if self._has_answer or not self._calls:
            return Allowed(only=self._close)
        return Allowed(mask=self._mask_of([self._open, self._close]))

    def _force(self, markup: str) -> None:
        self._forced += self._parser.tokenizer.encode_output(markup)


def _unescaped(attribute: str) -> str:
    return attribute.replace("&quot;", '"').replace("&amp;", "&")
