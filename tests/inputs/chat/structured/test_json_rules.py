"""The oracle is `jsonschema`: what the rules write is valid, and what is valid is taken in any order of keys."""

import json

import jsonschema
import pytest

from fixtures.grammars import (
    TOOL_SCHEMAS,
    accepts,
    answer_grammar,
    calls_grammar,
    record,
    text,
    tool,
    whole,
    written,
)

PAIR = record([], a=whole(0, 9), b=whole(0, 9))
SWAPPED = {"b": 1, "a": 2}
NESTED = {
    "plain": (PAIR, SWAPPED),
    "list": ({"type": "array", "items": PAIR, "minItems": 2, "maxItems": 3}, [SWAPPED, {}]),
    "choice": ({"anyOf": [PAIR, {"type": "null"}]}, SWAPPED),
    "nullable": (PAIR | {"type": ["object", "null"]}, SWAPPED),
    "reference": ({"$ref": "#/$defs/Pair", "description": "A pair"}, SWAPPED),
    "wrapped reference": ({"allOf": [{"$ref": "#/$defs/Pair"}]}, SWAPPED),
    "recursive": ({"$ref": "#"}, {"z": "", "x": {"z": "é"}}),
    "map": ({"type": "object", "additionalProperties": PAIR}, {"any": SWAPPED}),
    "open": (PAIR | {"additionalProperties": text(2)}, {"b": 1, "c": "", "a": 2}),
}
OTHERS = {
    "impossible part": record([], x=PAIR | {"required": ["a"], "properties": {"a": False}}, y=PAIR),
    "false": record([], x=False, y=PAIR),
    "merged": record(x={"allOf": [record(a=text(1)), record(b={"$ref": "#/$defs/B"})]}) | {"$defs": {"B": text(1)}},
    "counted": PAIR | {"minProperties": 1, "required": ["a"]},
    "unlisted": record([""], a=text(1)) | {"additionalProperties": whole(1, 2)},
    "odd keys": record(**{'"': text(1), "\\n\n": text(1), "e\u0301/": text(1), "": text(1)}),
}


def holding(schema):
    return record(["z"], x=schema, z=text(3)) | {"$defs": {"Pair": PAIR}}


def call(arguments):
    return f'{{"name": "f", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}</tool_call>'


@pytest.mark.parametrize(("schema", "value"), NESTED.values(), ids=NESTED)
def test_optional_keys_come_in_any_order_at_any_depth(schema, value):
    answer = answer_grammar(json=holding(schema))
    calls = calls_grammar("hermes", tool(holding(schema)))
    for whole_value in {"z": "", "x": value}, {"x": value, "z": ""}:
        assert accepts(calls, call(whole_value))
        assert all(accepts(answer, json.dumps(whole_value, indent=n, ensure_ascii=False)) for n in (None, 2))
    assert not accepts(answer, json.dumps({"x": value})) and not accepts(answer, '{"z": "", "z": ""}')


def test_an_open_object_may_have_any_number_of_keys():
    matcher = answer_grammar(json=PAIR | {"additionalProperties": True})
    assert accepts(matcher, json.dumps({"b": 1} | dict.fromkeys(range(9000), 0) | {"a": 2}))


def test_an_answers_required_keys_keep_their_order_and_a_calls_do_not():
    schema = PAIR | {"required": ["b", "a"]}
    answer = answer_grammar(json=schema)
    assert accepts(answer, '{"a": 2, "b": 1}') and not accepts(answer, json.dumps(SWAPPED))
    assert accepts(calls_grammar("hermes", tool(schema)), call(SWAPPED))


ALL = {name: holding(schema) for name, (schema, _) in NESTED.items()} | OTHERS | TOOL_SCHEMAS


@pytest.mark.parametrize("name", [name for name in ALL if ALL[name]])
def test_whatever_is_written_is_valid_and_repeats_no_listed_key(name):
    def unique(pairs):
        listed = [key for key, _ in pairs if key in ("a", "b", "x", "z")]
        assert len(set(listed)) == len(listed) or name in ("map", "open", "unlisted", "merged")  # which take any key
        return dict(pairs)

    matcher = answer_grammar(json=ALL[name])
    for seed in range(8):
        jsonschema.validate(json.loads(written(matcher, seed), object_pairs_hook=unique), ALL[name])
