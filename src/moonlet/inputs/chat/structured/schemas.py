"""Reads a JSON schema of any draft from 4 to 2020-12 into one standard form.

The standard form has only the keywords of 2020-12 that constrain a value, each known to be well formed. A `$ref` holds
a `SchemaReference` to its target and a pattern is a compiled `Pattern`, so every subschema stands on its own.
"""

import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from moonlet.inputs.chat.structured.patterns import Pattern

if TYPE_CHECKING:
    from referencing._core import Resolver

Keywords = dict[str, Any]
Schema = Keywords | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PYTHON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}

_ONE_SCHEMA = ("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "dependentSchemas")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = tuple(end + what for what in ("Length", "Items", "Contains", "Properties") for end in ("min", "max"))
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties")
_STEPS_PER_PATTERN = 200
_LARGEST_BOUND = 10**309  # above any float


class SchemaError(ValueError):
    """A keyword is malformed or cannot be enforced. The `detail` may quote the schema."""

    def __init__(self, keyword: str, problem: str, detail: str = "") -> None:
        super().__init__(f"the schema's `{keyword}` {problem}")
        self.detail = detail


class SchemaReference:
    """The target of a `$ref`. It is filled in later, since references may form cycles."""

    target: Schema = True


class WorkLimit:
    """Bounds the work for one request's schemas, since nested unions multiply."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise ValueError("it has too many patterns, or its `anyOf`, `oneOf` and `allOf` make too many combinations")


def standardize(schema: object, strict: bool, limit: WorkLimit) -> Schema:
    """A keyword that is malformed or unsupported raises `SchemaError` if `strict`, and is otherwise left out."""
    return _SchemaReader(schema, strict, limit).read()


def type_of(value: object) -> str:
    """The JSON type of a value. An integer is a number."""
    return _PYTHON_TYPES.get(type(value), "null")


class _SchemaReader:
    def __init__(self, root: Any, strict: bool, limit: WorkLimit) -> None:
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012, specification_with

        dialect = root.get("$schema") if isinstance(root, dict) else None
        self._specification = specification_with(str(dialect), default=DRAFT202012)
        self._strict = strict
        self._limit = limit
        self._patterns: dict[str, Pattern] = {}
        self._references: dict[int, SchemaReference] = {}  # by the id of the target, as it was given
        self._unread: list[tuple[SchemaReference, Any, Resolver[Any]]] = []

        # An empty registry retrieves nothing, so a reference cannot reach a file or the network.
        resource = self._specification.create_resource(root)
        registry: Registry[Any] = Registry().with_resource("", resource)
        self._root = self._reference_to(root, self._entered(root, registry.resolver()))

    def read(self) -> Schema:
        while self._unread:
            reference, schema, resolver = self._unread.pop()
            reference.target = self._schema(schema, resolver)
        return self._root.target

    def _reference_to(self, schema: Any, resolver: "Resolver[Any]") -> SchemaReference:
        if id(schema) not in self._references:
            self._references[id(schema)] = SchemaReference()
            self._unread.append((self._references[id(schema)], schema, resolver))
        return self._references[id(schema)]

    def _entered(self, schema: Any, resolver: "Resolver[Any]") -> "Resolver[Any]":
        """An `$id` changes the base of the references inside its schema."""
        identifier = schema.get("$id") if isinstance(schema, dict) else None
        if not isinstance(identifier, str) or identifier.startswith("#"):
            return resolver
        return resolver.in_subresource(self._specification.create_resource(schema))

    def _schema(self, given: dict[str, Any] | bool, resolver: "Resolver[Any]") -> Schema:
        if isinstance(given, bool):
            return given
        given = _upgraded(given)
        result: Keywords = {}
        for keyword, value in given.items():
            try:
                read = self._keyword(keyword, value, resolver)
            except (TypeError, ValueError, OverflowError) as error:
                if not self._strict:
                    continue
                if isinstance(error, SchemaError):
                    raise
                raise SchemaError(keyword, "cannot be used", str(error)) from None
            if read is not None or keyword == "const":
                result[keyword] = read
        if "patternProperties" in given and "patternProperties" not in result:
            result["additionalProperties"] = True  # or else the keys that the patterns allowed would be forbidden
        return _simplified(result)

    def _keyword(self, keyword: str, value: Any, resolver: "Resolver[Any]") -> Any:
        """The keyword's value in standard form. None for an annotation."""

        def subschema(member: object) -> Schema:
            return self._schema(_expect(member, dict | bool, "a schema"), self._entered(member, resolver))

        if keyword in _ONE_SCHEMA:
            return subschema(value)
        if keyword in _SCHEMA_LISTS:
            return [subschema(member) for member in _expect(value, list, "a list")]
        if keyword in _SCHEMAS_BY_NAME:
            return {name: subschema(member) for name, member in _expect(value, dict, "an object").items()}
        if keyword == "patternProperties":
            members = _expect(value, dict, "an object")
            return {self._pattern(source): subschema(member) for source, member in members.items()}
        if keyword == "pattern":
            return self._pattern(_expect(value, str, "a string"))
        if keyword == "$ref":
            return self._resolve(_expect(value, str, "a string"), resolver)
        if keyword in _UNSUPPORTED and value is not True:
            raise SchemaError(keyword, "is not supported")
        reader = _VALUE_READERS.get(keyword)
        return reader(value) if reader else None

    def _pattern(self, source: str) -> Pattern:
        if source not in self._patterns:
            self._limit.spend(_STEPS_PER_PATTERN)
            self._patterns[source] = Pattern(source)
        return self._patterns[source]

    def _resolve(self, uri: str, resolver: "Resolver[Any]") -> SchemaReference:
        try:
            resolved = resolver.lookup(uri)
        except Exception:  # the library assumes a well-formed schema, and fails in many ways on others
            raise ValueError(f"{uri[:100]!r} is not a part of this schema") from None
        return self._reference_to(_expect(resolved.contents, dict | bool, "a reference to a schema"), resolved.resolver)


def _upgraded(given: dict[str, Any]) -> dict[str, Any]:
    """Respells the keywords of older drafts and of OpenAPI as 2020-12 does."""
    # Go and Java write null for a keyword that is not set.
    schema = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
    if schema.pop("nullable", False) is True:
        return {"anyOf": [schema, {"type": "null"}]}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):  # draft 3's form, which hand-written tools still have
        del schema["required"]

    extra: list[Keywords] = []
    if isinstance(schema.get("dependencies"), dict):
        for name, dependency in schema["dependencies"].items():
            extra.append(
                {"dependentRequired" if isinstance(dependency, list) else "dependentSchemas": {name: dependency}}
            )
    # pydantic does not require a discriminator that has a default, but a value without it could fit several branches.
    discriminator = schema.get("discriminator")
    if "oneOf" in schema and isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
        extra.append({"required": [discriminator["propertyName"]]})
    if extra and isinstance(schema.get("allOf", []), list):
        schema["allOf"] = [*schema.get("allOf", []), *extra]
    return schema


