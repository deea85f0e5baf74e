"""Declares tools in the TypeScript-like form that K2 was trained on. Object keys must already be sorted."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Schema = Any  # a JSON schema: an object, or true or false

_NAMES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_NAMES_IN_LISTS = _NAMES | {"object": "{}", "array": "Array<any>"}
_PYTHON_TYPES = {"string": (str,), "number": (int, float), "integer": (int,), "boolean": (bool,), "null": (type(None),)}
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare(tools: Sequence[Mapping[str, Any]]) -> str | None:
    """Returns None if any schema has no such form. All the tools are then declared as JSON."""
    try:
        functions = "\n".join(_Function(tool["function"]).text() for tool in tools)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Function:
    def __init__(self, function: Mapping[str, Any]) -> None:
        self._function = function
        self._parameters = function.get("parameters") or {}
        self._recursive = False

    def text(self) -> str:
        parameters = self._object(self._parameters, "")
        interfaces = [
            f"{_comment(_description(schema), '')}interface {name} {self._type(schema, '')}\n"
            for name, schema in self._parameters.get("$defs", {}).items()
        ]
        if self._recursive:
            interfaces.insert(0, f"interface parameters {self._object(self._parameters, '', required_first=False)}\n")
            parameters = "parameters"
        description = _comment(self._function.get("description"), "")
        return f"{''.join(interfaces)}{description}type {self._function['name']} = (_: {parameters}) => any;"

    def _type(self, schema: Schema, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(member, indent) for member in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        if isinstance(schema["type"], list):
            return " | ".join(_NAMES_IN_LISTS[name] for name in schema["type"])
        if schema["type"] == "array":
            item = schema.get("items") or {}
            inner = indent + "  "
            notes = _notes(item, inner)
            if notes:
                return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
            return f"Array<{self._type(item, indent)}>"
        return self._object(schema, indent) if schema["type"] == "object" else _NAMES[schema["type"]]

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._recursive = True
            return "parameters"
        if not reference.startswith("#/$defs/") or reference.split("/")[-1] not in self._parameters["$defs"]:
            raise ValueError(reference)
        return reference.split("/")[-1]

    def _object(self, schema: Schema, indent: str, required_first: bool = True) -> str:
        required = set(schema.get("required", ()))
        properties = list(schema.get("properties", {}).items())
        if required_first:
            properties.sort(key=lambda item: item[0] not in required)
        inner = indent + "  "
        fields = [
            f"{_notes(field, inner)}{_default(field, inner)}"
            f"{inner}{name}{'' if name in required else '?'}: {self._type(field, inner)}"
            for name, field in properties
        ]
        others = schema.get("additionalProperties")
        if others is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _enum(schema: Schema) -> str:
    names = schema.get("type") or list(_PYTHON_TYPES)
    allowed = tuple({kind for name in (names if isinstance(names, list) else [names]) for kind in _PYTHON_TYPES[name]})
    if "type" in schema and not all(isinstance(value, allowed) for value in schema["enum"]):
        raise ValueError(schema)
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


def _description(schema: Schema) -> str | None:
    return schema.get("description") if isinstance(schema, dict) else None


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _notes(schema: Schema, indent: str) -> str:
    plain = (
        isinstance(schema, dict)
        and isinstance(schema.get("type"), str)
        and not schema.keys() & {"$ref", "anyOf", "enum"}
    )
    bounds = [f"{key}: {schema[key]}" for key in _BOUNDS.get(schema["type"], ()) if key in schema] if plain else []
    return _comment(_description(schema), indent) + (f"{indent}// {', '.join(bounds)}\n" if bounds else "")


def _default(schema: Schema, indent: str) -> str:
    value = schema.get("default") if isinstance(schema, dict) else None
    if value is None:
        return ""
    return f"{indent}// Default: {value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)}\n"
