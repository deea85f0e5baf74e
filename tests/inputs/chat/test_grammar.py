import json

import pytest

from benchmarks.tool_calls import record
from moonlet import LLM, RequestError, SamplingParams
from moonlet.inputs.chat.json_rules import MAX_KEYS
from tests.support.grammars import accepts, answer_matcher, written
from tests.support.replies import chat_reply

ACCENTED = "cafe\u0301 noir"  # which NFC, and so Qwen's tokenizer, would write with one letter fewer


def optional(count):
    return record([], **{f"field_{n}": {"type": "boolean"} for n in range(count)})


@pytest.mark.parametrize("count", [520, pytest.param(MAX_KEYS, marks=pytest.mark.slow)])
def test_a_wide_object_is_followed_to_its_end(count):
    matcher = answer_matcher({"json": optional(count)})
    assert accepts(matcher, '{"field_300": true, "field_2": false}')
    assert json.loads(written(matcher, 0)).keys() <= optional(count)["properties"].keys()


def test_a_long_list_of_choices():
    assert written(answer_matcher({"choice": [f"v{n}" for n in range(5000)]}), 0).startswith("v")


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {"type": "null"}}
    assert accepts(answer_matcher({"json": {"$ref": "#/$defs/d0", "$defs": links}}), "null")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": optional(MAX_KEYS + 1)}, "at most 5,000 properties"),
        ({"json": '{"items": ' * 5000 + "{}" + "}" * 5000}, "nested too deeply"),
        ({"json": {"const": "\ud800"}}, "cannot be compiled"),
        ({"regex": "a" * 2**21}, "--max-schema-bytes"),
    ],
    ids=range(4),
)
def test_what_cannot_be_followed_is_refused_by_its_cause(wanted, cause):
    with pytest.raises(RequestError, match=f"^format: .*{cause}"):
        answer_matcher(wanted)


@pytest.mark.parametrize(
    "wanted", [{"json": {"const": ACCENTED}}, {"json": {"enum": [ACCENTED, f"{ACCENTED}!"]}}, {"choice": [ACCENTED]}]
)
def test_fixed_text_comes_back_letter_for_letter(omni, wanted):
    with LLM(omni, speech=False) as llm:
        reply = chat_reply(
            llm, "Go", SamplingParams(structured_outputs=wanted), chat_template_kwargs={"thinking": False}
        )
    assert reply.text.strip('"!') == ACCENTED
