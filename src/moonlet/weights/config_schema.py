"""Checks the contents of a checkpoint's JSON files against the typed configs that their readers declare.

People edit these files by hand. So a number or a truth value in quotes is taken for what it says, and a null counts
as absent, which is also how transformers saves a value that is not set. Keys that no config declares are ignored.
"""

import json
import re
import sys
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from moonlet.common.errors import LoadError

T = TypeVar("T")

_LARGEST_INT = 2**63 - 1

PositiveInt = Annotated[int, Meta(ge=1, le=_LARGEST_INT)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=_LARGEST_INT)]
FiniteFloat = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
PositiveFloat = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Probability = Annotated[float, Meta(ge=0, le=1)]
OneOrMoreNames = str | list[str]


class JsonConfig(msgspec.Struct):
    """The base of all typed configs. Their fields have the names of the keys in the file."""


def parse_config(contents: Any, schema: type[T], file: str, path: str = "") -> T:
    """`file` and `path` say where `contents` came from, for the error message."""
    try:
        return msgspec.convert(_without_nulls(contents), schema, strict=False)
    except msgspec.ValidationError as error:
        raise LoadError(_describe(str(error), contents, file, path)) from None


def as_list(value: T | list[T] | None) -> list[T]:
    """Many keys hold either one value or a list of them."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return value


def _describe(message: str, contents: Any, file: str, path: str) -> str:
    """msgspec's messages read like "Expected `int`, got `str` - at `$.text_config.hidden_size`"."""
    problem = message.partition(" - at ")[0]
    location = re.search(r"`\$([^`]*)`$", message)
    inner_path = location[1] if location else ""
    key = (path + inner_path).lstrip(".")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"{file} lacks {key + '.' if key else ''}{missing[1]}."
    value = _value_at(contents, inner_path)
    shown = "is wrong" if value is None else f"cannot be {json.dumps(value)[:60]}"
    return f"{key} in {file} {shown}: {problem[0].lower()}{problem[1:]}."


def _value_at(contents: Any, path: str) -> Any:
    """Returns None for a path through a list or a table of names, since msgspec does not give every step of those."""
    for key in path.split(".")[1:]:
        contents = contents.get(key) if isinstance(contents, dict) else None
    return contents
