import json

import pytest

from fixtures.grammars import calls_grammar, tool
from moonlet.inputs.chat.calls import CallWriter
from moonlet.inputs.chat.xml_calls import XmlCallReader

STRING, NULL = {"type": "string"}, {"type": "null"}


def read(schema, text, step):
    parameters = {"properties": {"x": schema}, "$defs": {"N": {"type": "integer"}}}
    reader, events = XmlCallReader(CallWriter(), calls_grammar("qwen3_coder", tool(parameters)).parameter_types), []
    for start in range(0, len(text), step):
        events += reader.feed(text[start : start + step])[0]
    return events


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "5", "5"),
        (STRING, ' a "b"\\\n</par\n ', ' a "b"\\\n</par\n '),
        (STRING, "", ""),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"$ref": "#/$defs/N"}, "5", 5),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [STRING, NULL]}, "5", "5"),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, '[1, "é"]', [1, "é"]),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
@pytest.mark.parametrize("step", [1, 5, 999])
def test_values_take_the_type_that_the_schema_gives(schema, text, value, step):
    call = f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n<parameter=y>\nz\n</parameter>\n</function>"
    start, *pieces = read(schema, call, step)
    assert (start.name, json.loads("".join(piece.text for piece in pieces))) == ("f", {"x": value, "y": "z"})


def test_a_string_is_passed_on_before_it_ends():
    _, *pieces = read(STRING, "<function=f>\n<parameter=x>\nsome", 1)
    assert "".join(piece.text for piece in pieces) == '{"x": "some'
