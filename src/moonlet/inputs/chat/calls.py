"""Reads tool calls out of streaming text, in time linear in its length."""

import json
import re
import uuid

from moonlet.inputs.chat.events import CallArguments, CallStart

CallEvent = CallStart | CallArguments


class CallWriter:
    """Numbers the calls, and passes on their arguments without the whitespace around them."""

    def __init__(self) -> None:
        self.count = 0
        self._is_open = False
        self._has_arguments = False
        self._trailing_space = ""  # held back until more text shows that it is not the end

    def start(self, name: str) -> list[CallEvent]:
        # The id is random, because agents that trim their history discard a call whose id they have seen.
        events = [*self.end(), CallStart(self.count, f"call_{uuid.uuid4().hex[:24]}", name)]
        self.count += 1
        self._is_open = True
        self._has_arguments = False
        self._trailing_space = ""
        return events

    def arguments(self, text: str) -> list[CallEvent]:
        if not self._has_arguments:
            text = text.lstrip()
        body = text.rstrip()
        if not body:
            self._trailing_space += text
            return []
        event = CallArguments(self.count - 1, self._trailing_space + body)
        self._trailing_space = text[len(body) :]
        self._has_arguments = True
        return [event]

    def end(self) -> list[CallEvent]:
        """A call that had no arguments gets an empty object."""
        is_empty = self._is_open and not self._has_arguments
        self._is_open = False
        return [CallArguments(self.count - 1, "{}")] if is_empty else []


def tagged_name(call_id: str) -> str:
    """The function's name in an id such as Kimi's `functions.NAME:3`. DeepSeek writes the bare name."""
    return re.sub(r":\d+$", "", call_id.strip().removeprefix("functions."))


class JsonCallReader:
    """Follows one JSON value: a call, or a list of calls. A call's keys may come in either order."""

    def __init__(self, writer: CallWriter) -> None:
        self._writer = writer
        self._nesting = _Nesting()
        self._call_depth = 0  # the depth of a call's own keys: 1, or 2 in a list
        self._begin_call()

    def feed(self, text: str) -> tuple[list[CallEvent], str | None]:
        """Returns the events, and once the value is complete, the text after it. The value starts with `{` or `[`."""
        events: list[CallEvent] = []
        nesting = self._nesting
        if not self._call_depth:
            self._call_depth = 2 if text.startswith("[") else 1
        for index, character in enumerate(text):
            if nesting.depth == self._call_depth and not nesting.in_string and character in ":,}":
                events += self._end_key_or_value(character)
            elif nesting.depth >= self._call_depth:
                self._characters.append(character)
            nesting.follow(character)
            if not nesting.depth:
                return events, text[index + 1 :]
        if self._has_name and self._key == "arguments":
            events += self._writer.arguments(self._take_text())
        return events, None

    def _begin_call(self) -> None:
        self._characters: list[str] = []  # of the key or value being read
        self._key: str | None = None
        self._has_name = False
        self._early_arguments = ""  # those that came before the name

    def _end_key_or_value(self, punctuation: str) -> list[CallEvent]:
        text = self._take_text()
        if punctuation == ":":
            key = _string_value(text)
            self._key = "arguments" if key == "parameters" else key
            return []

        events = []
        if self._key == "name" and not self._has_name and _string_value(text):
            self._has_name = True
            events += self._writer.start(_string_value(text))
            events += self._writer.arguments(self._early_arguments)
        elif self._key == "arguments" and self._has_name:
            events += self._writer.arguments(text)
        elif self._key == "arguments":
            self._early_arguments = text
        self._key = None
        if punctuation == "}":
            events += self._writer.end()
            self._begin_call()
        return events

    def _take_text(self) -> str:
        text = "".join(self._characters)
        self._characters = []
        return text


class NamedCallReader:
    """Follows a call that has its name before its JSON arguments: DeepSeek-V3's, and that of Mistral's later models."""

    def __init__(self, writer: CallWriter) -> None:
        self._writer = writer
        self._head: list[str] | None = []  # all that stands before the arguments, or None once they have begun
        self._nesting = _Nesting()

    def feed(self, text: str) -> tuple[list[CallEvent], str | None]:
        """Returns the events, and once the arguments are complete, the text after them."""
        events: list[CallEvent] = []
        if self._head is not None:
            head, brace, rest = text.partition("{")
            self._head.append(head)
            if not brace:
                return [], None
            name = re.split(r"[\s\[`]", "".join(self._head).strip())[0]
            self._head = None
            text = brace + rest
            if not name:
                return [], text
            events += self._writer.start(name)
        for index, character in enumerate(text):
            self._nesting.follow(character)
            if not self._nesting.depth:
                return [*events, *self._writer.arguments(text[: index + 1]), *self._writer.end()], text[index + 1 :]
        return events + self._writer.arguments(text), None


class _Nesting:
    """Where a place in a JSON text is."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._after_backslash = False

    def follow(self, character: str) -> None:
        if self._after_backslash:
            self._after_backslash = False
        elif self.in_string:
            self.in_string = character != '"'
            self._after_backslash = character == "\\"
        elif character == '"':
            self.in_string = True
        elif character in "{[":
            self.depth += 1
        elif character in "}]":
            self.depth -= 1


def _string_value(text: str) -> str:
    """Empty unless the text is a JSON string."""
    try:
        return str(json.loads(text)) if text.lstrip().startswith('"') else ""
    except ValueError:
        return ""
