"""Reads one of Qwen3-Coder's XML calls out of streaming text, and passes its arguments on as JSON."""

import json
from collections.abc import Callable
from typing import NoReturn

from moonlet.inputs.chat.calls import CallEvent, CallWriter
from moonlet.inputs.chat.markers import XmlCalls
from moonlet.inputs.chat.scanner import Scanner
from moonlet.inputs.chat.structured.schemas import type_of

# From a function's name and a key, the JSON types that the value may have. Empty if nothing is known.
ParameterTypes = Callable[[str, str], set[str]]

# By what is being read: the texts that can end it, and what each leads to.
_STEPS = {
    "start": {XmlCalls.bare_opener: "name"},
    "name": {">": "between"},
    "between": {"<parameter=": "key", "</function>": "end"},
    "key": {">\n": "value"},
    "value": {"\n</parameter>\n": "between"},
}
# The template writes past values as Python prints them, and the model imitates that.
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


class XmlCallReader:
    """Values have no quotes, so only the tool's schema tells the number 5 from the string "5"."""

    steps = _STEPS

    def __init__(self, writer: CallWriter, parameter_types: ParameterTypes | None) -> None:
        self._writer = writer
        self._parameter_types = parameter_types
        self._scanner = Scanner()
        self._step = next(iter(self.steps))
        self._pieces: list[str] = []  # of what is being read
        self._name = ""
        self._has_parameters = False
        self._value_types: set[str] = set()

    def feed(self, text: str) -> tuple[list[CallEvent], str | None]:
        """Returns the events, and once the call is complete, the text after it."""
        events: list[CallEvent] = []
        while text and self._step != "end":
            before, ending, text = self._scanner.feed(text, self.steps[self._step])
            if self._step == "value" and self._value_types == {"string"}:
                # A string is passed on as it comes, since it may be a whole file.
                events += self._writer.arguments(_json_string(before)[1:-1])
            else:
                self._pieces.append(before)
            if ending:
                next_step = self.steps[self._step][ending]
                events += self._end_step("".join(self._pieces), next_step)
                self._pieces = []
                self._step = next_step
        return events, text if self._step == "end" else None

    def _end_step(self, text: str, next_step: str) -> list[CallEvent]:
        if self._step == "name":
            self._name = text
            return self._writer.start(text)
        if self._step == "key":
            self._value_types = self._parameter_types(self._name, text) if self._parameter_types else set()
            separator = ", " if self._has_parameters else "{"
            quote = '"' if self._value_types == {"string"} else ""
            self._has_parameters = True
            return self._writer.arguments(f"{separator}{_json_string(text)}: {quote}")
        if self._step == "value":
            is_string = self._value_types == {"string"}
            return self._writer.arguments('"' if is_string else typed_value(text, self._value_types))
        if next_step == "end":
            return self._writer.arguments("}" if self._has_parameters else "{}") + self._writer.end()
        return []


def typed_value(text: str, types: set[str]) -> str:
    """The text itself if it is JSON of one of the types, and otherwise the JSON string that holds it."""
    spelled = _PYTHON_SPELLINGS.get(text, text)
    try:
        value_type = type_of(json.loads(spelled, parse_constant=_refuse_constant))
    except (ValueError, RecursionError):
        return _json_string(text)
    is_allowed = value_type in types or not types
    return spelled if is_allowed and value_type != "string" else _json_string(text)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
