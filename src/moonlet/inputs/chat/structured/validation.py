"""Validates a value against a schema in the standard form of `schemas`, with the `jsonschema` library.

Schemas come from clients, so the keywords that could take exponential time there are replaced: patterns run on
llguidance's linear matcher, and the result of each reference is remembered.
"""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from moonlet.inputs.chat.structured.numbers import exact
from moonlet.inputs.chat.structured.patterns import Pattern
from moonlet.inputs.chat.structured.schemas import Keywords, Schema, SchemaReference, type_of

if TYPE_CHECKING:
    from jsonschema import ValidationError


class Violation(NamedTuple):
    keyword: str
    path: tuple[str | int, ...]  # from the root of the value to the part that breaks the keyword


# The results of the validation under way, by the reference and the id of the value.
_known_results: ContextVar[dict[tuple[SchemaReference, int], Violation | None]] = ContextVar("known_results")


def find_violation(value: object, schema: Schema) -> Violation | None:
    token = _known_results.set({})
    try:
        return _first(_validator_class()(schema).iter_errors(value))
    finally:
        _known_results.reset(token)


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, validators

    replaced = {
        "$ref": _reference,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
    }
    return validators.extend(Draft202012Validator, replaced)  # type: ignore[no-untyped-call]


def _first(errors: Iterator["ValidationError"]) -> Violation | None:
    error = next(errors, None)
    if error is None:
        return None
    return Violation(str(error.validator or "false"), tuple(error.path))


def _error(**fields: Any) -> "ValidationError":
    from jsonschema import ValidationError

    return ValidationError("", **fields)


def _reference(
    validator: Any, reference: SchemaReference, value: object, schema: Keywords
) -> Iterator["ValidationError"]:
    # A long chain of bare references would exhaust Python's stack.
    passed = set()
    while reference not in passed and isinstance(reference.target, dict) and reference.target.keys() == {"$ref"}:
        passed.add(reference)
        reference = reference.target["$ref"]

    results = _known_results.get()
    key = (reference, id(value))
    if key not in results:
        results[key] = Violation("$ref", ())  # a reference that leads back to itself is never satisfied
        results[key] = _first(validator.descend(value, reference.target))
    violation = results[key]
    if violation:
        yield _error(validator=violation.keyword, path=violation.path)


def _pattern(validator: Any, pattern: Pattern, value: object, schema: Keywords) -> Iterator["ValidationError"]:
    if isinstance(value, str) and not pattern.search(value):
        yield _error()


def _pattern_properties(
    validator: Any, patterns: dict[Pattern, Schema], value: object, schema: Keywords
) -> Iterator["ValidationError"]:
    if isinstance(value, dict):
        for pattern, subschema in patterns.items():
            for key in filter(pattern.search, value):
                yield from validator.descend(value[key], subschema, path=key)


def _additional_properties(
    validator: Any, subschema: Schema, value: object, schema: Keywords
) -> Iterator["ValidationError"]:
    if not isinstance(value, dict):
        return
    patterns = schema.get("patternProperties", ())
    for key in value:
        if key in schema.get("properties", ()) or any(pattern.search(key) for pattern in patterns):
            continue
        if subschema is False:
            yield _error()
        else:
            yield from validator.descend(value[key], subschema, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Keywords) -> Iterator["ValidationError"]:
    """The library divides floats, by which 0.3 is no multiple of 0.1."""
    if type_of(value) == "number" and (abs(value) == math.inf or exact(value) % exact(step)):
        yield _error()
