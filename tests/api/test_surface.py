"""The rest of vLLM's surface."""

import httpx
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.support.oracle import logprobs_from
from tests.support.samples import image_part, picture, user
from tests.support.servers import serving, serving_here

HI = [{"role": "user", "content": "Hi"}]


def test_echo_scores_a_prompt_without_generating(server, smolvlm):
    prompts = [[40, 50, 60, 70], [99, 98]]
    reply = server.client.completions.create(model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    for tokens, choice in zip(prompts, reply.choices, strict=True):
        rows, (first, *scores) = logprobs_from(oracle, tokens[:1], tokens[1:]), choice.logprobs.token_logprobs
        assert first is None and scores == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-4)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(
            rows.amax(1).tolist(), abs=1e-4
        )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 0)


def test_completions_stream_as_they_add_up(server):
    request = {"model": "m", "prompt": "The name", "seed": 1, "echo": True, "extra_body": {"ignore_eos": True}}
    whole = server.client.completions.create(**request)
    chunks = list(
        server.client.completions.create(
            **request, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True}
        )
    )
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == whole.choices[0].text
    assert whole.choices[0].text.startswith("The name")
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 17), 16]


def test_n_replies_differ_and_count_the_prompt_once(server):
    request = {"messages": HI, "max_tokens": 8, "seed": 3, "ignore_eos": True, "return_token_ids": True}
    one, three = server.chat(**request).json(), server.chat(**request, n=3).json()
    assert [choice["index"] for choice in three["choices"]] == [0, 1, 2] and three["choices"][0] == one["choices"][0]
    assert len({tuple(choice["token_ids"]) for choice in three["choices"]}) == 3
    assert (three["usage"]["prompt_tokens"], three["usage"]["completion_tokens"]) == (one["usage"]["prompt_tokens"], 24)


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


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "Hi<|end|><|turn|>assistant\n"),
        ({"add_generation_prompt": False}, "Hi<|end|>"),
        ({"continue_final_message": True}, "\nHi"),
    ],
)
def test_tokenize_and_detokenize(server, fields, ending):
    reply = server.http.post("/tokenize", json={"messages": HI, "return_token_strs": True} | fields).json()
    text = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]
    assert text.endswith(ending) and text == "".join(reply["token_strs"])
    assert server.http.post("/tokenize", json={"prompt": text}).json() == reply | {"token_strs": None}


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": "{{ 1 }}"},
        {"use_beam_search": True},
        {"kv_transfer_params": {"a": 1}},
        {"n": 1000},
        {"modalities": ["text", "audio"]},
        {"tool_choice": "required"},
        {"guided_regex": "("},
        {"media_io_kwargs": {"image": {}}},
        {"continue_final_message": True, "add_generation_prompt": True},
    ],
    ids=str,
)
def test_refused_fields(server, fields):
    response = server.chat(messages=HI, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


def test_metrics_count_a_request(server):
    def read():
        samples = (
            s for family in text_string_to_metric_families(server.http.get("/metrics").text) for s in family.samples
        )
        return {(s.name, s.labels.get("finished_reason")): s.value for s in samples if s.labels["model_name"] == "m"}

    before, usage = (
        read(),
        server.chat(messages=user(image_part(picture(9, 9))), max_tokens=5, ignore_eos=True).json()["usage"],
    )
    added = {
        key[0].removeprefix("vllm:"): value - before.get(key, 0)
        for key, value in read().items()
        if key[1] in (None, "length")
    }
    assert (added["prompt_tokens_total"], added["generation_tokens_total"]) == (usage["prompt_tokens"], 5)
    assert (
        added["request_success_total"],
        added["inter_token_latency_seconds_count"],
        added["mm_cache_queries_total"],
    ) == (1, 4, 1)
    assert {"num_requests_running", "kv_cache_usage_perc", "cache_config_info", "num_preemptions_total"} <= added.keys()


def test_keys_guard_all_but_health_and_preflights(llama):
    with serving(llama, "--api-key", "one", "two", "--allowed-origins", '["http://app.test"]', api_key="two") as server:
        assert server.http.get("/version", headers={"X-Request-Id": "r1"}).headers["x-request-id"] == "r1"
        assert server.anthropic.messages.count_tokens(model="m", messages=HI).input_tokens > 0
        with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer three"}, trust_env=False) as stranger:
            statuses = [stranger.get(path).status_code for path in ("/health", "/ping", "/metrics", "/v1/models")]
            assert [*statuses, stranger.post("/tokenize").status_code] == [200, 200, 401, 401, 401]
            for origin, status in ("http://app.test", 200), ("http://other.test", 400):
                headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                assert stranger.options("/v1/chat/completions", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 1}}, "--limit-mm-per-prompt"),
    ],
)
def test_media_limits_name_their_flag(smolvlm, settings, flag):
    with serving_here(smolvlm, **settings) as server:
        response = server.chat(messages=user(*[image_part(picture(9, 9))] * 2))
        assert response.status_code == 400 and flag in response.text
        assert server.chat(messages=HI, max_tokens=1).status_code == 200