def _simplified(schema: Keywords) -> Schema:
    if schema.get("not") in ({}, True):  # this is how zod writes `never`
        return False
    if "then" not in schema and "else" not in schema:
        schema.pop("if", None)
    if schema.get("not") is False:
        del schema["not"]
    # A list of titled constants is an enum, which is much cheaper to check.
    for keyword in ("anyOf", "oneOf"):
        members = schema.get(keyword, ())
        constants = [member["const"] for member in members if isinstance(member, dict) and member.keys() == {"const"}]
        distinct = {constant for constant in constants if isinstance(constant, str | int)}
        if members and len(distinct) == len(members) and "enum" not in schema:
            del schema[keyword]
            schema["enum"] = constants
    return schema


def _expect(value: Any, kind: Any, description: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"it must be {description}")
    return value


def _bound(value: Any) -> int | float:
    if type_of(value) != "number" or not abs(value) < _LARGEST_BOUND:
        raise ValueError("it must be a finite number")
    return value


def _positive(value: Any) -> int | float:
    if _bound(value) <= 0:
        raise ValueError("it must be above 0")
    return value


def _count(value: Any) -> int:
    if _bound(value) < 0 or value != math.floor(value):
        raise ValueError("it must be a whole number")
    return int(value)


def _types(value: Any) -> list[str]:
    names = value if isinstance(value, list) else [value]
    if not all(name in TYPES for name in names):
        raise ValueError(f"the types are {', '.join(TYPES)}")
    return names


def _names(value: Any) -> list[str]:
    return [_expect(name, str, "a list of strings") for name in _expect(value, list, "a list of strings")]


def _json_value(value: Any) -> Any:
    json.dumps(value, allow_nan=False)
    return value


_VALUE_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_BOUNDS, _bound),
    **dict.fromkeys(_COUNTS, _count),
    "multipleOf": _positive,
    "type": _types,
    "const": _json_value,
    "enum": lambda value: _json_value(_expect(value, list, "a list")),
    "format": lambda value: value if isinstance(value, str) else None,
    "uniqueItems": lambda value: _expect(value, bool, "true or false") or None,
    "required": _names,
    "dependentRequired": lambda value: {name: _names(each) for name, each in _expect(value, dict, "an object").items()},
}
