"""Random writers follow the grammars, and `jsonschema` judges what they write against the schema as it was given."""

import datetime
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from contextlib import nullcontext
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from fixtures.grammars import (
    accepts,
    answer_grammar,
    calls_grammar,
    parsed_arguments,
    record,
    text,
    tool,
    whole,
    written,
)
from moonlet import RequestError

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
BIG = 2**53 + 1
SEEDS = 100
FLAG = {"type": "boolean"}
FLAGS = record([], a=FLAG, b=FLAG, c=FLAG)
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"

# Each schema of a value, with values that the grammar must allow.
VALUES = {
    "exclusive bounds": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5}, 0.001, 0.4999),
    "exclusive integer": ({"type": "integer", "exclusiveMinimum": -0.5, "exclusiveMaximum": 100}, 0, 99),
    "large const": ({"const": BIG}, BIG),
    "large enum": ({"enum": [BIG, 10**30 + 1, [BIG], None]}, 10**30 + 1, [BIG]),
    "large bounds": (whole(BIG, BIG + 200), BIG, BIG + 200),
    "uint64": (whole(0, 2**64 - 1), 2**64 - 1),
    "multiples": ({"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0}, 7, 7007),
    "quarters": ({"type": "number", "multipleOf": 0.25, "exclusiveMinimum": 0, "maximum": 2}, 0.5, 1),
    "enum with bounds": ({"enum": [1, 5, "a", "abc"], "minimum": 2, "minLength": 2}, 5, "abc"),
    "overlapping oneOf": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, 1, 3),
    "oneOf of keys": (FLAGS | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": True, "c": True}),
    "not of few values": (whole(0, 9) | {"not": {"multipleOf": 2}}, 3),
    "if of few values": (whole(0, 9) | {"if": {"minimum": 5}, "then": {"const": 7}, "else": {"maximum": 1}}, 0, 7),
    "never": ({"anyOf": [{"not": {}}, text(2)]}, "ab"),
    "set": ({"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 2}, ["c", "a"]),
    "set of integers": ({"type": "array", "items": whole(0, 20), "uniqueItems": True, "maxItems": 3}, [], [10, 1]),
    "tuple": ({"type": "array", "prefixItems": [FLAG, whole(1, 2)], "items": text(1), "minItems": 1}, [True, 1, "a"]),
    "dependentRequired": (FLAGS | {"dependentRequired": {"a": ["b"]}}, {"a": True, "b": True}, {"c": True}),
    "counted keys": (FLAGS | {"minProperties": 2, "maxProperties": 2}, {"c": True, "a": False}),
    "counted map": ({"additionalProperties": FLAG, "minProperties": 1, "maxProperties": 1}, {"any": True}),
    "named keys": ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": FLAG}, {"b": True}),
    "patterned names": ({"propertyNames": {"pattern": "^[a-c]+$", "maxLength": 2}}, {"ab": 1}),
    "patternProperties": (
        {"patternProperties": {"^x.?$": whole(0, 99), "^.y$": whole(90, 200)}},
        {"x1": 0, "xy": 95},
    ),
    "listed and patterned": (
        record(xa=whole(0, 9)) | {"patternProperties": {"^x[ab]$": {"minimum": 8}}},
        {"xa": 9, "xb": 8.5},
    ),
    "siblings of a reference": ({"$ref": "#/$defs/Digit", "minimum": 8}, 8),
    "anchor": ({"$ref": "#digit"}, 0),
    "allOf": ({"allOf": [record(a={"$ref": "#/$defs/Digit"}), record(a={"const": 3}, b=FLAG)]}, {"a": 3, "b": True}),
    "pattern and length": ({"type": "string", "pattern": r'^["\\\n/a]+$', "minLength": 2, "maxLength": 3}, '"\\\n'),
    "unanchored pattern": (text(4) | {"pattern": r"\d"}, "a1é"),
    "length": ({"type": "string", "minLength": 2, "maxLength": 3}, "é\n"),
    "optional pattern": ({"anyOf": [{"type": "string", "pattern": "^[a-z]{5}$"}, {"type": "null"}]}, None, "abcde"),
    "zod email": ({"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 12}, "a.b@c.de"),
    "unknown format": (text(3) | {"format": "path"}, "/a"),
    "date-time": ({"type": "string", "format": "date-time"}, "2024-02-29T23:59:59.5+01:00"),
    "ipv6": ({"type": "string", "format": "ipv6"}, "::1", "fe80::a:1"),
    "impossible part": (record([], a=whole(2, 1), b={"type": "array", "items": False}), {"b": []}),
}
DEFINITIONS = {"$defs": {"Digit": whole(0, 9) | {"$anchor": "digit"}}}
SCHEMAS = {name: record(v=schema) | DEFINITIONS for name, (schema, *_) in VALUES.items()} | {
    "draft 4": record(v={"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1})
    | {"$schema": DRAFT_4},
    "draft 7": record(["t"], t={"items": [FLAG, FLAG], "additionalItems": False}, a=FLAG, b=FLAG)
    | {"$schema": DRAFT_7, "dependencies": {"a": ["b"]}},
    "identified": record(a={"$ref": "#/definitions/A"}, b={"$ref": "flag.json"})
    | {"$id": "https://example.com/root.json", "$schema": DRAFT_7}
    | {"definitions": {"A": {"items": [FLAG], "maxItems": 1}, "B": FLAG | {"$id": "flag.json"}}},
    "union at the root": {"anyOf": [record(a=whole(0, 9)), record(b=text(2))]},
    "reference at the root": {"$ref": "#/$defs/N", "$defs": {"N": record(["n"], n=text(2), next={"$ref": "#"})}},
}


def assert_fits(output, schema):
    checker = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid", "email"])
    jsonschema.validate(json.loads(output), schema, format_checker=checker)


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_an_answer_fits_its_schema(schema):
    grammar = answer_grammar(json=schema)
    for seed in range(12):
        output = written(grammar, seed)
        assert_fits(output, schema)
        grammar.check(output)


@pytest.mark.parametrize("call_format", ["hermes", "granite", "deepseek_v31", "qwen3_coder"])
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_a_strict_call_fits_its_schema(schema, call_format):
    grammar = calls_grammar(call_format, tool(schema, strict=True))
    for seed in range(3):
        arguments = parsed_arguments(call_format, grammar, written(grammar, seed))
        assert_fits(arguments, schema)
        grammar.functions["f"].check(arguments)


@pytest.mark.parametrize("name", VALUES)
def test_valid_values_can_be_written(name):
    grammar = answer_grammar(json=SCHEMAS[name])
    for value in VALUES[name][1:]:
        assert accepts(grammar, json.dumps({"v": value}, ensure_ascii=False)), value


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    puppies: list["Dog"] = Field([], max_length=1)


class Everything(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colours: set[Colour]
    counts: dict[Colour, pydantic.PositiveInt]
    pair: tuple[bool, pydantic.NegativeFloat]
    share: float | None = Field(gt=0, lt=1)
    path: pathlib.Path
    data: bytes
    id: uuid.UUID
    day: datetime.date
    moment: datetime.datetime
    address: ipaddress.IPv4Address


def test_pydantic_reads_back_what_is_written_for_its_schema():
    schema = Everything.model_json_schema()
    grammar = answer_grammar(json=schema)
    for seed in range(12):
        output = written(grammar, seed)
        assert_fits(output, schema)
        Everything.model_validate_json(output)


REFUSED = {
    "if": FLAGS | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
    "not": {"type": "string", "not": {"const": "a"}},
    "contains": {"type": "array", "contains": FLAG},
    "dependentSchemas": FLAGS | {"dependentSchemas": {"a": {"required": ["b"]}}},
    "unevaluatedProperties": FLAGS | {"unevaluatedProperties": False},
    "unevaluatedItems": {"unevaluatedItems": False},
    "$dynamicRef": {"$dynamicRef": "#node"},
    "$ref": {"$ref": "#/$defs/Missing"},
    "pattern": {"type": "string", "pattern": r"(a)\1"},
    "type": {"type": "any"},
    "minimum": {"type": "integer", "minimum": "3"},
    "maximum": whole(2, 1),
    "properties": {"properties": {"a": "string"}},
}


@pytest.mark.parametrize("keyword", REFUSED)
def test_what_cannot_be_enforced_is_refused_by_name_unless_the_tool_is_not_strict(keyword):
    schema = record(v=REFUSED[keyword], n=whole(3, 4))
    for compile in (lambda: answer_grammar(json=schema), lambda: calls_grammar("hermes", tool(schema, strict=True))):
        with pytest.raises(RequestError) as refusal:
            compile()
        assert f"`{keyword}`" in str(refusal.value)

    grammar = calls_grammar("hermes", tool(schema | {"required": ["n"]}))
    assert json.loads(parsed_arguments("hermes", grammar, written(grammar, 0)))["n"] in (3, 4)


def test_unions_that_multiply_are_refused_and_never_expanded():
    schema = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
    with pytest.raises(RequestError, match="too many combinations"):
        answer_grammar(json=schema)


def random_schema(generator, depth):
    def inner():
        return random_schema(generator, depth - 1)

    choose = generator.choice
    keywords = {
        "type": lambda: generator.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 2),
        "enum": lambda: generator.sample([None, True, 0, 1, 2.5, "", "a", "1", [], [1], {"a": 1}], 4),
        "pattern": lambda: choose(["^[ab]{0,3}$", "^.?1$"]),
        "multipleOf": lambda: choose([1, 2, 0.5]),
        "uniqueItems": lambda: True,
        "required": lambda: [choose("ab")],
        "dependentRequired": lambda: {"a": ["b"]},
        "$ref": lambda: "#/$defs/Digit",
    }
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        keywords[name] = lambda: choose([-1.5, 0, 1, 100])
    for name in ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"):
        keywords[name] = lambda: choose([0, 1, 2])
    if depth:
        keywords |= dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], inner)
        keywords |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()])
        keywords["properties"] = lambda: {"a": inner(), "b": inner()}
        keywords["patternProperties"] = lambda: {"^[bc]$": inner()}
    return {name: keywords[name]() for name in generator.sample(sorted(keywords), choose([1, 2, 3, 4]))}


@pytest.mark.parametrize("call_format", ["hermes", "qwen3_coder"])
def test_no_call_for_a_random_schema_passes_unless_it_fits(call_format):
    outcomes = []
    for seed in range(SEEDS):
        schema = record(v=random_schema(random.Random(seed), 2)) | DEFINITIONS
        calls_grammar(call_format, tool(schema))
        try:
            grammar = calls_grammar(call_format, tool(schema, strict=True))
        except RequestError as refusal:
            assert "the schema's `" in str(refusal), schema
            continue
        output = written(grammar, seed, max_tokens=300)
        if output is not None:
            arguments = parsed_arguments(call_format, grammar, output)
            fits = jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments))
            with nullcontext() if fits else pytest.raises(RequestError):
                grammar.functions["f"].check(arguments)
            outcomes.append(fits)
    assert sum(outcomes) > SEEDS / 2
