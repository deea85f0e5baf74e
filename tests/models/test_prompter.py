import pytest

from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import prompt_text
from moonlet import LLM, SamplingParams
from moonlet.inputs.chat.conversation import Conversation, Message


@pytest.mark.parametrize(
    ("name", "advice", "thinking", "wanted"),
    [
        ("omni", {}, None, {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ("omni", {"temperature": 0.3, "top_k": None}, None, {"temperature": 0.3, "top_p": 0.95, "top_k": 20}),
        ("kimi_k2", {}, None, {"temperature": 1.0, "top_p": 0.95}),
        ("kimi_k2", {}, False, {"temperature": 0.6, "top_p": 0.95}),
        ("kimi_k2", {"temperature": 1.0}, False, {"temperature": 1.0, "top_p": 0.95}),
    ],
)
def test_sampling_is_the_requests_or_the_checkpoints_or_its_makers(request, tmp_path, name, advice, thinking, wanted):
    folder = edited(request.getfixturevalue(name), tmp_path, "generation_config.json", **advice)
    conversation = Conversation([Message("user", "Hi")], template_variables={"thinking": thinking})
    with LLM(folder, speech=False) as llm:
        params = llm._engine.request(conversation, SamplingParams()).params
        assert llm._engine.request(conversation, SamplingParams(top_p=0.5)).params.top_p == 0.5
    assert {key: getattr(params, key) for key in wanted} == wanted


@pytest.mark.parametrize("name", ["granite", "omni"])
def test_a_template_without_ids_gets_results_in_the_order_of_their_calls(request, name):
    calls = [{"id": id, "function": {"name": id, "arguments": "{}"}} for id in ("sun", "moon")]
    results = [{"role": "tool", "tool_call_id": id, "content": f"{id} is up"} for id in ("moon", "sun")]
    with LLM(request.getfixturevalue(name), speech=False) as llm:
        text = prompt_text(llm, chat_reply(llm, [{"role": "assistant", "tool_calls": calls}, *results], greedy(1)))
    assert text.index("sun is up") < text.index("moon is up")


def test_a_template_that_takes_only_parts_still_gets_plain_text(llama):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    with LLM(llama, chat_template=template) as llm:
        assert prompt_text(llm, chat_reply(llm, "Hello", greedy(1))) == "Hello"
