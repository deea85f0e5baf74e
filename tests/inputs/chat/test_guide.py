"""Grammars on random weights, where nothing but the grammar makes the output valid."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from fixtures.grammars import CONTROL, SIZE, TOOL_SCHEMAS
from fixtures.miniatures import trained_tokenizer
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from moonlet import LLM, RequestError, SamplingParams
from moonlet.inputs.chat.guide import Guide
from moonlet.inputs.chat.markers import CALLS, Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.structured.compiler import GrammarCompiler
from moonlet.inputs.chat.tokenizer import JsonTokenizer

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOL_SCHEMAS.items()
]
NO_THINKING = {"thinking": False}
OPENERS = {"granite": "<tool_call>", "kimi_k2": "<|tool_calls_section_begin|>", "omni": "<tool_call>"}


def hot(seed, **params):
    return SamplingParams(**{"temperature": 1.3, "seed": seed, "max_tokens": 1200} | params)


def assert_valid(reply):
    assert reply.finish_reason == "tool_calls" and reply.tool_calls
    for call in reply.tool_calls:
        jsonschema.validate(json.loads(call.arguments), TOOL_SCHEMAS[call.name] or {"maxProperties": 0})


@pytest.fixture(scope="module", params=list(OPENERS))
def model(request):
    with LLM(request.getfixturevalue(request.param)) as llm:
        llm.opener = OPENERS[request.param]
        yield llm


@pytest.fixture(scope="module")
def k2(kimi_k2):
    with LLM(kimi_k2) as llm:
        yield llm


def test_a_named_tool_is_called_once_with_valid_arguments(model):
    def call(tool):
        return chat_reply(model, "Go", hot(0), tools=[tool], tool_choice=tool, chat_template_kwargs=NO_THINKING)

    with ThreadPoolExecutor(8) as pool:
        for name, reply in zip(TOOL_SCHEMAS, pool.map(call, TOOLS), strict=True):
            assert_valid(reply)
            assert [call.name for call in reply.tool_calls] == [name] and reply.text == ""


@pytest.mark.parametrize("seed", range(3))
def test_required_calls_follow_the_reasoning(model, seed):
    assert_valid(chat_reply(model, "Go", hot(seed, thinking_token_budget=5), tools=TOOLS[:3], tool_choice="required"))


def test_an_automatic_call_is_constrained_once_it_begins(model, script):
    script(model._engine, f"Sure.{model.opener}☃")
    reply = chat_reply(model, "Go", hot(1), tools=TOOLS[:3], chat_template_kwargs=NO_THINKING)
    assert reply.text == "Sure."
    assert_valid(reply)


def test_tools_leave_an_answer_without_calls_alone(model):
    params = greedy(30, allowed_token_ids=range(30, 400))
    reply = chat_reply(model, "Go", params, tools=TOOLS[:1])
    assert reply.token_ids == generate_reply(model, reply.prompt_token_ids, params).token_ids


@pytest.mark.parametrize(
    "awkward",
    [
        {"type": "string", "pattern": "^(?!x)", "maxLength": 3},
        {"type": "array", "uniqueItems": True, "items": {"type": "boolean"}, "maxItems": 2},
        {"$ref": "#/$defs/Missing", "type": "null"},
        {"type": "string", "format": "rune", "maxLength": 2},
        {"type": "boolean", "not": {"const": True}},
    ],
)
def test_a_keyword_that_no_grammar_expresses_loosens_only_itself(k2, awkward):
    schema = {
        "type": "object",
        "properties": {"x": awkward, "n": {"type": "integer", "minimum": 3, "maximum": 4}},
        "required": ["x", "n"],
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    [call] = chat_reply(k2, "Go", hot(0), tools=[tool], tool_choice=tool, chat_template_kwargs=NO_THINKING).tool_calls
    assert json.loads(call.arguments).keys() == {"x", "n"} and json.loads(call.arguments)["n"] in (3, 4)


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"[a-c]{3}-[0-9]"}, r"[a-c]{3}-[0-9]"),
        ({"choice": ["oui", 'n"on', "月"]}, 'oui|n"on|月'),
        ({"grammar": 'root ::= "SELECT " ("a" | "b")'}, "SELECT [ab]"),
        (
            {"json": {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}},
            r'\{\s{0,25}"ok"\s{0,25}:\s{0,25}(true|false)\s{0,25}\}',
        ),
    ],
)
def test_structured_output_comes_after_the_reasoning(k2, wanted, pattern):
    for seed in range(3):
        reply = chat_reply(
            k2, "Go", hot(seed, structured_outputs=wanted, thinking_token_budget=7, logit_bias={423: -100})
        )
        assert re.fullmatch(pattern, reply.text) and reply.finish_reason == "stop"
        assert reply.usage.reasoning_tokens == 7


def test_a_model_that_opens_its_own_reasoning_may_think_first(kimi_vl, script):
    params = hot(0, structured_outputs={"choice": ["yes"]})
    with LLM(kimi_vl) as llm:
        assert (chat_reply(llm, "Go", params).reasoning, chat_reply(llm, "Go", params).text) == ("", "yes")
        script(llm._engine, "◁think▷Hm.◁/think▷no")
        reply = chat_reply(llm, "Go", params)
    assert (reply.reasoning, reply.text) == ("Hm.", "yes")


@pytest.mark.parametrize(
    "wanted",
    [
        {"json": {"type": "nothing"}},
        {"json": "{"},
        {"regex": "("},
        {"choice": []},
        {"structural_tag": "x"},
        {"grammar": 5},
    ],
)
def test_a_format_that_does_not_compile_is_refused(k2, wanted):
    with pytest.raises(RequestError, match="structured_outputs"):
        k2.chat("Go", hot(0, structured_outputs=wanted))


def test_bad_words_are_never_completed(k2):
    tokens = k2._engine.tokenizer.encode_text("QZ")
    reply = generate_reply(k2, "Go", hot(0, max_tokens=200, allowed_token_ids=[*tokens, 30], bad_words=["QZ"]))
    assert "Q" in reply.text and "Z" in reply.text and "QZ" not in reply.text


def test_an_answer_that_breaks_its_schema_is_never_a_success(k2, script):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    script(k2._engine, '["a","a"]<|im_end|>')
    with pytest.raises(RequestError, match=r"^structured_outputs: .*uniqueItems"):
        k2.chat("Go", hot(0, structured_outputs={"json": schema}), chat_template_kwargs=NO_THINKING)


def test_text_that_spells_a_marker_stays_in_a_structured_answer(kimi_vl):
    with LLM(kimi_vl) as llm:
        reply = chat_reply(llm, "Go", hot(0, structured_outputs={"choice": ["a ◁think▷ b"]}))
    assert (reply.reasoning, reply.text) == ("", "a ◁think▷ b")


def test_the_token_that_ends_a_bare_opener_cannot_begin_an_unknown_name():
    words = trained_tokenizer(SIZE, CONTROL)
    words.add_tokens(["=get", "=put"])
    tokenizer = JsonTokenizer(words)
    markers = Markers(calls=CALLS["qwen3_coder"])
    calls = GrammarCompiler(tokenizer, SIZE + 2, [0], 2**20).calls(markers.calls, TOOLS[:1], True, True)
    parser = Parser(markers, tokenizer)
    guide = Guide(parser, [0], calls=calls)

    def banned_after(text):
        for token in tokenizer.encode(text):
            parser.feed(token)
            guide.advance(token)
        return [tokenizer.decode([token]) for token in guide.allowed().banned]

    assert banned_after("So ") == []
    assert banned_after("<function") == ["=put"]
    banned_after("=get")
    assert tokenizer.decode(guide.allowed().forced).startswith("-time>")
