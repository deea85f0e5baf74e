"""One scripted reply through all three dialects, with the official clients."""

import base64
import io
import json
from functools import partial

import anthropic
import openai
import pytest

from fixtures.kimi import PAD
from fixtures.samples import data_url, encoded, image_part, picture, user

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
FUNCTION = {"name": "run", "description": "Runs it.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
ANTHROPIC_TOOLS = [
    {"name": "run", "description": "Runs it.", "input_schema": SCHEMA},
    {"type": "web_search_20250305", "name": "web_search"},
]
HI = [{"role": "user", "content": "Hi"}]
PNG = encoded(picture(40, 40))


def calling(*calls):
    listed = "".join(
        f'<|tool_call_begin|>functions.{name}:{n}<|tool_call_argument_begin|>{{"input": "{text}"}}<|tool_call_end|>'
        for n, (name, text) in enumerate(calls)
    )
    return f"Hm.</think>On it.<|tool_calls_section_begin|>{listed}<|tool_calls_section_end|><|im_end|>"


@pytest.mark.parametrize("stream", [False, True])
def test_chat(k2, script, stream):
    script(k2.engine, calling(("run", "é"), ("run", "ls")))
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in k2.client.chat.completions.create(model="m", messages=HI, tools=CHAT_TOOLS, stream=True):
            state.handle_chunk(chunk)
    [choice] = (
        state.get_final_completion()
        if stream
        else k2.client.chat.completions.create(model="m", messages=HI, tools=CHAT_TOOLS)
    ).choices
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content, choice.finish_reason) == (
        "Hm.",
        "Hm.",
        "On it.",
        "tool_calls",
    )
    assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == [
        ("run", {"input": "é"}),
        ("run", {"input": "ls"}),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(k2, script, stream):
    script(k2.engine, calling(("run", "é"), ("run", "ls")))
    request = {"model": "m", "messages": HI, "tools": ANTHROPIC_TOOLS, "max_tokens": 500}
    if stream:
        with k2.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = k2.anthropic.messages.create(**request, extra_query={"beta": "true"})
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "On it.", "tool_use") and thinking.signature
    assert [(call.name, call.input) for call in calls] == [("run", {"input": "é"}), ("run", {"input": "ls"})]
    counted = k2.anthropic.messages.count_tokens(model="m", messages=HI, tools=ANTHROPIC_TOOLS)
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_responses_with_custom_and_namespaced_tools(k2, script, stream):
    script(k2.engine, calling(("run", "é"), ("patch", "a\\nb"), ("files__run", "ls")))
    tools = [
        *RESPONSES_TOOLS,
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "files", "description": "", "tools": RESPONSES_TOOLS[:1]},
    ]
    request = {"model": "m", "input": "Hi", "tools": tools, "include": ["reasoning.encrypted_content"], "store": False}
    if stream:
        with k2.client.responses.stream(**request) as source:
            events, response = list(source), source.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "On it."
        assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
            item.id for item in response.output
        ]
    else:
        response = k2.client.responses.create(**request)
    reasoning, _, plain, custom, namespaced = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == ("Hm.", "On it.", "completed")
    assert (plain.name, plain.arguments, custom.type, custom.input) == (
        "run",
        '{"input": "é"}',
        "custom_tool_call",
        "a\nb",
    )
    assert (namespaced.namespace, namespaced.name) == ("files", "run")


def test_the_same_history_makes_the_same_prompt_in_every_dialect(k2, prompts):
    url, arguments = data_url(PNG, "image/png"), '{"input": "ls"}'
    call = {"id": "x", "type": "function", "function": {"name": "run", "arguments": arguments}}
    chat = [
        {"role": "developer", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "x", "content": user("See:", image_part(picture(40, 40)))[0]["content"]},
        {"role": "system", "content": "Hurry."},
    ]
    k2.client.chat.completions.create(model="m", messages=chat, tools=CHAT_TOOLS, max_tokens=1)

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "function_call", "call_id": "call_7", "name": "run", "arguments": arguments},
        {
            "type": "function_call_output",
            "call_id": "call_7",
            "output": [{"type": "input_text", "text": "See:"}, {"type": "input_image", "image_url": url}],
        },
        {"role": "developer", "content": "Hurry."},
    ]
    response = k2.client.responses.create(
        model="m", instructions="Be brief.", input=items, tools=RESPONSES_TOOLS, max_output_tokens=1
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()},
    }
    turn = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "d"},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "id": "toolu_1", "name": "run", "input": {"input": "ls"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "See:"}, image]}
    messages = [*HI, {"role": "assistant", "content": turn}, {"role": "user", "content": [result]}, chat[-1]]
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    k2.anthropic.messages.create(
        model="m", system=system, messages=messages, tools=ANTHROPIC_TOOLS, max_tokens=1, metadata={"user_id": "u"}
    )

    assert prompts[0] == prompts[1] == prompts[2]
    assert "<think>Hm.</think>On it." in prompts[0] and "[functions.run:0]See:<|media_pad|>" in prompts[0]


