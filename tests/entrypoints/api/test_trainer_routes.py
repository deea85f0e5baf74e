"""One server as a trainer starts it, for the routes that control it, load its adapters and take token ids."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fixtures import miniatures
from fixtures.adapters import ATTENTION, adapted, base_model
from fixtures.oracle import logprobs_from
from fixtures.servers import serving_here
from fixtures.waiting import eventually

PROMPT = list(range(30, 70))
FLAGS = {
    "dtype": "float32",
    "enable_lora": True,
    "logprobs_mode": "processed_logprobs",
    "max_logprobs": -1,
    "return_sampling_mask": True,
    "enable_return_routed_experts": True,
    "server_dev_mode": True,
    "allow_runtime_lora_updating": True,
    "max_open_requests": 2,
}


@pytest.fixture(scope="module")
def server(granite):
    with serving_here(granite, **FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def oracle(granite):
    return base_model(granite)


def generate(server, model="m", stream=False, **params):
    params = {"max_tokens": 4, "temperature": 1, "seed": 0, "logprobs": 0, "ignore_eos": True} | params
    body = {"model": model, "token_ids": PROMPT, "sampling_params": params, "stream": stream}
    return server.http.post("/inference/v1/generate", json=body)


def assert_sampled_from(model, response):
    choice = response.json()["choices"][0]
    wanted = logprobs_from(model, PROMPT, choice["token_ids"])[range(4), choice["token_ids"]]
    np.testing.assert_allclose([each["logprob"] for each in choice["logprobs"]["content"]], wanted, atol=1e-4)


def test_processed_logprobs_are_normalized_over_the_sampling_mask(server, oracle):
    for choice in generate(server, n=2, temperature=0.5, top_k=5, logprobs=30).json()["choices"]:
        rows = logprobs_from(oracle, PROMPT, choice["token_ids"])
        for row, position, mask in zip(rows, choice["logprobs"]["content"], choice["sampling_mask"], strict=True):
            assert mask == sorted(row.topk(5).indices.tolist())
            wanted = (row[mask] / 0.5).log_softmax(0)[mask.index(position["token_id"])]
            assert position["logprob"] == pytest.approx(float(wanted), abs=1e-4)
            assert [each["logprob"] > -9999 for each in position["top_logprobs"]] == [True] * 5 + [False] * 25


def test_a_stream_has_the_same_tokens(server):
    lines = generate(server, stream=True).text.split("\n\n")[:-2]
    chunks = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    whole = generate(server).json()["choices"][0]
    assert [token for chunk in chunks for token in chunk["token_ids"]] == whole["token_ids"]
    assert chunks[-1]["routed_experts"] == whole["routed_experts"]


def test_the_routed_experts_are_transformers_also_after_a_prefix_hit(server, oracle):
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "return_token_ids": True, "cache_salt": "routing"}
    for start, cached in (0, 0), (5, 32):
        reply = server.http.post("/v1/completions", json=body | {"routed_experts_prompt_start": start}).json()
        [choice] = reply["choices"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        with torch.no_grad():
            output = oracle(torch.tensor([PROMPT + choice["token_ids"][:-1]]), output_router_logits=True)
        wanted = torch.stack(output.router_logits, dim=1).topk(3).indices[start:]
        assert np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))).tolist() == wanted.tolist()


def test_an_adapter_is_loaded_replaced_and_unloaded(server, oracle, tmp_path):
    def load(**fields):
        return server.http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(tmp_path)} | fields)

    first = adapted(oracle, tmp_path, target_modules=ATTENTION)
    assert load().status_code == 200
    assert [(card.id, card.parent) for card in server.client.models.list()] == [("m", None), ("a", "m")]
    assert generate(server, "a").json()["model"] == "a"

    second = adapted(oracle, tmp_path, seed=1, target_modules=ATTENTION)
    assert "loaded already" in load().json()["error"]["message"]
    assert load(lora_name="m").json()["error"]["param"] == "lora_name"
    assert load(load_inplace=True, lora_path=str(tmp_path / "missing")).status_code == 400
    assert_sampled_from(first, generate(server, "a"))
    assert load(load_inplace=True).status_code == 200
    assert_sampled_from(second, generate(server, "a"))

    assert [server.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).status_code for _ in "ab"] == [
        200,
        404,
    ]
    assert generate(server, "a").status_code == 404


def test_an_update_gets_through_to_a_full_server_and_its_replies_name_their_weights(server, granite, tmp_path):
    trained = miniatures.randomized(base_model(granite), seed=1)
    trained.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()  # prime-rl sends only the weights
    http = server.http
    assert http.post("/pause", params={"mode": "keep", "clear_cache": "false"}).json() == {"status": "paused"}
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(generate, server) for _ in range(2)]
        eventually(lambda: server.engine.outputs.stats.waiting == 2)
        assert http.post("/update_weights", json={"weight_dir": str(tmp_path), "weight_version": "7"}).is_success
        assert http.get("/is_paused").json() == {"is_paused": True}
        assert http.post("/resume").is_success
    response = waiting[0].result()
    assert_sampled_from(trained, response)
    assert response.json()["choices"][0]["weight_versions"] == [{"version": "7", "start": 0, "end": 4}]
    assert response.headers["x-weight-version"] == http.get("/weight_info").json()["weight_version"] == "7"

    assert http.post("/update_weights", json={"weight_dir": str(tmp_path / "missing")}).status_code == 400
    assert http.post("/update_weights", json={"weight_dir": str(granite)}).is_success


def test_sleep_ends_what_waits(server):
    http = server.http
    http.post("/pause")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, server)
        eventually(lambda: server.engine.outputs.stats.waiting == 1)
        assert http.post("/sleep", params={"level": 2}).is_success
    assert waiting.result().json()["choices"][0]["finish_reason"] == "abort"
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert http.post("/wake_up", params={"tags": "everything"}).json()["error"]["param"] == "tags"
    assert http.post("/wake_up").is_success
    assert generate(server).json()["choices"][0]["finish_reason"] == "length"


def test_the_server_describes_itself_as_trl_reads_it_and_refuses_nccl_by_name(server):
    config = server.http.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
    assert (config["model_config"]["dtype"], config["model_config"]["logprobs_mode"]) == (
        "torch.float32",
        "processed_logprobs",
    )
    assert config["lora_config"]["max_loras"] == 256
    assert server.http.get("/get_world_size").json() == {"world_size": 1}
    for path, body in {
        "/init_weight_transfer_engine": {},
        "/update_weights": {"update_info": {"packed": True}},
    }.items():
        assert "NCCL" in server.http.post(path, json=body).json()["error"]["message"]


def test_the_routes_need_the_opt_in_and_the_first_key(llama):
    def status(path, key):
        return server.http.post(path, json={"lora_name": "a"}, headers={"Authorization": f"Bearer {key}"}).status_code

    with serving_here(llama, server_dev_mode=True, api_key=["first", "second"]) as server:
        assert [status("/resume", key) for key in ("first", "second", "wrong")] == [200, 403, 401]
        assert status("/v1/load_lora_adapter", "first") == 404
    with serving_here(llama, allow_runtime_lora_updating=True, api_key=["first", "second"]) as server:
        assert status("/pause", "first") == 404
        assert status("/v1/unload_lora_adapter", "second") == 403
