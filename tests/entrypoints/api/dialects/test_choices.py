import json

from fixtures.servers import serving_here
from moonlet import SamplingParams
from moonlet.inputs.prompt import Prompt

HI = [{"role": "user", "content": "Hi"}]


def test_n_replies_differ_and_count_the_prompt_once(server):
    request = {"messages": HI, "max_tokens": 8, "seed": 3, "ignore_eos": True, "return_token_ids": True}
    one, three = server.chat(**request).json(), server.chat(**request, n=3).json()
    assert [choice["index"] for choice in three["choices"]] == [0, 1, 2] and three["choices"][0] == one["choices"][0]
    assert len({tuple(choice["token_ids"]) for choice in three["choices"]}) == 3
    assert (three["usage"]["prompt_tokens"], three["usage"]["completion_tokens"]) == (one["usage"]["prompt_tokens"], 24)


def test_flags_set_the_defaults_for_usage_and_for_tokens_as_ids(llama):
    with serving_here(llama, enable_force_include_usage=True, return_tokens_as_token_ids=True) as server:
        *_, last = server.client.chat.completions.create(model="m", messages=HI, max_tokens=1, stream=True)
        assert last.usage.completion_tokens == 1
        for fields, as_ids in ({}, True), ({"return_tokens_as_token_ids": False}, False):
            [choice] = server.chat(messages=HI, max_tokens=1, logprobs=True, **fields).json()["choices"]
            assert choice["logprobs"]["content"][0]["token"].startswith("token_id:") == as_ids


def test_fields_about_the_prompt(server):
    fields = {"prompt_logprobs": 2, "return_token_ids": True, "return_prompt_text": True, "truncate_prompt_tokens": 5}
    reply = server.chat(
        messages=HI, max_tokens=1, logprobs=True, return_tokens_as_token_ids=True, request_id="abc", **fields
    ).json()
    first, *rest = reply["prompt_logprobs"]
    assert first is None and len(rest) == 4 and reply["id"] == "chatcmpl-abc"
    assert "<|turn|>assistant\n".endswith(reply["prompt_text"])
    for token, position in zip(reply["prompt_token_ids"][1:], rest, strict=True):
        assert str(token) in position and {1, 2} <= {entry["rank"] for entry in position.values()}
    [choice] = reply["choices"]
    assert choice["logprobs"]["content"][0]["token"] == f"token_id:{choice['token_ids'][0]}"


def test_a_json_object_may_bring_a_schema_but_cannot_continue_a_message(server):
    format = {"type": "json_object", "schema": {"const": {"v": 1}}}
    [choice] = server.chat(messages=HI, response_format=format, max_tokens=40).json()["choices"]
    assert json.loads(choice["message"]["content"]) == {"v": 1}
    prefilled = [*HI, {"role": "assistant", "content": '{"v":'}]
    refusal = server.chat(messages=prefilled, response_format=format, continue_final_message=True)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "response_format")


def test_the_server_may_set_a_penalty_and_its_template_gets_the_effort(llama):
    settings = {"override_generation_config": {"presence_penalty": 1.5}, "chat_template": "E: {{ reasoning_effort }}"}
    with serving_here(llama, **settings) as server:
        for given, used in (None, 1.5), (0, 0):
            request = server.engine.request(Prompt([40]), SamplingParams(presence_penalty=given))
            assert request.params.presence_penalty == used
        reply = server.chat(messages=HI, max_tokens=1, reasoning_effort="low", return_prompt_text=True)
        assert reply.json()["prompt_text"] == "E: low"
