"""What becomes of the operator's changes and of pages on disk while one of several models is out of memory."""

import json
import shutil

import numpy as np
import psutil
import pytest

from fixtures import miniatures
from fixtures.adapters import ATTENTION, adapted, base_model
from fixtures.oracle import logprobs_from
from fixtures.servers import serving_several_here
from fixtures.waiting import eventually

PROMPT = list(range(30, 70))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def server(llama, pages, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "models.yaml"
    models = [
        {"model": str(llama), "served-model-name": "trained", "enable-lora": True},
        {"model": str(llama), "served-model-name": "cached", "prefix-cache-dir": str(pages)},
    ]
    config.write_text(json.dumps({"models": models, "dtype": "float32", "kv-cache-memory-bytes": "8M"}))
    with serving_several_here("--config", config, "--server-dev-mode", "--allow-runtime-lora-updating") as server:
        yield server


def complete(server, model):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 2, "ignore_eos": True, "logprobs": 0}
    return server.http.post("/v1/completions", json=body | {"return_token_ids": True})


def assert_answers_as(server, name, model):
    choice = complete(server, name).json()["choices"][0]
    wanted = logprobs_from(model, PROMPT, choice["token_ids"])[range(2), choice["token_ids"]]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], wanted, atol=1e-4)


def wait_until_unloaded(server, name):
    [model] = [model for model in server.models.named if model.name == name]
    eventually(lambda: model.state == "unloaded", 120)
    return model


def crash(server, name):
    [service] = [service for service in server.models.loaded if service.names[0] == name]
    psutil.Process(service.engine.client.child.pid).kill()
    return wait_until_unloaded(server, name)


def unload(server, name):
    assert server.http.post("/api/generate", json={"model": name, "keep_alive": 0}).is_success
    return wait_until_unloaded(server, name)


def test_a_model_that_crashes_gets_its_changes_back_or_says_that_they_are_lost(server, llama, tmp_path):
    http = server.http
    trained = miniatures.randomized(base_model(llama), seed=1)
    trained.save_pretrained(tmp_path / "weights")
    with_adapter = adapted(trained, tmp_path / "adapter", target_modules=ATTENTION)
    update = {"weight_dir": str(tmp_path / "weights"), "weight_version": "7"}
    assert http.post("/update_weights", json=update).is_success
    assert http.post(
        "/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(tmp_path / "adapter")}
    ).is_success
    assert http.post("/pause").is_success

    model = crash(server, "trained")
    assert http.get("/weight_info").json() == {"weight_version": "7"}
    assert http.get("/v1/models/a").json()["parent"] == "trained"
    assert http.post("/tokenize", json={"prompt": "This loads it."}).is_success
    assert http.get("/is_paused").json() == {"is_paused": True}
    assert http.post("/resume").is_success
    assert_answers_as(server, "a", with_adapter)
    assert_answers_as(server, "trained", trained)
    assert model.residency.pinned

    shutil.rmtree(tmp_path / "weights")
    adapted(trained, tmp_path / "adapter", seed=1, target_modules=ATTENTION)
    crash(server, "trained")
    refused = complete(server, "trained")
    assert refused.status_code == 500 and "version 7 could not be loaded again" in refused.text
    assert complete(server, "a").status_code == 404
    assert http.post("/update_weights", json={"weight_dir": str(llama)}).json()["weight_version"] == "2"
    assert_answers_as(server, "trained", base_model(llama))


def test_no_get_loads_a_model(server):
    model = unload(server, "cached")
    loads = model.loads
    answers = {
        "/is_paused": {"is_paused": False},
        "/is_sleeping": {"is_sleeping": False},
        "/weight_info": {"weight_version": "default"},
        "/get_world_size": {"world_size": 1},
    }
    for path, answer in answers.items():
        assert server.http.get(path, params={"model": "cached"}).json() == answer
        assert server.http.get(path, params={"model": "other"}).status_code == 404
    assert server.http.get("/server_info", params={"model": "cached"}).status_code == 409
    assert model.loads == loads


def test_a_reset_of_every_model_reaches_the_pages_of_one_that_is_not_loaded(server, pages):
    def cached_tokens():
        return complete(server, "cached").json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens() == 0
    unload(server, "cached")
    assert server.http.post("/reset_prefix_cache").is_success
    assert cached_tokens() == 32
    unload(server, "cached")
    [folder] = pages.iterdir()
    real_name = next(folder.glob("*.page")).name
    foreign = {pages / real_name, folder / "notes.page", folder / f"{real_name}.txt"}
    for path in foreign:
        path.touch()
    (folder / f"{'0' * 32}-link.page").symlink_to(pages / real_name)
    assert server.http.post("/reset_prefix_cache", params={"reset_external": "true"}).is_success
    assert set(pages.rglob("*.page*")) == foreign
    assert cached_tokens() == 0
