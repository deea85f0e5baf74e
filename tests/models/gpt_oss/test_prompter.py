"""The harmony format in each dialect, through the real clients."""

import json

import ollama
import pytest

from fixtures import families
from fixtures.grammars import record, tool, whole
from fixtures.servers import serving_here

SCHEMA = record(days=whole(1, 9))
CALL = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days": 3}<|call|>'
)
ASK = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_here(families.gpt_oss(tmp_path_factory.mktemp("gpt_oss"))) as server:
        yield server


def chat(server):
    [choice] = server.client.chat.completions.create(
        model="m", messages=ASK, tools=[tool(SCHEMA)], reasoning_effort="high", max_tokens=99
    ).choices
    [call] = choice.message.tool_calls
    return choice.message.reasoning, call.function.name, json.loads(call.function.arguments)


def responses(server):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    options = {"reasoning": {"effort": "high"}, "max_output_tokens": 99}
    with server.client.responses.stream(model="m", input="Go", tools=tools, **options) as stream:
        thought, call = stream.get_final_response().output
    return thought.content[0].text, call.name, json.loads(call.arguments)


def messages(server):
    tools = [{"name": "f", "input_schema": SCHEMA}]
    options = {"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}, "max_tokens": 99}
    with server.anthropic.messages.stream(model="m", messages=ASK, tools=tools, **options) as stream:
        thought, call = stream.get_final_message().content
    return thought.thinking, call.name, call.input


def ollama_chat(server):
    client = ollama.Client(server.url, headers=server.http.headers)
    [model] = client.list().models
    chunks = list(client.chat(model.model, ASK, tools=[tool(SCHEMA)], think="high", stream=True))
    [call] = [call for chunk in chunks for call in chunk.message.tool_calls or ()]
    return "".join(chunk.message.thinking or "" for chunk in chunks), call.function.name, call.function.arguments


@pytest.mark.parametrize("ask", [chat, responses, messages, ollama_chat])
def test_effort_reasoning_and_a_call(ask, server, script, monkeypatch):
    prompts = []
    make_replies = server.engine.replies

    def replies(requests):
        prompts.extend(server.engine.tokenizer.decode(request.prompt.tokens) for request in requests)
        return make_replies(requests)

    monkeypatch.setattr(server.engine, "replies", replies)
    script(server.engine, CALL)
    assert ask(server) == ("Hm.", "f", {"days": 3})
    assert "Reasoning: high" in prompts[0]
