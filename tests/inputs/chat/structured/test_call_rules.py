import pytest

from fixtures.grammars import (
    accepts,
    calls_grammar,
    record,
    tool,
    whole,
)
from moonlet.inputs.chat.structured.shapes import MAX_KEYS

EDIT = record(
    ["path"],
    path={"type": "string"},
    line=whole(1, 99),
    mode={"enum": ["add", "cut"]},
    at={"$ref": "#/$defs/At"},
) | {"$defs": {"At": record(x=whole(0, 9))}}


def xml(*pairs, name="f"):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"\n<function={name}>\n{values}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (xml(("path", 'a "b"\n<c>\n')), True),
        (xml(("mode", "cut"), ("at", '{"x": 1}'), ("path", ""), ("line", 7)), True),
        (xml(("path", "a")) + "\n<tool_call>" + xml(name="g"), True),
        (xml(("path", "a")).removeprefix("\n").removesuffix("\n</tool_call>") + xml(name="g"), True),
        (xml(("line", 7)), False),
        (xml(("path", "a"), ("path", "b")), False),
        (xml(("path", "a"), ("line", 100)), False),
        (xml(("path", "a"), ("mode", "paste")), False),
        (xml(("path", "a"), ("other", 1)), False),
        (xml(name="h"), False),
    ],
)
def test_calls_in_xml(text, valid):
    assert accepts(calls_grammar("qwen3_coder", tool(EDIT), tool(None, "g"), single=False), text) == valid


def test_calls_in_xml_take_any_parameters_unless_strict():
    assert accepts(calls_grammar("qwen3_coder", tool(EDIT), hold_arguments=False), xml(("other", 1), ("line", "x")))


def test_deepseek_writes_bare_names():
    matcher = calls_grammar("deepseek_v31", tool(EDIT))
    call = '<｜tool▁call▁begin｜>%s<｜tool▁sep｜>{"path": "a"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>'
    assert accepts(matcher, call % "f") and not accepts(matcher, call % "functions.f:0")


def test_a_tool_that_is_too_wide_takes_any_arguments():
    wide = record([], **{f"k{n}": {} for n in range(MAX_KEYS + 1)})
    matcher = calls_grammar("hermes", tool(wide))
    assert accepts(matcher, '{"name": "f", "arguments": {"other": 1}}</tool_call>')


@pytest.mark.parametrize(
    ("schema", "fits", "breaks"),
    [
        ({"type": "string", "pattern": r"^(?!0)\d{3}$"}, "123", "023"),
        ({"type": "string", "maxLength": 4096}, "a" * 4096, "a" * 4097),
        ({"type": "boolean", "nullable": True, "enum": None}, "null", "1"),
    ],
    ids=["look-ahead", "long", "nullable"],
)
def test_an_ordinary_tool_is_held_to_its_schema_in_xml(schema, fits, breaks):
    grammar = calls_grammar("qwen3_coder", tool(record(v=schema)))
    assert accepts(grammar, xml(("v", fits)))
    assert not accepts(grammar, xml(("v", breaks)))
