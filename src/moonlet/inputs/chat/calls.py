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
        self._open = self._written = False
        self._spaces = ""

    def start(self, name: str) -> list[CallEvent]:
        # A random id, because agents that trim their history discard a call whose id they have seen.
        events = [*self.end(), CallStart(self.count, f"call_{uuid.uuid4().hex[:24]}", name)]
        self.count += 1
        self._open, self._written, self._spaces = True, False, ""
        return events

    def arguments(self, text: str) -> list[CallEvent]:
        text = text if self._written else text.lstrip()
        if not (body := text.rstrip()):
            self._spaces += text
            return []
        piece, self._spaces, self._written = self._spaces + body, text[len(body) :], True
        return [CallArguments(self.count - 1, piece)]

    def end(self) -> list[CallEvent]:
        empty, self._open = self._open and not self._written, False
        return [CallArguments(self.count - 1, "{}")] if empty else []


def tagged_name(id: str) -> str:
    return re.sub(r":\d+$", "", id.strip().removeprefix("functions."))


class JsonCallReader:
    """Follows one JSON value: a call, or a list of calls. A call's keys may come in either order."""

    def __init__(self, writer: CallWriter) -> None:
        self._writer = writer
        self._depth = self._call_depth = 0
        self._in_string = self._escaped = False
        self._begin_call()

    def feed(self, text: str) -> tuple[list[CallEvent], str | None]:
        """The events, and once the value is complete, the text after it. The value starts with `{` or `[`."""
        events: list[CallEvent] = []
        self._call_depth = self._call_depth or (2 if text.startswith("[") else 1)
        for index, character in enumerate(text):
            if self._depth == self._call_depth and not self._in_string and character in ":,}":
                events += self._punctuation(character)
            elif self._depth >= self._call_depth:
                self._piece.append(character)
            self._track(character)
            if not self._depth:
                return events, text[index + 1 :]
        if self._named and self._key == "arguments":
            events += self._writer.arguments(self._take())
        return events, None

    def _begin_call(self) -> None:
        self._piece: list[str] = []  # the key or value being read
        self._key: object = None
        self._named, self._early_arguments = False, ""

    def _punctuation(self, character: str) -> list[CallEvent]:
        piece, events = self._take(), []
        if character == ":":
            self._key = {"parameters": "arguments"}.get(key := _string(piece), key)
            return []
        if self._key == "name" and not self._named and (name := _string(piece)):
            self._named = True
            events += self._writer.start(name) + self._writer.arguments(self._early_arguments)
        elif self._key == "arguments" and self._named:
            events += self._writer.arguments(piece)
        elif self._key == "arguments":
            self._early_arguments = piece
        self._key = None
        if character == "}":
            events += self._writer.end()
            self._begin_call()
        return events

    def _take(self) -> str:
        piece, self._piece = "".join(self._piece), []
        return piece

    def _track(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        else:
            self._depth += (character in "{[") - (character in "}]")


def _string(text: str) -> str:
    try:
        return str(json.loads(text)) if text.lstrip().startswith('"') else ""
    except ValueError:
        return ""
