import json

import pytest

from fixtures.grammars import answer_grammar, calls_grammar, record, tool
from moonlet import RequestError
from moonlet.inputs.chat.events import CallArguments, CallStart, Finish, Text, Usage
from moonlet.inputs.chat.structured.checks import OutputChecker

WORDS = record(v={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
REPEATED = '{"v": ["a", "a"]}'


def finish(reason, stop_reason=None):
    return Finish(reason, stop_reason, Usage(1, 1, 0, 0))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        (WORDS["properties"]["v"], ["a", "b"], ["a", "a"], "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 0.5, 1, "oneOf"),
        (record(a={}) | {"additionalProperties": {}, "maxProperties": 1}, {"a": 1}, {"a": 1, "b": 1}, "maxProperties"),
        ({"type": "number", "multipleOf": 0.1}, 0.3, 0.35, "multipleOf"),
    ],
)
def test_the_check_names_the_keyword_and_the_place(schema, valid, invalid, keyword):
    check = answer_grammar(json=record(v={"$ref": "#/$defs/V"}) | {"$defs": {"V": schema}}).check
    check(json.dumps({"v": valid}))
    with pytest.raises(RequestError, match=f"^format: .*`{keyword}`.*: at /v$"):
        check(json.dumps({"v": invalid}))


def test_a_deep_value_of_a_recursive_union_is_checked_without_trying_every_path():
    branches = [record(child={"anyOf": [{"$ref": "#"}, {"type": "null"}]}, kind={"const": n}) for n in range(4)]
    value = None
    for _ in range(30):
        value = {"child": value, "kind": 3}
    answer_grammar(json={"oneOf": branches}).check(json.dumps(value))


def test_only_a_finished_answer_is_checked():
    check = answer_grammar(json=WORDS).check
    for cut_short in (finish("length"), finish("stop", "]")):
        OutputChecker(check, {}).observe([Text(REPEATED[:-2]), cut_short])
    with pytest.raises(RequestError, match="uniqueItems"):
        OutputChecker(check, {}).observe([Text(REPEATED[:5]), Text(REPEATED[5:]), finish("stop")])


@pytest.mark.parametrize("end", [CallStart(1, "b", "g"), finish("tool_calls")])
def test_a_strict_call_is_checked_as_soon_as_it_ends(end):
    checks = {"f": calls_grammar("hermes", tool(WORDS, strict=True)).functions["f"].check}
    with pytest.raises(RequestError, match=r"^tools: .*uniqueItems"):
        OutputChecker(None, checks).observe([CallStart(0, "a", "f"), CallArguments(0, REPEATED), end])
