"""Splits a model's output into reasoning, answer and tool calls as it is written."""

import codecs
from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import Any

from moonlet.inputs.chat.calls import CallEvent, CallWriter, JsonCallReader, tagged_name
from moonlet.inputs.chat.events import Reasoning, Text
from moonlet.inputs.chat.markers import JsonCalls, Markers, TaggedCalls, Thinking, XmlCalls
from moonlet.inputs.chat.scanner import Scanner
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.chat.xml_calls import XmlCallReader

Piece = Reasoning | Text | CallEvent


class State(IntEnum):
    REASONING = auto()
    ANSWER = auto()
    SECTION = auto()  # between tagged calls
    NAME = auto()
    ARGUMENTS = auto()
    OPENED = auto()  # after the opener of a call in JSON or XML
    CALL = auto()


def _transitions(markers: Markers) -> dict[State, dict[str, State]]:
    """The markers that each state listens for. One that leads to the same state is just dropped."""
    prose: dict[str, State] = {}
    table = {State.REASONING: prose, State.ANSWER: prose}
    if thinking := markers.thinking:
        prose |= {thinking.open: State.REASONING, thinking.close: State.ANSWER}
    match markers.calls:
        case TaggedCalls() as calls:
            inside = {calls.section: State.SECTION, calls.call: State.NAME, calls.end_section: State.ANSWER}
            prose |= inside | {calls.arguments: State.ANSWER, calls.end_call: State.ANSWER}
            inside |= {calls.end_call: State.SECTION, calls.arguments: State.SECTION}
            table |= dict.fromkeys([State.SECTION, State.ARGUMENTS], inside)
            table[State.NAME] = inside | {calls.arguments: State.ARGUMENTS}
        case JsonCalls() | XmlCalls() as calls:
            prose |= dict.fromkeys(calls.openers, State.OPENED)
            prose |= {calls.closer: State.ANSWER} if calls.closer else {}
    return table


def _prompt_ends_with(thinking: Thinking | None, tokenizer: Tokenizer, prompt: Sequence[int]) -> tuple[bool, bool]:
    """Whether it ends with the marker that opens reasoning, and whether with the one that closes it."""
    if thinking is None:
        return False, False
    ending = tokenizer.decode(prompt[-16:]).rstrip("\n")
    return ending.endswith(thinking.open), ending.endswith(thinking.close)


class Parser:
    """A marker that is a control token counts only as that token, so a model can still write about it.

    Any other marker is looked for in the text, however tokens cut it.
    """

    def __init__(
        self,
        markers: Markers,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """The end of the `prompt` tells where the reply starts, since a template may ignore the thinking switch."""
        reasoning, closed = _prompt_ends_with(markers.thinking, tokenizer, prompt)
        self.markers, self.thought = markers, reasoning or closed
        self.state = self.previous_state = State.REASONING if reasoning else State.ANSWER
        self.after_marker = ""  # what followed the last marker within its token
        self.calls = CallWriter()
        self.tokenizer, self._table = tokenizer, _transitions(markers)
        self._spelled = {
            state: [m for m in moves if m not in tokenizer.control] for state, moves in self._table.items()
        }
        self._tokens = {tokenizer.control[m]: m for m in self._table[State.ANSWER] if m in tokenizer.control}
        self._padding = "\n" if markers.thinking and markers.thinking.padded else ""

        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token may end inside a character
        self._scanner = Scanner()
        self._tools = tools
        self._reader: JsonCallReader | XmlCallReader = JsonCallReader(self.calls)
        self._held = ""  # a call's name, or text that the next marker decides about
        self._skip = self._padding if reasoning else ""  # characters to drop until other text comes

    def feed(self, token: int, hidden: bool = False) -> list[Piece]:
        """A `hidden` token has no text, but is still a marker if it is one."""
        self.previous_state, self.after_marker = self.state, ""
        if marker := self._tokens.get(token):
            return self._flush() + self._switch(marker)
        return self._read(self._utf8.decode(b"" if hidden else self.tokenizer.bytes_of(token)))

    def finish(self, complete: bool) -> list[Piece]:
        """Release what was held back. A reply that is not `complete` was cut off."""
        pieces = self._flush()
        if self.state is State.ANSWER and self._held:
            pieces.append(Text(self._held))
        elif self.state is State.OPENED:
            pieces += self._not_a_call() if complete else []
        return pieces + (self.calls.end() if complete else [])

    def _flush(self) -> list[Piece]:
        return self._read(self._utf8.decode(b"", final=True)) + self._write(self._scanner.flush())

    def _read(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        while text:
            if self.state is State.OPENED:
                body = text.lstrip()
                self._held += text[: len(text) - len(body)]
                if text := body:
                    if reader := self._reader_of(body[0]):
                        self.state, self._reader, self._held = State.CALL, reader, ""
                    else:
                        pieces += self._not_a_call()
            elif self.state is State.CALL:
                events, rest = self._reader.feed(text)
                pieces += events
                text = rest or ""
                if rest is not None:
                    self.state, self._skip = State.ANSWER, " \n\r\t"
            else:
                before, marker, text = self._scanner.feed(text, self._spelled[self.state])
                self.after_marker = text
                pieces += self._write(before) + (self._switch(marker) if marker else [])
        return pieces

    def _reader_of(self, first: str) -> JsonCallReader | XmlCallReader | None:
        """For a call that begins with this character, if one can."""
        if isinstance(self.markers.calls, XmlCalls) and first == "<":
            return XmlCallReader(self.calls, self._tools)
        return JsonCallReader(self.calls) if first in "{[" else None

    def _not_a_call(self) -> list[Piece]:
        held, self._held, self.state = self._held, "", State.ANSWER
        return self._write(held)

    def _write(self, text: str) -> list[Piece]:
        if self.state is State.NAME:
            self._held += text
        elif self.state is State.ARGUMENTS:
            return [*self.calls.arguments(text)]
        elif self.state in (State.REASONING, State.ANSWER) and (text := text.lstrip(self._skip)):
            self._skip = ""
            body = text.rstrip(self._padding)
            text, self._held = (self._held + body, text[len(body) :]) if body else ("", self._held + text)
            return [Reasoning(text) if self.state is State.REASONING else Text(text)] if text else []
        return []

    def _switch(self, marker: str) -> list[Piece]:
        # Inside a call in JSON or XML only a control token gets here, and it ends the call.
        state = self._table.get(self.state, self._table[State.ANSWER]).get(marker, self.state)
        if state is self.state and state is not State.NAME:
            return []
        named = self.state is State.NAME and tagged_name(self._held)
        events = self.calls.start(named) if named else []
        if state is not State.ARGUMENTS:
            events += self.calls.end()
        elif not named:
            state = State.SECTION
        self._skip = " \n\r\t" if self.calls.count else self._padding
        # If no call follows an opener that was only text, it was part of the answer after all.
        self._held = marker if state is State.OPENED and marker not in self.tokenizer.control else ""
        self.state = state
        return [*events]
