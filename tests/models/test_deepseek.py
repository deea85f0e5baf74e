"""DeepSeek-V3's architecture, under Moonshot's tokenizer and under DeepSeek's."""

import pytest
import torch
import transformers

from fixtures import kimi
from fixtures.grammars import tool
from fixtures.miniatures import TEMPLATE, trained_tokenizer, write_json
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply
from moonlet import LLM, SamplingParams
from moonlet.inputs.chat.markers import CALLS

TOOLS = [tool({"properties": {"a": {"type": "integer"}}})]
SECTION, CALL, ARGUMENTS, END_CALL, END_SECTION, *_ = vars(CALLS["deepseek_v31"]).values()


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = kimi.text_only(tmp_path_factory.mktemp("deepseek"))
    (folder / "tiktoken.model").unlink()
    control = ["<|end|>", "<|turn|>", "<think>", "</think>", SECTION, CALL, ARGUMENTS, END_CALL, END_SECTION]
    trained_tokenizer(400, control).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": {"content": "<|end|>"}})
    (folder / "chat_template.jinja").write_text(TEMPLATE + "<think>\n\n")
    return folder


def test_the_network(tmp_path):
    with LLM(kimi.text_only(tmp_path), dtype="float32") as llm:
        reply = chat_reply(llm, "Grüße aus 東京, it's 2024!", greedy())
    assert_matches(reply, transformers.DeepseekV3ForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), 1e-4)


@pytest.mark.parametrize(
    ("added", "written"),
    [
        (kimi.MARKERS, "<think>Hm.</think>Four."),
        ({"<|media_start|>": 18}, "◁think▷Hm.◁/think▷Four."),
        ({}, "<think>Hm.</think>Four."),
    ],
    ids=["K2 Thinking", "Kimi-VL", "Moonlight"],
)
def test_moonshots_vocabulary_tells_how_the_model_thinks(tmp_path, script, added, written):
    with LLM(kimi.text_only(tmp_path, added)) as llm:
        script(llm._engine, f"{written}<|im_end|>")
        reply = chat_reply(llm, "2 + 2?", SamplingParams(max_tokens=99))
    assert (reply.reasoning, reply.text) == (("Hm.", "Four.") if added else ("", written))


def test_deepseeks_own_reasoning_and_calls(deepseek, script):
    with LLM(deepseek) as llm:
        script(
            llm._engine, f'Hm.\n</think>\n\nOn it.{SECTION}{CALL}f{ARGUMENTS}{{"a": 1}}{END_CALL}{END_SECTION}<|end|>'
        )
        reply = chat_reply(llm, "Go", SamplingParams(max_tokens=99), tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "On it.", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", '{"a": 1}')]
