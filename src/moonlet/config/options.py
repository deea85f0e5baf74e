"""What the configs share: fields with bounds, and the check of those bounds."""

import hashlib
import math
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from moonlet.common.errors import LoadError

T = TypeVar("T")


def option(default: T, *, minimum: int | None = None, per_machine: bool = False) -> T:
    """Declares a field of a config.

    A split model runs with rank 0's options, except for those that are `per_machine`, such as paths and thread counts.
    """
    return field(default=default, metadata={"minimum": minimum, "per_machine": per_machine})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of each config. A field is the `moonlet serve` flag of the same name, described in docs/flags.md."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None:
                _check(each, value)


def choices_of(option: Field[Any]) -> tuple[str, ...]:
    """Returns the values of a field that is a `Literal` or an optional one. Other fields have none."""
    for annotation in (option.type, *get_args(option.type)):
        if get_origin(annotation) is Literal:
            return get_args(annotation)
    return option.metadata.get("choices", ())


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _check(option: Field[Any], value: object) -> None:
    flag = flag_name(option.name)
    choices = choices_of(option)
    if choices and value not in choices:
        raise LoadError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")
    minimum = option.metadata.get("minimum")
    if minimum is None:
        return
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise LoadError(f"{flag} must be a number of at least {minimum}, not {value!r}.")
    if value < minimum:
        raise LoadError(f"{flag} must be at least {minimum}, not {value}.")
