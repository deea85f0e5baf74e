"""Chat's replies, whole and as the SDK's accumulator builds them from a stream."""

import base64
import json
from functools import partial

import pytest
from openai.types.chat import ChatCompletion

from fixtures.servers import serving_here
from moonlet.entrypoints.api.dialects.choices import ChoicesTranslator
from tests.entrypoints.api.dialects.test_dialects import CHAT_TOOLS, FUNCTION, HI, calling


def whole(server, **request):
    reply = server.client.chat.completions.create(model="m", **request)
    ChatCompletion.model_validate(reply.to_dict())
    return reply


def accumulated(server, **request):
    with server.client.chat.completions.stream(model="m", **request) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


@pytest.mark.parametrize("create", [whole, accumulated])
def test_functions_are_called_in_their_own_shape(k2, script, create):
    script(k2.engine, calling(("run", "ls")).replace("On it.", ""))
    [choice] = create(k2, messages=HI, functions=[FUNCTION], function_call={"name": "run"}).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("run", {"input": "ls"})
    assert choice.finish_reason == "function_call" and not choice.message.tool_calls


def test_a_history_of_functions_makes_the_prompt_that_tools_make(k2, prompts):
    call = {"name": "run", "arguments": '{"input": "ls"}'}
    older = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "run", "content": "a.txt"}]
    newer = [
        {"role": "assistant", "tool_calls": [{"id": "x", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "x", "content": "a.txt"},
    ]
    k2.chat(messages=HI + older * 2, functions=[FUNCTION], max_tokens=1)
    k2.chat(messages=HI + newer * 2, tools=CHAT_TOOLS, max_tokens=1)
    assert prompts[0] == prompts[1] and "[functions.run:1]a.txt" in prompts[0]


def test_a_refusal_in_the_history_is_what_the_assistant_said(k2, prompts):
    k2.chat(messages=[*HI, {"role": "assistant", "content": None, "refusal": "I would rather not."}, *HI], max_tokens=1)
    assert "I would rather not." in prompts[0]


@pytest.mark.parametrize("create", [whole, accumulated])
def test_echo_repeats_the_message_that_is_continued(k2, script, create):
    script(k2.engine, " blue.<|im_end|>")
    prefilled = [*HI, {"role": "assistant", "content": "It is"}]
    reply = create(k2, messages=prefilled, extra_body={"echo": True, "continue_final_message": True})
    assert reply.choices[0].message.content == "It is blue."
    reply = create(k2, messages=HI, extra_body={"echo": True, "thinking": False})
    assert reply.choices[0].message.content.strip() == "blue."


@pytest.fixture
def keep_alives(monkeypatch):
    """A keep-alive before every step, as if each took long."""
    step = ChoicesTranslator.step
    monkeypatch.setattr(ChoicesTranslator, "step", lambda self, *args: [self.keep_alive(), *step(self, *args)])


def test_several_choices_with_calls_and_logprobs_add_up_despite_keep_alives(k2, script, keep_alives):
    script(k2.engine, calling(("run", "é"), ("patch", "a\\nb")))
    strict = {"type": "function", "function": FUNCTION | {"strict": True}}
    request = {
        "messages": HI,
        "n": 3,
        "logprobs": True,
        "tools": [strict, {"type": "custom", "custom": {"name": "patch"}}],
    }
    wanted = whole(k2, **request)
    got = accumulated(k2, **request, stream_options={"include_usage": True})
    assert got.usage.total_tokens == wanted.usage.total_tokens
    for choice, wanted_choice in zip(got.choices, wanted.choices, strict=True):
        message = choice.message
        assert (choice.index, choice.finish_reason) == (wanted_choice.index, "tool_calls")
        assert (message.role, message.reasoning, message.content) == ("assistant", "Hm.", "On it.")
        assert message.tool_calls[0].function.parsed_arguments == {"input": "é"}
        assert message.to_dict(warnings=False)["tool_calls"][1]["custom"] == {"name": "patch", "input": "a\nb"}
        assert [each.token for each in choice.logprobs.content] == [
            each.token for each in wanted_choice.logprobs.content
        ]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's method for completions is deprecated
def test_keep_alives_are_chunks_that_add_nothing(k2, script, keep_alives):
    script(k2.engine, "Yes, indeed.<|im_end|>")
    create = partial(k2.client.completions.create, model="m", prompt="Hi", stream=True)
    texts = [chunk.choices[0].text for chunk in create()]
    assert "".join(texts) == "Yes, indeed." and set(texts[::2]) == {""}
    first, *_ = create(extra_body={"return_token_ids": True})
    assert first.choices[0].prompt_token_ids


@pytest.mark.parametrize("format", ["pcm16", "wav"])
def test_streamed_speech_has_one_id_and_the_whole_sound(omni_server, script, format):
    script(omni_server.engine, "Good morning.<|im_end|>")
    request = {"messages": HI, "modalities": ["text", "audio"], "temperature": 0}
    samples = base64.b64decode(whole(omni_server, **request, audio={"format": "pcm16"}).choices[0].message.audio.data)

    with omni_server.client.chat.completions.stream(model="m", **request, audio={"format": format}) as stream:
        deltas = [event.chunk.choices[0].delta.to_dict().get("audio", {}) for event in stream if event.type == "chunk"]
        audio = stream.get_final_completion().choices[0].message.audio
    pieces = [base64.b64decode(delta["data"], validate=True) for delta in deltas if "data" in delta]
    assert len(pieces) > 1 and all(len(piece) % 2 == 0 for piece in pieces)
    assert base64.b64decode(audio.data, validate=True) == b"".join(pieces)
    assert b"".join(pieces)[44 if format == "wav" else 0 :] == samples
    assert audio.transcript == "Good morning."

    history = [*HI, {"role": "assistant", "audio": {"id": audio.id}}, *HI]
    reply = omni_server.chat(messages=history, max_tokens=1, return_prompt_text=True).json()
    assert "Good morning." in reply["prompt_text"]


@pytest.fixture(scope="module")
def omni_server(omni):
    with serving_here(omni) as server:
        yield server