def test_results_that_come_back_in_another_order_are_put_in_that_of_their_calls(k2, prompts):
    calls = [{"id": id, "type": "function", "function": {"name": "run", "arguments": "{}"}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": id.upper()} for id in "ba"]
    thought = {"type": "thinking", "thinking": "Hm."}
    k2.chat(messages=[*HI, {"role": "assistant", "content": [thought], "tool_calls": calls}, *results], max_tokens=1)

    items = [{"type": "function_call", "call_id": id, "name": "run", "arguments": "{}"} for id in "ab"]
    items += [{"type": "function_call_output", "call_id": id, "output": id.upper()} for id in "ba"]
    items = [*HI, {"role": "assistant", "content": [thought]}, *items]
    k2.client.responses.create(model="m", input=items, max_output_tokens=1)

    uses = [{"type": "tool_use", "id": id, "name": "run", "input": {}} for id in "ab"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": id.upper()} for id in "ba"]
    messages = [*HI, {"role": "assistant", "content": [thought, *uses]}, {"role": "user", "content": results}]
    k2.anthropic.messages.create(model="m", messages=messages, max_tokens=1)

    assert prompts[0] == prompts[1] == prompts[2] and "<think>Hm.</think>" in prompts[0]
    assert prompts[0].index("[functions.run:0]A") < prompts[0].index("[functions.run:1]B")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "high"}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"chat_template_kwargs": {"thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"enable_thinking": False}, False),
        ({"reasoning_effort": "none"}, False),
        ({"thinking": {"type": "disabled"}}, False),
    ],
)
def test_every_spelling_of_the_thinking_switch_drives_template_and_parser(k2, script, prompts, fields, thinks):
    script(k2.engine, "Words<|im_end|>")
    message = k2.chat(messages=HI, **fields).json()["choices"][0]["message"]
    assert prompts[0].endswith("<think>" if thinks else "<think></think>")
    assert (message.get("reasoning"), message["content"]) == (("Words", None) if thinks else (None, "Words"))


def test_every_dialect_holds_the_answer_to_a_schema_after_thinking(k2, script):
    script(k2.engine, "Hm.</think>not JSON")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    format = {"type": "json_schema", "name": "s", "schema": schema}
    chat = k2.client.chat.completions.create(
        model="m", messages=HI, response_format={"type": "json_schema", "json_schema": format}
    )
    response = k2.client.responses.create(model="m", input="Hi", text={"format": format})
    message = k2.anthropic.messages.create(
        model="m", messages=HI, max_tokens=500, output_config={"format": {"type": "json_schema", "schema": schema}}
    )
    for text in chat.choices[0].message.content, response.output_text, message.content[1].text:
        assert json.loads(text) == {"a": 1}
    assert chat.choices[0].message.reasoning == message.content[0].thinking == "Hm."


def test_anthropic_prefill_stop_sequences_and_errors(k2, script, prompts):
    script(k2.engine, " blue. And")
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    message = k2.anthropic.messages.create(model="m", messages=messages, max_tokens=50, stop_sequences=["."])
    assert prompts[0].endswith("<|im_middle|>It is")
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" blue", "stop_sequence", ".")
    with pytest.raises(anthropic.NotFoundError) as error:
        k2.anthropic.messages.create(model="other", messages=HI, max_tokens=1)
    assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "not_found_error")


