import json

import pytest

from fixtures.grammars import (
    GRAMMARS,
    accepts,
    answer_grammar,
    record,
    written,
)
from fixtures.replies import chat_reply
from moonlet import LLM, RequestError, SamplingParams, StructuredOutputsParams
from moonlet.inputs.chat.structured import compiler
from moonlet.inputs.chat.structured.shapes import MAX_KEYS

ACCENTED = "cafe\u0301 noir"  # which NFC, and so Qwen's tokenizer, would write with one letter fewer


def optional(count):
    return record([], **{f"field_{n}": {"type": "boolean"} for n in range(count)})


@pytest.mark.parametrize("count", [520, pytest.param(MAX_KEYS, marks=pytest.mark.slow)])
def test_a_wide_object_is_followed_to_its_end(count):
    matcher = answer_grammar(json=optional(count))
    assert accepts(matcher, '{"field_300": true, "field_2": false}')
    assert json.loads(written(matcher, 0)).keys() <= optional(count)["properties"].keys()


def test_tenants_share_no_compiled_grammar():
    params = StructuredOutputsParams(choice=["yes"])
    assert GRAMMARS.answer(params, "a") is GRAMMARS.answer(params, "a")
    assert GRAMMARS.answer(params, "a") is not GRAMMARS.answer(params, "b")


def test_a_reply_that_exhausts_a_cached_grammar_does_not_fail_the_next(monkeypatch):
    monkeypatch.setitem(compiler._SCHEMA_LIMITS, "max_lexer_states", 1500)
    schema = {"type": "string", "pattern": "^a{0,4000}$"}
    assert not accepts(answer_grammar(json=schema), json.dumps("a" * 4000))
    assert accepts(answer_grammar(json=schema), '"a"')


def test_a_long_list_of_choices():
    assert written(answer_grammar(choice=[f"v{n}" for n in range(5000)]), 0).startswith("v")


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {"type": "null"}}
    assert accepts(answer_grammar(json={"$ref": "#/$defs/d0", "$defs": links}), "null")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": optional(MAX_KEYS + 1)}, "at most 5,000 properties"),
        ({"json": '{"items": ' * 5000 + "{}" + "}" * 5000}, "nested too deeply"),
        ({"json": {"const": float("nan")}}, "`const` cannot be used"),
        ({"regex": "a" * 2**21}, "--max-schema-bytes"),
    ],
    ids=range(4),
)
def test_what_cannot_be_followed_is_refused_by_its_cause(wanted, cause):
    with pytest.raises(RequestError, match=f"^format: .*{cause}"):
        answer_grammar(**wanted)


@pytest.mark.parametrize(
    "wanted", [{"json": {"const": ACCENTED}}, {"json": {"enum": [ACCENTED, f"{ACCENTED}!"]}}, {"choice": [ACCENTED]}]
)
def test_fixed_text_comes_back_letter_for_letter(omni, wanted):
    with LLM(omni, speech=False) as llm:
        reply = chat_reply(
            llm, "Go", SamplingParams(structured_outputs=wanted), chat_template_kwargs={"thinking": False}
        )
    assert reply.text.strip('"!') == ACCENTED
