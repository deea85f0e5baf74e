"""Splits a model's output into reasoning, answer and tool calls as it is written."""

import codecs
from collections.abc import Collection, Sequence
from enum import IntEnum, auto

from moonlet.inputs.chat.calls import CallEvent, CallWriter, JsonCallReader, NamedCallReader, tagged_name
from moonlet.inputs.chat.events import Reasoning, Text
from moonlet.inputs.chat.glm_calls import GlmCallReader
from moonlet.inputs.chat.markers import GlmCalls, LlamaCalls, Markers, MistralCalls, OpenedCalls, TaggedCalls, XmlCalls
from moonlet.inputs.chat.scanner import Scanner
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.chat.xml_calls import ParameterTypes, XmlCallReader

Piece = Reasoning | Text | CallEvent
CallReader = JsonCallReader | NamedCallReader | XmlCallReader

_WHITESPACE = " \n\r\t"
_PROMPT_ENDING_TOKENS = 16  # enough for any marker, even one that is spelled out


class ParserState(IntEnum):
    REASONING = auto()
    ANSWER = auto()
    SECTION = auto()  # between tagged calls
    NAME = auto()  # in a tagged call's name, or in the header of one of gpt-oss's messages
    ARGUMENTS = auto()  # in a tagged call's arguments
    OPENED = auto()  # after the opener of a call in JSON or XML
    CALL = auto()  # in a call in JSON or XML


def _transitions(markers: Markers, bare_openers: Collection[str]) -> dict[ParserState, dict[str, ParserState]]:
    """The markers that each state listens for, and where they lead. One that leads to the same state is dropped."""
    in_prose: dict[str, ParserState] = {}
    only_in_answer: dict[str, ParserState] = {}
    table = {}
    if markers.thinking:
        in_prose[markers.thinking.open] = ParserState.REASONING
        in_prose[markers.thinking.close] = ParserState.ANSWER

    calls = markers.calls
    if isinstance(calls, TaggedCalls):
        anywhere = {
            calls.section: ParserState.SECTION,
            calls.call: ParserState.NAME,
            calls.end_section: ParserState.ANSWER,
        }
        in_prose |= anywhere | {calls.arguments: ParserState.ANSWER, calls.end_call: ParserState.ANSWER}
        in_section = anywhere | {calls.arguments: ParserState.SECTION, calls.end_call: ParserState.SECTION}
        table[ParserState.SECTION] = in_section
        table[ParserState.ARGUMENTS] = in_section
        table[ParserState.NAME] = in_section | {calls.arguments: ParserState.ARGUMENTS}
    elif isinstance(calls, OpenedCalls):
        in_prose |= dict.fromkeys(calls.openers, ParserState.OPENED)
        if calls.closer:
            in_prose[calls.closer] = ParserState.ANSWER
        # In its reasoning, a model may write out a call that it is only considering.
        only_in_answer = dict.fromkeys(bare_openers, ParserState.OPENED)

    table[ParserState.REASONING] = in_prose
    table[ParserState.ANSWER] = in_prose | only_in_answer
    return table


