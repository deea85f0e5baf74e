# ruff: noqa: E501

import json

import pytest

from fixtures import qwen
from fixtures.grammars import tool
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import prompt_text
from moonlet import LLM, SamplingParams

TOOLS = [tool({"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}})]
CODER_TEMPLATE = qwen.TEMPLATE.replace(
    "{{ c.function.name }} {{ c.function.arguments }}",
    "<function={{ c.function.name }}>{% for key, value in c.function.arguments | items %}{{ key }}:{{ value }}{% endfor %}",
)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return qwen.text(tmp_path_factory.mktemp("qwen3"))


@pytest.mark.parametrize(
    ("template", "call", "past"),
    [
        (None, '{"name": "f", "arguments": {"s": "5", "n": 5}}', 'f {"s": "5", "n": 5}'),
        (
            CODER_TEMPLATE,
            "<function=f>\n<parameter=s>\n5\n</parameter>\n<parameter=n>\n5\n</parameter>\n</function>",
            "<function=f>s:5n:5",
        ),
    ],
    ids=["json", "xml"],
)
def test_calls_take_the_form_of_the_template_and_go_back_into_it(qwen3, script, template, call, past):
    with LLM(qwen3, chat_template=template) as llm:
        script(llm._engine, f"<think>\nHm.\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>")
        reply = chat_reply(llm, "Go", SamplingParams(max_tokens=200), tools=TOOLS)
        [made] = reply.tool_calls
        assert (reply.reasoning, made.name, json.loads(made.arguments)) == ("Hm.", "f", {"s": "5", "n": 5})
        turn = {
            "role": "assistant",
            "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": made.arguments}}],
        }
        assert past in prompt_text(llm, chat_reply(llm, [turn], greedy(1), tools=TOOLS))


def test_a_think_block_in_a_past_turns_text_is_its_reasoning(qwen3):
    with LLM(qwen3) as llm:
        inline, apart = (
            chat_reply(llm, [{"role": "assistant"} | fields], greedy(1)).prompt_token_ids
            for fields in ({"content": "<think>\nHm.\n</think>\n\nYes."}, {"content": "Yes.", "reasoning": "Hm."})
        )
    assert inline == apart


@pytest.mark.parametrize("closer", ["", "\n</tool_call>"])
def test_a_bare_function_tag_after_prose_is_a_call_under_the_grammar(qwen3, script, closer):
    tools = [tool({"properties": {"n": {"const": 5}}, "required": ["n"]})]
    with LLM(qwen3, chat_template=CODER_TEMPLATE) as llm:
        for rest in (f"f>\n<parameter=n>\n5\n</parameter>\n</function>{closer}<|im_end|>", "☃"):
            script(llm._engine, f"<think>\n<function=g\n</think>\n\nI will look.\n\n<function={rest}")
            reply = chat_reply(llm, "Go", SamplingParams(max_tokens=300, seed=0), tools=tools, tool_choice="auto")
            assert (reply.reasoning, reply.text) == ("<function=g", "I will look.")
            assert (reply.tool_calls[0].name, reply.tool_calls[0].arguments) == ("f", '{"n": 5}')
