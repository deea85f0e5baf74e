"""A whole tool round trip on real weights, in each dialect. The second turn computes only what is new."""

import json

import pytest

from fixtures.servers import serving

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city"}
RESULT = '{"temperature_celsius": 17, "sky": "foggy"}'
PAGE = 16


@pytest.fixture(scope="module")
def granite():
    with serving("ibm-granite/granite-3.1-1b-a400m-instruct", "--quantization", "int8") as server:
        yield server


def test_chat(granite):
    request = {
        "model": "m",
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        "temperature": 0,
        "max_tokens": 80,
    }
    first = granite.client.chat.completions.create(messages=QUESTION, **request)
    [call] = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    history = [*QUESTION, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second = granite.client.chat.completions.create(messages=history, **request)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - PAGE


def test_responses(granite):
    request = {
        "model": "m",
        "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
        "temperature": 0,
        "max_output_tokens": 80,
    }
    first = granite.client.responses.create(input=QUESTION, **request, extra_body={"cache_salt": "responses"})
    [call] = first.output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    second = granite.client.responses.create(input=history, **request, extra_body={"cache_salt": "responses"})
    assert "17" in second.output_text
    assert first.usage.input_tokens_details.cached_tokens == 0
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - PAGE


def test_anthropic(granite):
    def turn(number, messages):
        system = f"x-anthropic-billing-header: cch={number};"
        tools = [FUNCTION | {"input_schema": SCHEMA}]
        return granite.anthropic.messages.create(
            model="m",
            system=system,
            messages=messages,
            tools=tools,
            max_tokens=80,
            extra_body={"temperature": 0, "cache_salt": "anthropic"},
        )

    first = turn(1, QUESTION)
    [call] = first.content
    assert call.input == {"city": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = turn(
        2, [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    )
    assert "17" in second.content[0].text
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - PAGE