def test_a_pdf_becomes_one_image_for_each_page(k2):
    def ask(pages):
        file = io.BytesIO()
        picture(60, 80).save(file, "PDF", save_all=True, append_images=[picture(60, 80, 1)] * (pages - 1))
        part = {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(file.getvalue())}}
        return k2.chat(messages=user(part), max_tokens=1, return_token_ids=True).json()

    assert ask(3)["prompt_token_ids"].count(PAD) == 3 * ask(1)["prompt_token_ids"].count(PAD) > 0
    assert "33 pages" in ask(33)["error"]["message"]
    assert "not a PDF" in k2.chat(messages=user({"type": "file", "file": {"file_data": data_url(PNG)}})).text


def test_stored_turns_make_the_prompt_that_replayed_ones_make(k2, script, prompts):
    script(k2.engine, calling(("run", "ls")))
    create = partial(k2.client.responses.create, model="m", tools=RESPONSES_TOOLS)
    first = create(input="Hi", instructions="Only this turn.")
    assert k2.client.responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "a.txt"}
    create(input=[*HI, *(item.model_dump() for item in first.output), result])
    create(input=[*HI, *({"type": "item_reference", "id": item.id} for item in first.output), result])
    turn = {"model": "m", "input": [result], "previous_response_id": first.id, "tools": RESPONSES_TOOLS}
    assert create(**turn).usage.input_tokens == k2.client.responses.input_tokens.count(**turn).input_tokens
    assert prompts[1] == prompts[2] == prompts[3] and "On it." in prompts[1]
    k2.client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        create(**turn)
    with pytest.raises(openai.BadRequestError, match="conversation"):
        create(input="Hi", conversation="conv_1")


def test_a_response_has_the_logprobs_of_its_text_and_marks_a_cut_call(k2, script):
    script(k2.engine, calling(("run", "a b c d e f g h")))
    create = partial(k2.client.responses.create, model="m", input="Hi", tools=RESPONSES_TOOLS)
    whole = create(top_logprobs=2, extra_body={"cache_salt": "new"})
    scores = whole.output[1].content[0].logprobs
    assert "".join(each.token for each in scores) == "On it." and len(scores[0].top_logprobs) == 2
    assert whole.usage.input_tokens_details.cache_write_tokens == whole.usage.input_tokens // 16 * 16
    cut = create(max_output_tokens=whole.usage.output_tokens - 6)
    assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]


def test_chat_with_custom_and_allowed_tools(k2, script, prompts):
    script(k2.engine, calling(("patch", "a\\nb")))
    patch = {"type": "custom", "custom": {"name": "patch"}}
    create = partial(k2.client.chat.completions.create, model="m", tools=[*CHAT_TOOLS, patch], max_tokens=90)
    assert create(messages=HI, tool_choice=patch).choices[0].message.tool_calls[0].type == "custom"
    message = create(messages=HI).choices[0].message
    assert (message.tool_calls[0].custom.name, message.tool_calls[0].custom.input) == ("patch", "a\nb")
    [call] = [call for chunk in create(messages=HI, stream=True) for call in chunk.choices[0].delta.tool_calls or ()]
    assert call.custom == {"name": "patch", "input": "a\nb"}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": CHAT_TOOLS}}
    reply = create(messages=[*HI, message, *HI], tool_choice=allowed).choices[0].message
    assert {call.function.name for call in reply.tool_calls} == {"run"} and '{"input": "a\\nb"}' in prompts[-1]


def test_anthropic_errors_documents_and_typed_tools_reach_the_model(k2, prompts):
    text = [{"type": "text", "text": "Owls hunt."}]
    blocks = [
        {"type": "tool_result", "tool_use_id": "a", "content": "no such file", "is_error": True},
        {"type": "search_result", "source": "wiki", "title": "Owls", "content": text},
        {"type": "document", "source": {"type": "content", "content": "Bats fly."}},
    ]
    use = {"type": "tool_use", "id": "a", "name": "bash", "input": {}}
    messages = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": blocks}]
    create = partial(k2.anthropic.messages.create, model="m", messages=messages, max_tokens=0)
    reply = create(tools=[{"type": "bash_20250124", "name": "bash"}])
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert all(text in prompts[0] for text in ("Error: no such", "Source: wiki\nOwls hunt.", "Bats fly.", "restart"))
    with pytest.raises(anthropic.BadRequestError, match="computer_20250124"):
        create(tools=[{"type": "computer_20250124", "name": "computer"}])
