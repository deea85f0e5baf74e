"""Adjusts JSON schemas before they become grammars."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = Any  # an object, or true or false

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_EXTENDING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}
_STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "$defs", "definitions", "$ref"}


def rewritten(schema: Schema, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Schema:
    """Apply `change` to every schema inside, the innermost first. A property may be named like a keyword."""
    if not isinstance(schema, dict):
        return schema
    inner = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            inner[key] = {name: rewritten(member, change) for name, member in value.items()}
        elif key in _LISTED and isinstance(value, list):
            inner[key] = [rewritten(member, change) for member in value]
        elif key in _SINGLE:
            inner[key] = rewritten(value, change)
    return change(inner)


def closed(schema: Schema) -> Schema:
    """Objects that list their properties get no others. The schema allows them, but a model that has
    finished would otherwise be free to go on inventing keys.
    """
    composed = False

    def close(part: dict[str, Any]) -> dict[str, Any]:
        nonlocal composed
        properties, required = part.get("properties"), part.get("required", [])
        composed |= "allOf" in part or bool(properties and part.keys() & _EXTENDING)
        listed = (
            isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required)
        )
        return {"additionalProperties": False} | part if properties and listed else part

    result = rewritten(schema, close)
    return schema if composed else result  # parts that are merged each know only some of the properties


def in_writing_order(schema: Schema, by_name: bool) -> Schema:
    """A grammar fixes the order of keys, and a model that has passed an optional one cannot go back to it.
    Models write the required ones first.
    """

    def order(part: dict[str, Any]) -> dict[str, Any]:
        properties, required = part.get("properties"), part.get("required")
        if not isinstance(properties, dict):
            return part
        names = sorted(properties) if by_name else list(properties)
        names.sort(key=lambda name: not (isinstance(required, list) and name in required))
        return part | {"properties": {name: properties[name] for name in names}}

    return rewritten(schema, order)


def loosenings(schema: dict[str, Any], compiles: Callable[[Schema], bool]) -> Iterator[Schema]:
    """The schema, and then ever weaker ones, down to any object."""
    yield schema

    def usable(key: str, value: Any) -> bool:
        if key == "$ref":
            return isinstance(value, str) and value.startswith("#") and _resolves(schema, value)
        if key == "patternProperties":
            return isinstance(value, dict) and compiles({key: dict.fromkeys(value, True)})
        if key in (*_BY_NAME, *_LISTED, *_SINGLE):
            return isinstance(value, list if key in _LISTED else dict | bool)
        return key in ("description", "title", "default") or compiles({key: value})

    def without_unusable(part: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in part.items() if usable(key, value)}
        if "patternProperties" in part.keys() - kept.keys():
            kept.pop("additionalProperties", None)  # it would now forbid what the patterns allowed
        return kept

    yield (schema := rewritten(schema, without_unusable))
    yield rewritten(schema, lambda part: {key: value for key, value in part.items() if key in _STRUCTURE})
    yield {"type": "object"}


def _resolves(schema: Schema, reference: str) -> bool:
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            schema = schema[int(key)] if isinstance(schema, list) else schema[key]
        except (LookupError, TypeError, ValueError):
            return False
    return True