class Parser:
    """A marker that is a control token counts only as that token, so a model can still write about it.

    Any other marker is looked for in the text, however tokens cut it.
    """

    def __init__(
        self,
        markers: Markers,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        parameter_types: ParameterTypes | None = None,
        tool_names: Collection[str] = (),
        starts_turn: bool = False,
    ) -> None:
        """The end of the `prompt` tells where the reply starts, since a template may ignore the thinking switch.

        If the reply `starts_turn`, the layout that a model writes before its first word is dropped.
        """
        self.markers = markers
        self.tokenizer = tokenizer
        self.tool_names = tool_names
        self._parameter_types = parameter_types

        thinking = markers.thinking
        ending = tokenizer.decode(prompt[-_PROMPT_ENDING_TOKENS:]).rstrip("\n") if thinking else ""
        starts_in_reasoning = thinking is not None and ending.endswith(thinking.open)
        self.prompt_has_thinking = thinking is not None and ending.endswith((thinking.open, thinking.close))
        self.state = ParserState.REASONING if starts_in_reasoning else ParserState.ANSWER
        self.previous_state = self.state  # before the latest token
        self.after_marker = ""  # the part of a call that came in the same token as its opener
        self.calls = CallWriter()

        opened = markers.calls if isinstance(markers.calls, OpenedCalls) else OpenedCalls(())
        self._bare_openers = frozenset(opened.bare_openers(tool_names))
        self._transitions = _transitions(markers, self._bare_openers)
        control = tokenizer.control
        self._marker_tokens = {control[each]: each for each in self._transitions[ParserState.ANSWER] if each in control}
        self._inner_tokens = {control[each] for each in opened.inner_markers if each in control}
        self._text_markers = {
            state: [marker for marker in moves if marker not in control] for state, moves in self._transitions.items()
        }
        self._padding = "\n" if thinking and thinking.padded else ""  # layout around markers, which is not text

        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token may end inside a character
        self._scanner = Scanner()
        self._reader: CallReader = JsonCallReader(self.calls)
        self._fenced_reader: NamedCallReader | None = None  # of a fenced call, until its arguments have ended
        self._held = ""  # a call's name, or text that the next marker decides about
        self._skipped = self._padding if starts_in_reasoning else ""  # characters to drop until other text comes
        if starts_turn and self.prompt_has_thinking:
            self._skipped = self._padding
        if starts_turn and tokenizer.adds_prefix_space:
            self._skipped += " "
        # Llama may put a semicolon between its calls.
        self._after_call = _WHITESPACE + ";" if isinstance(markers.calls, LlamaCalls) else _WHITESPACE

    @property
    def undecided_text(self) -> str:
        """The end of the text so far, if it may be the start of a marker."""
        return self._scanner.held

    def stop_looking_for_markers(self) -> None:
        """From now on the answer follows a grammar, so text that spells a marker is part of it."""
        self._text_markers[ParserState.ANSWER] = []

    def feed(self, token: int, hidden: bool = False) -> list[Piece]:
        """A `hidden` token has no text, but is still a marker if it is one."""
        self.previous_state = self.state
        self.after_marker = ""
        if self.state is ParserState.CALL and token in self._inner_tokens:
            return self._read(self._utf8.decode(self.tokenizer.bytes_of(token)))
        if token in self._marker_tokens:
            return self._flush() + self._follow(self._marker_tokens[token])
        return self._read(self._utf8.decode(b"" if hidden else self.tokenizer.bytes_of(token)))

    def prose_kind(self) -> type[Reasoning | Text] | None:
        """Returns the kind of piece that `feed` would now make of a token, whole and with no change of state.

        That holds for a token that is whole characters, is no control token, and has none of `marker_characters`.
        The caller may then skip `feed`. None means that something is held back, or that the reply is not in prose.
        """
        is_settled = self.previous_state is self.state and not self.after_marker
        if not is_settled or self._held or self._skipped or self._scanner.held or self._utf8.getstate()[0]:
            return None
        if self.state is ParserState.REASONING:
            return Reasoning
        return Text if self.state is ParserState.ANSWER else None

    @property
    def marker_characters(self) -> set[str]:
        """The characters with which a marker in the text, or its padding, may begin."""
        return {marker[0] for markers in self._text_markers.values() for marker in markers} | set(self._padding)

    def finish(self, complete: bool) -> list[Piece]:
        """Releases what was held back. A reply that is not `complete` was cut off."""
        pieces = self._flush()
        if self.state is ParserState.ANSWER and self._held:
            pieces.append(Text(self._held))
        if complete:
            if self.state is ParserState.OPENED:
                pieces += self._return_to_answer()
            pieces += self.calls.end()
        return pieces

    def _flush(self) -> list[Piece]:
        return self._read(self._utf8.decode(b"", final=True)) + self._write(self._scanner.flush())

    def _read(self, text: str) -> list[Piece]:
        """Each of the three readers takes some of the text, and returns its pieces and the rest."""
        pieces: list[Piece] = []
        while text:
            if self.state is ParserState.OPENED:
                new_pieces, text = self._read_after_opener(text)
            elif self.state is ParserState.CALL:
                new_pieces, text = self._read_call(text)
            else:
                new_pieces, text = self._read_until_marker(text)
            pieces += new_pieces
        return pieces

    def _read_until_marker(self, text: str) -> tuple[list[Piece], str]:
        before, marker, rest = self._scanner.feed(text, self._text_markers[self.state])
        pieces = self._write(before)
        if marker:
            pieces += self._follow(marker)
        if marker and marker in self._bare_openers:
            rest = marker + rest  # it is also the start of the call
        self.after_marker = rest
        return pieces, rest

    def _read_after_opener(self, text: str) -> tuple[list[Piece], str]:
        """The first character after the whitespace tells whether a call follows."""
        body = text.lstrip()
        self._held += text.removesuffix(body)
        if not body:
            return [], ""
        reader = self._reader_for(body[0])
        if reader is None:
            return self._return_to_answer(), body
        self._reader = reader
        self.state = ParserState.CALL
        self._held = ""
        return [], body

    def _reader_for(self, first_character: str) -> CallReader | None:
        call_format = self.markers.calls
        if first_character in "{[":
            return JsonCallReader(self.calls)
        if isinstance(call_format, XmlCalls) and first_character == "<":
            return XmlCallReader(self.calls, self._parameter_types)
        if isinstance(call_format, GlmCalls):
            return GlmCallReader(self.calls, self._parameter_types)
        if isinstance(call_format, MistralCalls):
            return NamedCallReader(self.calls)
        return None

    def _read_call(self, text: str) -> tuple[list[Piece], str]:
        events, rest = self._reader.feed(text)
        if rest is not None:
            self.state = ParserState.ANSWER
            self._skipped = self._after_call
        return list(events), rest or ""

    def _return_to_answer(self) -> list[Piece]:
        """No call followed the opener, so what was held back is part of the answer after all."""
        held = self._held
        self._held = ""
        self.state = ParserState.ANSWER
        return self._write(held)

    def _write(self, text: str) -> list[Piece]:
        if self.state is ParserState.NAME:
            self._held += text
        elif self.state is ParserState.ARGUMENTS:
            return self._write_arguments(text)
        elif self.state in (ParserState.REASONING, ParserState.ANSWER):
            return self._write_prose(text)
        return []

    def _write_arguments(self, text: str) -> list[Piece]:
        if not self._is_fenced:
            return list(self.calls.arguments(text))
        if self._fenced_reader is None:
            return []
        events, rest = self._fenced_reader.feed(text)
        if rest is not None:
            self._fenced_reader = None
        return list(events)

    @property
    def _is_fenced(self) -> bool:
        return isinstance(self.markers.calls, TaggedCalls) and self.markers.calls.fenced

    def _write_prose(self, text: str) -> list[Piece]:
        text = text.lstrip(self._skipped)
        if text:
            self._skipped = ""
        # Trailing newlines are held back, since a marker may follow and make them padding.
        body = text.rstrip(self._padding)
        if not body:
            self._held += text
            return []
        ready = self._held + body
        self._held = text[len(body) :]
        return [Reasoning(ready) if self.state is ParserState.REASONING else Text(ready)]

    def _follow(self, marker: str) -> list[Piece]:
        # Inside a call in JSON or XML only a control token gets here, and it ends the call.
        moves = self._transitions.get(self.state, self._transitions[ParserState.ANSWER])
        state = moves.get(marker, self.state)
        if state is self.state and state is not ParserState.NAME:
            return []

        name = tagged_name(self._held) if self.state is ParserState.NAME and not self._is_fenced else ""
        events = self.calls.start(name) if name else []
        if state is not ParserState.ARGUMENTS:
            events += self.calls.end()
        elif self._is_fenced:
            self._fenced_reader = NamedCallReader(self.calls)
        elif not name:
            state = ParserState.SECTION

        self._skipped = _WHITESPACE if self.calls.count else self._padding
        is_spelled_opener = state is ParserState.OPENED and marker not in self.tokenizer.control
        self._held = marker if is_spelled_opener else ""
        self.state = state
        return list(events)
