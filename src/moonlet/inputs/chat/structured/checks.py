"""The last guard: a finished output is checked against its whole schema, so that a wrong one is never a success."""

import json
from collections.abc import Callable, Mapping, Sequence

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.events import CallArguments, CallStart, Event, Finish, Text
from moonlet.inputs.chat.structured.schemas import Schema
from moonlet.inputs.chat.structured.validation import find_violation

Check = Callable[[str], None]  # raises `RequestError` for a text that does not fit


class OutputChecker:
    """Follows one reply's events, and checks each call and the answer when they end."""

    def __init__(self, answer_check: Check | None, call_checks: Mapping[str, Check]) -> None:
        self._answer_check = answer_check
        self._call_checks = call_checks
        self._answer: list[str] = []
        self._call_check: Check | None = None  # for the call being written
        self._arguments: list[str] = []

    def observe(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case Text() if self._answer_check:
                    self._answer.append(event.text)
                case CallArguments() if self._call_check:
                    self._arguments.append(event.text)
                case CallStart():
                    self._check_call()
                    self._call_check = self._call_checks.get(event.name)
                    self._arguments = []
                case Finish(reason="tool_calls"):
                    self._check_call()
                # An answer that the request's own stop string or stop token cut short is not finished.
                case Finish(reason="stop", stop_reason=None) if self._answer_check:
                    self._answer_check("".join(self._answer))

    def _check_call(self) -> None:
        if self._call_check:
            self._call_check("".join(self._arguments))


def parse_json(text: str, subject: str, param: str) -> object:
    """The JSON value that the text starts with. What follows it, such as the text of the end token, is passed over."""
    try:
        return json.JSONDecoder().raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError):
        raise RequestError(f"{subject} ended without JSON that can be checked against the schema", param) from None


def check_json(value: object, schema: Schema, subject: str, param: str) -> None:
    try:
        violation = find_violation(value, schema)
    except RecursionError:
        raise RequestError(f"{subject} is nested too deeply to be checked against the schema", param) from None
    if violation:
        reason = f"{subject} breaks the schema's `{violation.keyword}`, which can only be checked once it is written"
        raise RequestError(reason, param, detail="at /" + "/".join(map(str, violation.path)))
