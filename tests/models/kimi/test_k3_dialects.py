"""Kimi-K3's chat format behind each dialect of the API."""

import json

import pytest

from fixtures.drafts import NO_DRAFTS
from fixtures.grammars import record, tool
from fixtures.servers import serving_here
from tests.models.kimi.test_k3_prompter import END, markup

SCHEMA = record(["port"], port={"type": "string"}, days={"type": "array"})
GO = [{"role": "user", "content": "Go"}]
ARGUMENTS = [{"port": "Brest", "days": [1]}, {"port": "1"}]
REPLY = markup(
    'Hm.[/think][response]Wait.[/response][tools][call tool="f" index="1"][argument key="port" type="string"]Brest'
    '[/argument][argument key="days" type="array"][1][/argument][/call]'
    f'[call tool="f" index="2"][argument key="port" type="string"]1[/argument][/call][/tools]{END}'
)


@pytest.fixture(scope="module")
def k3(kimi_k3):
    defaults = {"thinking_effort": "low"}
    with serving_here(kimi_k3, threads=1, speculative_config=NO_DRAFTS, default_chat_template_kwargs=defaults) as k3:
        yield k3


def streamed_chat_completion(server):
    with server.client.chat.completions.stream(model="m", messages=GO, tools=[tool(SCHEMA)]) as stream:
        message = stream.get_final_completion().choices[0].message
    return message.reasoning, message.content, [json.loads(call.function.arguments) for call in message.tool_calls]


def response(server):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    reasoning, message, *calls = server.client.responses.create(model="m", input="Go", tools=tools).output
    return reasoning.content[0].text, message.content[0].text, [json.loads(call.arguments) for call in calls]


def streamed_message(server):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    with server.anthropic.messages.stream(model="m", messages=GO, tools=tools, max_tokens=400) as stream:
        thinking, text, *calls = stream.get_final_message().content
    return thinking.thinking, text.text, [call.input for call in calls]


def ollama_chat(server):
    body = {"model": "m", "messages": GO, "tools": [tool(SCHEMA)], "stream": False, "think": True}
    message = server.http.post("/api/chat", json=body).json()["message"]
    return message["thinking"], message["content"], [call["function"]["arguments"] for call in message["tool_calls"]]


@pytest.mark.parametrize("ask", [streamed_chat_completion, response, streamed_message, ollama_chat])
def test_reasoning_an_answer_and_two_calls(k3, script, ask):
    script(k3.engine, REPLY)
    assert ask(k3) == ("Hm.", "Wait.", ARGUMENTS)


@pytest.mark.parametrize(("fields", "level"), [({}, "low"), ({"reasoning_effort": "high"}, "high")])
def test_a_requests_effort_beats_the_servers_under_its_other_name(k3, fields, level):
    tokens = k3.http.post("/tokenize", json={"messages": GO} | fields).json()["tokens"]
    assert f"`thinking_effort={level}`" in k3.engine.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("path", "counter", "body"),
    [("/v1/responses", "input_tokens", {"input": "Go"}), ("/v1/messages", "count_tokens", {"messages": GO})],
)
def test_a_count_includes_the_message_that_states_the_format(k3, path, counter, body):
    body = body | {"model": "m", "max_tokens": 1, "thinking": False, "cache_salt": path, "guided_json": SCHEMA}
    usage = k3.http.post(path, json=body).json()["usage"]
    assert k3.http.post(f"{path}/{counter}", json=body).json()["input_tokens"] == usage["input_tokens"]
