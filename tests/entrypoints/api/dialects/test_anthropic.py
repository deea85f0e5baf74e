from functools import partial

import pytest

from moonlet.entrypoints.api.dialects.blocks import BlockTranslator
from tests.entrypoints.api.dialects.test_dialects import ANTHROPIC_TOOLS, HI, calling


def whole(server, **request):
    return server.anthropic.beta.messages.create(model="m", **request)


def streamed(server, **request):
    with server.anthropic.beta.messages.stream(model="m", **request) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("create", [whole, streamed])
def test_the_stop_reason_says_whether_the_context_or_max_tokens_ended_the_reply(k2, create):
    room = 3
    fields = {"ignore_eos": True, "truncate_prompt_tokens": k2.engine.memory.context_length - room}
    create = partial(create, k2, messages=[{"role": "user", "content": "z " * 5000}], extra_body=fields)
    reasons = [create(max_tokens=limit).stop_reason for limit in (room - 1, room, room + 1)]
    assert reasons == ["max_tokens", "max_tokens", "model_context_window_exceeded"]


@pytest.mark.parametrize("create", [whole, streamed])
def test_omitted_thinking_returns_through_its_signature(k2, script, prompts, create):
    script(k2.engine, "Owls hunt.</think>Yes.<|im_end|>")
    message = create(k2, messages=HI, max_tokens=50, thinking={"type": "adaptive", "display": "omitted"})
    assert (message.content[0].thinking, message.content[1].text) == ("", "Yes.")
    whole(k2, messages=[*HI, {"role": "assistant", "content": message.content}, *HI], max_tokens=1)
    assert "<think>Owls hunt.</think>Yes." in prompts[-1]


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "ABC"), ({"type": "thinking_turns", "value": 2}, "BC"), (None, "C")]
)
def test_context_management_clears_the_thinking_of_older_turns(k2, prompts, keep, kept):
    messages = []
    for name in "ABC":
        thinking = {"type": "thinking", "thinking": f"Thought {name}", "signature": "s"}
        messages += [*HI, {"role": "assistant", "content": [thinking, {"type": "text", "text": "Yes."}]}]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    whole(k2, messages=messages + HI, max_tokens=1, context_management={"edits": edits})
    assert "".join(name for name in "ABC" if f"Thought {name}" in prompts[0]) == kept


def test_messages_load_and_remove_tools(k2, prompts):
    deferred = ANTHROPIC_TOOLS[0] | {"defer_loading": True, "input_examples": [{"input": "uptime"}]}
    create = partial(whole, k2, max_tokens=1, tools=[deferred, {"name": "find", "input_schema": {"type": "object"}}])
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "run"}]}
    found = [
        *HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "run"}}
    for messages in HI, found, [*found, {"role": "system", "content": [removal]}]:
        create(messages=messages)
    assert ["uptime" in prompt for prompt in prompts] == [False, True, False]


def test_a_system_message_can_last_until_the_next_user_message(k2, prompts):
    messages = [*HI, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    whole(k2, messages=messages, max_tokens=1)
    whole(k2, messages=[*messages, {"role": "assistant", "content": "Yes."}, *HI], max_tokens=1)
    assert ["Hurry." in prompt for prompt in prompts] == [True, False]


def test_what_claude_code_sends_by_default_with_pings_between_all_steps(k2, script, monkeypatch):
    step = BlockTranslator.step
    monkeypatch.setattr(BlockTranslator, "step", lambda self, *args: [self.keep_alive(), *step(self, *args)])
    script(k2.engine, calling(("run", "ls")))
    request = {
        "system": [{"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}}],
        "messages": HI,
        "tools": ANTHROPIC_TOOLS,
        "max_tokens": 32000,
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    thinking, text, call = streamed(k2, **request).content
    assert (thinking.thinking, text.text, call.input) == ("Hm.", "On it.", {"input": "ls"})
    assert k2.http.post("/v1/messages", json=request | {"stream": True}).text.startswith("event: ping\n")
