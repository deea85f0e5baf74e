"""Reads a call of Qwen3-Coder's out of streaming text, and passes its arguments on as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from moonlet.inputs.chat import schemas
from moonlet.inputs.chat.calls import CallEvent, CallWriter
from moonlet.inputs.chat.scanner import Scanner

# By what is being read: the texts that can end it, and what each leads to.
_STEPS = {
    "start": {"<function=": "name"},
    "name": {">": "between"},
    "between": {"<parameter=": "key", "</function>": "end"},
    "key": {">\n": "value"},
    "value": {"\n</parameter>\n": "between"},
}


class XmlCallReader:
    """Values have no quotes, so only the tool's schema tells the number 5 from the string "5"."""

    def __init__(self, writer: CallWriter, tools: Sequence[Mapping[str, Any]]) -> None:
        self._writer, self._scanner = writer, Scanner()
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._schema: schemas.Schema = {}
        self._step, self._separator = "start", "{"
        self._pieces: list[str] = []
        self._types: set[str] = set()  # that the value being read may have

    def feed(self, text: str) -> tuple[list[CallEvent], str | None]:
        """The events, and once the call is complete, the text after it."""
        events: list[CallEvent] = []
        while text and self._step != "end":
            before, found, text = self._scanner.feed(text, _STEPS[self._step])
            if self._step == "value" and self._types == {"string"}:  # a whole file may be on its way
                events += self._writer.arguments(_json(before)[1:-1])
            else:
                self._pieces.append(before)
            if found:
                piece, self._pieces, self._step = "".join(self._pieces), [], _STEPS[self._step][found]
                events += self._complete(piece, found)
        return events, text if self._step == "end" else None

    def _complete(self, piece: str, found: str) -> list[CallEvent]:
        match found:
            case ">":
                self._schema = self._schemas.get(piece, {})
                return self._writer.start(piece)
            case ">\n":
                self._types = schemas.types(schemas.members(self._schema)[0].get(piece), self._schema)
                separator, self._separator = self._separator, ", "
                return self._writer.arguments(f"{separator}{_json(piece)}: " + '"' * (self._types == {"string"}))
            case "\n</parameter>\n":
                return self._writer.arguments('"' if self._types == {"string"} else _typed(piece, self._types))
            case "</function>":
                return self._writer.arguments("{}" if self._separator == "{" else "}") + self._writer.end()
        return []


def _typed(text: str, types: set[str]) -> str:
    """As JSON. The template writes past values as Python prints them, and the model imitates that."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        spelled = _json(value)
    except (ValueError, RecursionError):
        return _json(text)
    return spelled if schemas.type_of(value) in types - {"string"} else _json(text)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
