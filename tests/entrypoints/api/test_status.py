"""A server as its operator sees it."""

import io
import json
import sys

import openai
import pytest

from fixtures.samples import user
from fixtures.servers import serving_here
from moonlet.entrypoints.cli.main import main

# The names in the queries of vLLM's example dashboard.
SERIES = """e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total num_requests_running
    inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket num_requests_waiting
    time_to_first_token_seconds_bucket kv_cache_usage_perc request_prompt_tokens_bucket request_success_total
    request_generation_tokens_bucket request_queue_time_seconds_sum request_prefill_time_seconds_sum
    request_decode_time_seconds_sum request_max_num_generation_tokens_sum"""


@pytest.fixture(scope="module")
def server(llama):
    options = {"api_key": ["none", "other"], "root_path": "/llm", "response_store_bytes": 200_000}
    with serving_here(llama, override_generation_config={"max_new_tokens": 5}, **options) as server:
        yield server


def test_routes_and_metrics(server):
    def usage():
        return server.chat(messages=user("word " * 30), ignore_eos=True, max_tokens=9).json()["usage"]

    assert usage()["completion_tokens"] == 5 and usage()["prompt_tokens_details"]["cached_tokens"]
    assert server.http.post("/llm/reset_prefix_cache").json() == {"success": True}
    assert not usage()["prompt_tokens_details"]["cached_tokens"]
    assert server.client.models.retrieve("m").id == "m" and server.http.get("/v1/models/a/b").status_code == 404
    assert "messages" in server.http.get("/tokenizer_info").json()["chat_template"]
    assert "requestBody" in server.http.get("/openapi.json").json()["paths"]["/v1/responses"]["post"]
    assert server.http.get("/load").json() == {"server_load": 0}
    text = server.http.get("/metrics").text
    assert all(f"\nvllm:{name}{{" in text for name in SERIES.split())
    assert 'http_requests_total{handler="/v1/models/{name:path}",method="GET",model_name="m",status="4xx"} 1' in text


def test_responses_are_kept_by_key_and_salt_within_a_bound(server):
    mine, theirs = server.client.responses, server.client.with_options(api_key="other").responses
    first = mine.create(model="m", input="Hi", extra_body={"cache_salt": "s"})
    later = [theirs.create(model="m", input="Hi") for _ in range(40)]
    assert mine.retrieve(first.id, extra_query={"cache_salt": "s"}) == first and theirs.retrieve(later[-1].id)
    for responses, id in (mine, first.id), (mine, later[-1].id), (theirs, later[0].id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(id)


def test_chat_and_vllms_bench_line_against_it(server, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    assert main(["chat", "--url", server.url, "--api-key", "none", "--temperature", "0", "Hi"]) == 0
    reply = server.chat(messages=[{"role": "user", "content": "Hi"}], temperature=0).json()
    assert capsys.readouterr().out == reply["choices"][0]["message"]["content"] + "\n"
    line = f"bench serve --base-url {server.url} --api-key none --dataset-name random --random-input-len 9"
    line += f" --random-output-len 4 --num-prompts 3 --request-rate 99 --result-filename {tmp_path}/r.json"
    assert main(line.split()) == 0
    assert json.loads((tmp_path / "r.json").read_text())["total_output_tokens"] == 12
