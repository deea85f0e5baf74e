import json

import pytest

from fixtures.grammars import accepts, answer_grammar, record, whole
from moonlet import RequestError

SCHEMA = record(a={"type": "array", "items": whole(0, 9)}, b={"type": "object"})
COMPACT = '{"a":[1,2],"b":{"c":1}}'


@pytest.mark.parametrize(
    ("options", "allowed"),
    [({}, " \n"), ({"disable_any_whitespace": True}, ""), ({"whitespace_pattern": r"\t"}, "\t")],
)
def test_the_whitespace_between_tokens(options, allowed):
    grammar = answer_grammar(json=SCHEMA, **options)
    assert accepts(grammar, COMPACT)
    for space in " \n\t":
        for place in ('"a":', "1,", '"c":'):
            assert accepts(grammar, COMPACT.replace(place, place + space)) == (space in allowed)
        assert not accepts(grammar, COMPACT.replace("1,", "1," + space * 40))


def test_a_whitespace_pattern_that_would_break_the_json_is_refused():
    with pytest.raises(RequestError, match="whitespace_pattern"):
        answer_grammar(json_object=True, whitespace_pattern="[ x]")


def test_disable_additional_properties_closes_even_an_object_that_lists_nothing():
    schema = {"properties": {}}
    assert accepts(answer_grammar(json=schema), '{"x":1,"y":1}')
    closed = answer_grammar(json=schema, disable_additional_properties=True)
    assert accepts(closed, "{}") and not accepts(closed, '{"x":1,"y":1}')


TAG = {"begin": "<f=a>", "end": "</f>"}
NUMBERS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
CONTENT = {"content": {"type": "json_schema", "json_schema": NUMBERS}}


@pytest.mark.parametrize(
    "tags",
    [
        json.dumps({"type": "structural_tag", "structures": [TAG | {"schema": NUMBERS}], "triggers": ["<f="]}),
        {"format": {"type": "triggered_tags", "tags": [TAG | CONTENT], "triggers": ["<f="]}},
    ],
)
def test_structural_tags_hold_what_follows_a_trigger(tags):
    grammar = answer_grammar(structural_tag=tags)
    for text in ("", "No <f tags.", "First <f=a>[1, 2]</f> and <f=a>[]</f>\n"):
        assert accepts(grammar, text)
        grammar.check(text)
    assert not any(accepts(grammar, text) for text in ("<f=b>[]</f>", "So <f=a>{}</f>", "<f=a>[]"))
    with pytest.raises(RequestError, match="uniqueItems"):
        grammar.check("<f=a>[]</f> <f=a>[1, 1]</f>")


def test_another_kind_of_structural_tag_is_refused_by_name():
    with pytest.raises(RequestError, match="structural_tag"):
        answer_grammar(structural_tag={"format": {"type": "sequence", "elements": []}})
