"""Adjusts JSON schemas before they become grammars."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = Any  # an object, or true or false

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_EXTENDING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}
_STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "$defs", "definitions", "$ref"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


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
        properties = part.get("properties")
        composed |= _merges(part) or bool(properties and part.keys() & _EXTENDING)
        listed = _names(part, "required") <= _names(part, "properties")
        return {"additionalProperties": False} | part if properties and listed else part

    result = rewritten(schema, close)
    return schema if composed else result  # parts that are merged each know only some of the properties


def in_writing_order(schema: Schema, by_name: bool) -> Schema:
    """For the objects whose order of keys a grammar has to fix. Models write the required ones first."""

    def order(part: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(properties := part.get("properties"), dict):
            return part
        required = _names(part, "required")
        names = sorted(sorted(properties) if by_name else properties, key=lambda name: name not in required)
        return part | {"properties": {name: properties[name] for name in names}}

    return rewritten(schema, order)


def widest(schema: Schema) -> int:
    """The most keys that one of its objects can name. Where parts are merged, that is all their keys."""
    parts: list[dict[str, Any]] = []

    def note(part: dict[str, Any]) -> dict[str, Any]:
        parts.append(part)
        return part

    rewritten(schema, note)
    keys = [_names(part, "properties") | _names(part, "required") for part in parts]
    return len(set().union(*keys)) if any(map(_merges, parts)) else max(map(len, keys))


def loosenings(schema: dict[str, Any], compiles: Callable[[Schema], bool]) -> Iterator[Schema]:
    """The schema, and then ever weaker ones, down to any object."""
    yield schema

    def usable(key: str, value: Any) -> bool:
        if key == "$ref":
            return isinstance(value, str) and referent(schema, value) is not None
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


def members(schema: Schema) -> tuple[dict[str, Schema], int]:
    """The schemas of an object's keys, the required ones first, and how many those are."""
    properties = given if isinstance(given := schema.get("properties"), dict) else {}
    required, others = _names(schema, "required"), schema.get("additionalProperties", True)
    unlisted = dict.fromkeys(sorted(required - properties.keys()), others)
    return dict(sorted((properties | unlisted).items(), key=lambda item: item[0] not in required)), len(required)


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def types(schema: Schema, root: Schema) -> set[str]:
    """The types that a value may have, as far as the schema plainly says. An integer is a number."""
    found, pending, seen = set(), [schema], set()
    for part in pending:
        part = part if isinstance(part, dict) else {}
        choices = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
        values = [part["const"]] if "const" in part else part.get("enum")
        if names := {part["type"]} if isinstance(part.get("type"), str) else _names(part, "type"):
            found |= {"number" if name == "integer" else name for name in names}
        elif isinstance(values, list):
            found |= set(map(type_of, values))
        elif isinstance(choices, list):
            pending += choices
        elif isinstance(reference := part.get("$ref"), str) and reference not in seen:
            seen.add(reference)
            pending.append(referent(root, reference))
        else:
            found |= {*_TYPES.values(), "null"}
    return found


def _merges(part: dict[str, Any]) -> bool:
    """Generators also wrap a single reference in `allOf`, just to give it a description."""
    members = part.get("allOf")
    return isinstance(members, list) and len(members) > 1


def _names(part: dict[str, Any], keyword: str) -> set[str]:
    return set(map(str, names)) if isinstance(names := part.get(keyword), list | dict) else set()


def referent(schema: Schema, reference: str) -> Schema | None:
    """The part of `schema` that a `$ref` points to, if it is a JSON pointer and there is one."""
    start, *steps = reference.split("/")
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            schema = schema[int(key)] if isinstance(schema, list) else schema[key]
        except (LookupError, TypeError, ValueError):
            return None
    return schema if start == "#" else None
