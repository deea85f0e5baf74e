"""A real server, driven by the official client."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from fixtures.oracle import logprobs_from
from fixtures.samples import data_url, encoded, image_part, picture, user
from fixtures.servers import hosting

HELLO = [{"role": "user", "content": "Hello"}]


def create(server, messages=HELLO, extra=(), **fields):
    extra_body = {"ignore_eos": True, "return_token_ids": True, **dict(extra)}
    fields = {"model": "m", "temperature": 0, "max_tokens": 12} | fields
    return server.client.chat.completions.create(messages=messages, extra_body=extra_body, **fields)


def test_health_and_models(server):
    assert server.http.get("/health").status_code == 200
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("m", 2048)


def test_the_summarys_curl_line_works(server):
    assert all(word in server.summary for word in ("device", "kernels", "weights", "cache"))
    answer = subprocess.run(server.summary.splitlines()[-1], shell=True, capture_output=True, check=True).stdout
    assert json.loads(answer)["object"] == "chat.completion"


def test_logprobs_are_the_models_own(server, smolvlm):
    reply = create(server, temperature=1.7, frequency_penalty=1, logprobs=True, top_logprobs=3)
    tokens, entries = reply.choices[0].token_ids, reply.choices[0].logprobs.content
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    rows = logprobs_from(oracle, reply.prompt_token_ids, tokens)
    for token, entry, row in zip(tokens, entries, rows, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_a_stream_adds_up_to_the_whole_reply(server):
    fields = {"messages": user(image_part(picture(70, 40)), "What?"), "temperature": 1, "seed": 5, "logprobs": True}
    whole = create(server, **fields)
    first, *middle, last = create(server, **fields, stream=True, stream_options={"include_usage": True})
    choices, [wanted] = [chunk.choices[0] for chunk in middle], whole.choices
    assert first.choices[0].delta.role == "assistant" and first.prompt_token_ids == whole.prompt_token_ids
    assert "".join(choice.delta.content or "" for choice in choices) == wanted.message.content
    assert [token for choice in choices for token in choice.token_ids] == wanted.token_ids
    assert [entry for choice in choices for entry in choice.logprobs.content] == wanted.logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * 11 + ["length"]

    prompt = len(whole.prompt_token_ids)
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == ([], prompt, prompt + 12)
    assert last.usage.prompt_tokens_details.cached_tokens == (prompt - 1) // 16 * 16


def test_a_stop_string(server):
    letter = transformers.AutoTokenizer.from_pretrained(server.client.models.list().data[0].root).encode("x")[0]
    [choice] = create(server, logit_bias={letter: 100}, stop=["xxx"]).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason, len(choice.token_ids)) == (
        "",
        "stop",
        "xxx",
        3,
    )


def test_tools_reach_the_template_in_their_own_key_order(server, smolvlm):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm)
    wanted = tokenizer.apply_chat_template(HELLO, tools=tools, add_generation_prompt=True, return_dict=False)
    assert create(server, tools=tools).prompt_token_ids == wanted


def test_an_http_image_reads_as_the_same_data(server):
    image = picture(40, 70)
    with hosting({"/a.png": (200, {}, encoded(image))}) as (port, _):
        fetched = create(
            server, user({"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{port}/a.png"}}), logprobs=True
        )
    assert fetched.choices == create(server, user(image_part(image)), logprobs=True).choices


BAD_REQUESTS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    ({"messages": user({"type": "text"})}, "messages[0].content[0].text"),
    ({"messages": user("a", {"type": "image_url", "image_url": {"url": data_url(b"no")}})}, "messages[0].content[1]"),
    ({"messages": user({"type": "image_url", "image_url": {"url": "file:///a.png"}})}, "messages[0].content[0]"),
    ({"messages": user({"type": "audio_url", "audio_url": {"url": data_url(b"")}})}, "messages[0].content[0]"),
    ({"messages": user("many words " * 3000)}, "messages"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"stop": [1]}, "stop"),
    ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias.x"),
    ({"stop_token_ids": [-1]}, "stop_token_ids"),
    ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"mm_processor_kwargs": {"colour": 1}}, "mm_processor_kwargs"),
    ({"messages": user(image_part(picture(9, 9))), "mm_processor_kwargs": {"size": 9}}, "mm_processor_kwargs.size"),
]


@pytest.mark.parametrize(("fields", "param"), BAD_REQUESTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_names_the_field(server, fields, param, stream):
    response = server.chat(**{"messages": HELLO, "stream": stream} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert param in error["message"]


@pytest.mark.parametrize("body", [b"", b'{"messages": [', b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(5))
def test_broken_json(server, body):
    response = server.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


def test_an_unknown_model_or_route_is_a_404(server):
    with pytest.raises(openai.NotFoundError, match="this server has m"):
        create(server, model="other")
    assert server.http.get("/v1/nothing").json()["error"]["message"].startswith("There is no route GET /v1/nothing.")


def test_bad_requests_disturb_no_other(server):
    wanted = create(server, max_tokens=400).choices
    with ThreadPoolExecutor() as pool:
        good = [pool.submit(create, server, max_tokens=400) for _ in range(3)]
        assert {server.chat(**{"messages": HELLO} | fields).status_code for fields, _ in BAD_REQUESTS} == {400}
        assert all(future.result().choices == wanted for future in good)
