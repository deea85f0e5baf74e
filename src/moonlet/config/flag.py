"""What a flag is. The parser, --help, docs/flags.md and the arguments of `LLM` all come from tables of these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from moonlet.common.errors import LoadError
from moonlet.config.engine import CHOICES
from moonlet.config.flag_values import json_list, json_object, json_value, speculation

# An honoured flag sets the field of its name in a config or in the command's options. A translated flag sets other
# fields. A noticed flag has no effect, and a refused flag stops the start.
Treatment = Literal["honoured", "translated", "noticed", "refused"]

# The values that the user has given, by their fields' names.
FlagValues = dict[str, Any]


@dataclass(frozen=True)
class Flag:
    names: str  # separated by spaces, with the main one first
    read: Callable[[str], Any] | None  # None for a switch, which also has a --no- form
    help: str
    treatment: Treatment = "honoured"
    many: bool = False  # it takes one value or more
    bare: bool = False  # its value may be left out
    harmless: tuple[object, ...] = ()  # the values with which a noticed or refused flag asks for nothing
    translate: Callable[[Any, FlagValues], None] | None = None  # takes its value, and changes the other values

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def choices(self) -> Sequence[str] | None:
        return CHOICES.get(self.field)

    @property
    def takes_json(self) -> bool:
        return self.read in (json_value, json_object, json_list, speculation)

    def parse(self, text: str) -> Any:
        assert self.read, "a switch has no text"
        try:
            return self.read(text)
        except (OSError, ValueError) as error:
            raise LoadError(f"{self.name} cannot be {text[:80]!r}: {error}.") from None

    def is_harmless(self, value: object) -> bool:
        if value in (None, "", {}, [], ()):
            return True
        # A script passes numbers where a command line has text.
        return value in self.harmless or str(value) in self.harmless


def set_path(values: FlagValues, path: Sequence[str], value: object) -> None:
    """Sets a key inside a JSON flag. The mappings on the way are copied, since a script may own them."""
    *parents, last = path
    for key in parents:
        inner = values.get(key)
        values[key] = dict(inner) if isinstance(inner, dict) else {}
        values = values[key]
    values[last] = value
