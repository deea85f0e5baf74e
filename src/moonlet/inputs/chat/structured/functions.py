"""What a tool's definition demands of the arguments of its calls."""

from collections.abc import Mapping
from typing import Any

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.structured.checks import check_json, parse_json
from moonlet.inputs.chat.structured.input_grammar import CustomToolGrammar
from moonlet.inputs.chat.structured.schemas import Keywords, Schema, WorkLimit, standardize
from moonlet.inputs.chat.structured.shapes import ObjectShape, ValueNode, find_shapes

_ANY_OBJECT: Keywords = {"type": ["object"]}


class FunctionSpec:
    """A strict function's schema is enforced whole, or raises `ValueError`, and so does a custom tool's grammar.

    An agent cannot mend the tools that it was given, so any other function is held to as much of its schema as a
    grammar can express, and is never refused.
    """

    def __init__(self, function: Mapping[str, Any], limit: WorkLimit) -> None:
        self.name: str = function["name"]
        self.strict = bool(function.get("strict"))
        self.must_fit = is_always_held(function)
        self.input_grammar = None
        if function.get("input_grammar"):
            try:
                self.input_grammar = CustomToolGrammar(function["input_grammar"])
            except ValueError as error:
                raise InputGrammarError(str(error)) from None
        try:
            self._schema = _parameters_schema(function.get("parameters"), self.strict, limit)
            self.arguments = find_shapes([_ANY_OBJECT, self._schema], self.strict, limit)
        except (ValueError, RecursionError):
            if self.strict:
                raise
            self.arguments = any_arguments()

    def parameter_types(self, key: str) -> set[str]:
        """The JSON types that the value of a parameter may have. Empty for a key that the schema does not allow."""
        types: set[str] = set()
        for shape in self.arguments.shapes:
            if isinstance(shape, ObjectShape):
                listed = shape.required.get(key) or shape.optional.get(key)
                for node in [listed] if listed else [node for _, node in shape.others]:
                    types |= node.types
        return types

    def check(self, arguments: str) -> None:
        """Raises `RequestError` if a finished call does not fit."""
        subject = "the model's call of a tool"
        if self.strict:
            check_json(parse_json(arguments, subject, "tools"), self._schema, subject, "tools")
        if self.input_grammar:
            value = parse_json(arguments, subject, "tools")
            text = value.get("input") if isinstance(value, dict) else None
            if not isinstance(text, str) or not self.input_grammar.matches(text):
                raise RequestError(f"{subject} does not fit the grammar of its format", "tools", detail=self.name)


class InputGrammarError(ValueError):
    """A custom tool's grammar cannot be used."""


def is_always_held(function: Mapping[str, Any]) -> bool:
    """Whether its calls must fit, whatever `--tool-strict-level` says."""
    return bool(function.get("strict") or function.get("input_grammar"))


def any_arguments() -> ValueNode:
    return find_shapes([_ANY_OBJECT], strict=False, limit=WorkLimit(100))


def _parameters_schema(parameters: Mapping[str, Any] | None, strict: bool, limit: WorkLimit) -> Schema:
    schema = standardize(dict(parameters or {"properties": {}}), strict, limit)
    if not isinstance(schema, dict):
        return schema
    if not strict:
        schema = {keyword: value for keyword, value in schema.items() if keyword != "type"}
    # An empty list of properties is how a function without parameters is declared.
    has_only_properties = schema.keys() <= {"type", "properties", "required"}
    if has_only_properties and schema.get("properties") == {} and not schema.get("required"):
        return schema | {"additionalProperties": False}
    return schema
