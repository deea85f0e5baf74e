"""Ollama's API, through its official client."""

import json

import ollama
import pytest
from ollama import _types

from fixtures.servers import serving_here
from moonlet.entrypoints.api.ollama.embeddings import OllamaEmbedRequest
from moonlet.entrypoints.api.ollama.fields import OllamaOptions, OllamaRunRequest
from moonlet.entrypoints.api.ollama.generation import OllamaChatRequest, OllamaGenerateRequest, OllamaMessage
from moonlet.entrypoints.cli.main import main

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "num_predict": 6}


@pytest.fixture(scope="module")
def server(kimi_k2):
    with serving_here(kimi_k2, max_model_len=2048) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url)


@pytest.fixture
def requests(server, monkeypatch):
    """Each request that reaches the model."""
    seen = []
    make_replies = server.engine.replies
    monkeypatch.setattr(server.engine, "replies", lambda requests: seen.extend(requests) or make_replies(requests))
    return seen


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (OllamaChatRequest, _types.ChatRequest),
        (OllamaGenerateRequest, _types.GenerateRequest),
        (OllamaEmbedRequest, _types.EmbedRequest),
        (OllamaMessage, _types.Message),
        (OllamaOptions, _types.Options),
    ],
)
def test_every_field_of_the_client_is_declared(ours, theirs):
    assert theirs.model_fields.keys() <= ours.model_fields.keys()


def test_chat_and_generate_say_what_chat_completions_say(server, client):
    expected = server.chat(messages=HELLO, temperature=0, max_tokens=6, enable_thinking=False, logprobs=True).json()
    [choice] = expected["choices"]
    reply = client.chat("m:latest", HELLO, options=GREEDY, think=False, logprobs=True)
    assert (reply.model, reply.message.content, reply.done_reason) == (
        "m:latest",
        choice["message"]["content"],
        "length",
    )
    assert (reply.prompt_eval_count, reply.eval_count) == (expected["usage"]["prompt_tokens"], 6)
    assert [entry.logprob for entry in reply.logprobs] == [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert reply.total_duration >= reply.load_duration + reply.prompt_eval_duration + reply.eval_duration

    chunks = list(client.generate("m", "Hello", options=GREEDY, think=False, stream=True))
    assert "".join(chunk.response for chunk in chunks) == reply.message.content
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_a_stream_is_the_default(server):
    response = server.http.post("/api/chat", json={"model": "m", "messages": HELLO, "options": GREEDY})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["done"]


def test_options_context_and_raw(server, client, requests):
    options = {
        "top_k": 3,
        "top_p": 0.5,
        "min_p": 0.1,
        "seed": 7,
        "repeat_penalty": 1.5,
        "num_predict": -1,
        "num_gpu": 9,
    }
    reply = client.generate("m", "Hello", raw=True, options=options | {"num_ctx": 8, "stop": ["zzz"]})
    params = requests[0].params
    assert (params.top_k, params.top_p, params.min_p, params.seed, params.repetition_penalty) == (3, 0.5, 0.1, 7, 1.5)
    assert params.stop == ["zzz"] and params.max_tokens == 8 - reply.prompt_eval_count
    assert server.engine.tokenizer.decode(requests[0].prompt.tokens) == "Hello"

    first = client.generate("m", "Hello", system="Be brief.", options=GREEDY)
    client.generate("m", "Again", context=first.context, options=GREEDY)
    assert list(requests[2].prompt.tokens[: len(first.context)]) == first.context
    assert "Be brief." in server.engine.tokenizer.decode(first.context)


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_tool_calls(server, client, script, requests, stream):
    def weather(city: str, day: int | str):
        """Tell the weather."""

    call = (
        '<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo", "day": 3}<|tool_call_end|>'
    )
    script(server.engine, f"Hm.</think><|tool_calls_section_begin|>{call}<|tool_calls_section_end|><|im_end|>")
    replies = client.chat("m", HELLO, tools=[weather], think=True, stream=stream, options={"num_predict": 80})
    messages = [reply.message for reply in (replies if stream else [replies])]
    assert "".join(message.thinking or "" for message in messages) == "Hm."
    [calling] = [message for message in messages if message.tool_calls]
    assert dict(calling.tool_calls[0].function) == {"name": "weather", "arguments": {"city": "Oslo", "day": 3}}

    result = {"role": "tool", "tool_name": "weather", "content": "Snow"}
    client.chat("m", [*HELLO, calling, result], tools=[weather], options={"num_predict": 1})
    assert '{"city": "Oslo", "day": 3}' in server.engine.tokenizer.decode(requests[1].prompt.tokens)
    assert "Snow" in server.engine.tokenizer.decode(requests[1].prompt.tokens)


def test_format(client):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(client.chat("m", HELLO, format=schema, think=False).message.content) == {"a": 1}
    assert client.generate("m", "Hello", format="json", think=False, options=GREEDY).response.lstrip()[0] == "{"


def test_a_long_conversation_is_cut_only_on_request(server, client):
    turns = [{"role": role, "content": "word " * 300} for role in ("user", "assistant") * 8] + HELLO
    for messages, options, cause in (turns, {}, "is 2048 tokens"), (HELLO, {"num_ctx": 2}, "options.num_ctx"):
        with pytest.raises(ollama.ResponseError, match=cause) as raised:
            list(client.chat("m", messages, options=options, stream=True))
        assert raised.value.status_code == 400
    body = {"messages": turns, "truncate": True, "stream": False, "options": GREEDY}
    assert server.http.post("/api/chat", json=body).json()["prompt_eval_count"] < 2048


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"repeat_penalty": 0}}, "options.repeat_penalty"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "options.repeat_last_n"),
        ({"format": "xml"}, "format"),
        ({"suffix": "end"}, "suffix"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Hi"}, "system"),
        ({"context": [10**9]}, "context"),
        ({"images": ["AAAA"]}, "images[0]"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"keep_alive": 0, "prompt": ""}, "keep_alive"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, start):
    response = server.http.post("/api/generate", json={"model": "m", "prompt": "Hello", **fields})
    assert response.status_code == 400 and response.json()["error"].startswith(f"{start}: ")


@pytest.mark.parametrize(("given", "seconds"), [("1h30m", 5400), ("1.5s", 1.5), ("500ms", 0.5), ("-1m", None), (7, 7)])
def test_durations(given, seconds):
    assert OllamaRunRequest(keep_alive=given).idle_seconds == seconds


def test_listings(server, client, kimi_k2, capsys):
    [listed] = client.list().models
    assert (listed.model, listed.size) == ("m", sum(path.stat().st_size for path in kimi_k2.glob("*.safetensors")))
    shown = client.show("m")
    assert {"completion", "tools", "thinking"} <= set(shown.capabilities)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert server.http.get("/api/version").json()["moonlet"] == server.http.get("/version").json()["version"]
    with pytest.raises(ollama.ResponseError, match="does not exist") as raised:
        client.show("other")
    assert raised.value.status_code == 404
    assert main(["ps", server.url]) == 0
    name, _, _, device, context, *_ = capsys.readouterr().out.splitlines()[1].split()
    assert (name, device, context) == ("m", "CPU", "2,048")


@pytest.mark.parametrize("route", ["POST /v1/models", "DELETE /v1/models/m", "POST /api/pull", "DELETE /api/delete"])
def test_the_operators_routes_are_off_by_default(server, route):
    response = server.http.request(*route.split(), json={"model": "m"})
    assert response.status_code == 403 and "--enable-model-management" in response.text
