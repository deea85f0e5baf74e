"""What a flag is, and a short way to list those that are not honoured."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from moonlet.config.engine import CHOICES

Treatment = Literal["honoured", "translated", "noticed", "refused"]


@dataclass(frozen=True)
class Flag:
    """`read` parses the value; a flag without one is a switch, and has a `--no-` form.

    An honoured flag sets the field of its name in the config or the command's options. A translated one `means` values
    for other fields. A noticed one has no effect, and a refused one stops the launch, unless its value is `harmless`.
    """

    names: str
    read: Callable[[str], Any] | None
    help: str
    treatment: Treatment = "honoured"
    many: bool = False
    harmless: Callable[[Any], bool] = lambda value: False
    means: Callable[[Any], dict[str, Any]] = lambda value: {}
    bare: bool = False  # its value may be left out

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def choices(self) -> Sequence[str] | None:
        return CHOICES.get(self.field)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(os.fsencode(text)), dict):
        raise ValueError("it must be a JSON object")
    return value


def noticed(reason: str, entries: str) -> list[Flag]:
    return [_flag(entry, reason, "noticed") for entry in entries.split()]


def refused(reason: str, entries: str) -> list[Flag]:
    return [_flag(entry, reason, "refused") for entry in entries.split()]


def _flag(entry: str, reason: str, treatment: Treatment) -> Flag:
    """An entry starts with the flag's names, joined by commas, and ends in what it takes:

    --switch    harmless when off        --flag=       one value
    --switch!   harmless when on         --flag=a|b    one value, harmless if it is one of these
    --flag=*    several values           --flag={}     JSON, harmless when empty
    """
    spelled, valued, values = entry.partition("=")
    names = spelled.removesuffix("!").replace(",", " ")
    if not valued:
        return Flag(names, None, reason, treatment, harmless=lambda value: bool(value) == spelled.endswith("!"))
    read = _json if values == "{}" else str
    return Flag(names, read, reason, treatment, values == "*", lambda value: str(value) in values.split("|"))


def _json(text: str) -> object:
    return json.loads(os.fsencode(text))
