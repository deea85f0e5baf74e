import contextlib
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import ollama
import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from fixtures import gguf_files
from fixtures.other_apps import home, name_in_ollama, ollama_manifest  # noqa: F401
from fixtures.servers import serving_several_here
from fixtures.waiting import eventually
from moonlet import LLM, SamplingParams

PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def server(llama, granite, smolvlm, tmp_path_factory):
    """Its memory holds two of its three models."""
    config = tmp_path_factory.mktemp("config") / "models.yaml"
    models = [
        {"model": str(llama), "served-model-name": ["a", "first"]},
        {"model": str(granite), "served-model-name": "b", "max-model-len": 64},
        {"model": str(smolvlm), "served-model-name": "c", "language-model-only": True},
    ]
    config.write_text(json.dumps({"models": models, "dtype": "float32", "kv-cache-memory-bytes": "8M"}))
    limit = (2 * psutil.Process().memory_info().rss + 2.6 * 2**30) / 1e6
    flags = ["--memory-limit", f"{limit:.0f}MB", "--request-memory-bytes", "64M", "--enable-model-management"]
    with serving_several_here("--config", config, *flags, "--api-key", "op", "guest", api_key="op") as server:
        yield server


@pytest.fixture(scope="module")
def expected(llama, granite, smolvlm):
    """What each model says when it is alone."""
    tokens = {}
    for name, model in {"a": llama, "b": granite, "c": smolvlm}.items():
        with LLM(model, dtype="float32", language_model_only=True) as llm:
            params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
            tokens[name] = list(llm.generate({"prompt_token_ids": PROMPT}, params)[0].outputs[0].token_ids)
    assert len(set(map(tuple, tokens.values()))) == 3
    return tokens


def complete(server, model):
    fields = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    response = server.http.post("/v1/completions", json={"model": model, "prompt": PROMPT, **fields})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def loaded(server):
    return {model["name"] for model in server.http.get("/api/ps").json()["models"]}


def realtime(server, model):
    url = f"{server.url.replace('http', 'ws')}/v1/realtime?model={model}"
    return connect(url, additional_headers={"Authorization": "Bearer op"})


def test_each_model_has_its_own_names_and_settings(server, expected):
    cards = {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}
    assert list(cards) == ["a", "first", "b", "c"]
    assert [card["status"] for card in cards.values()] == ["loaded", "loaded", "loaded", "unloaded"]
    assert cards["b"]["max_model_len"] == 64 < cards["a"]["max_model_len"]
    assert server.http.get("/v1/models/c").json()["capabilities"]["inputs"] == ["text"]
    assert "messages" in server.http.get("/tokenizer_info", params={"model": "c"}).json()["chat_template"]
    assert server.http.get("/tokenizer_info", params={"model": "b"}).json()["model_max_length"] == 64
    assert loaded(server) == {"a", "b"}
    assert complete(server, None) == complete(server, "first") == expected["a"]
    error = server.chat(model="d", messages=[]).json()["error"]
    assert error["code"] == "model_not_found" and "a, first, b, c" in error["message"]


def test_three_models_take_turns_in_the_memory_of_two(server, expected):
    def engines():
        return sum(
            len(child.children()) for child in psutil.Process().children() if "ForkHelper" in str(child.cmdline())
        )

    def ask(model):
        assert complete(server, model) == expected[model]
        assert engines() <= 2

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(ask, random.choices("abc", k=64)))
    metrics = server.http.get("/metrics").text
    counts = re.findall(r'vllm:generation_tokens_total\{engine="0",model_name="(\w)"\} (\d+)', metrics)
    assert {name for name, _ in counts} == set("abc") and sum(int(count) for _, count in counts) >= 64 * 4
    assert metrics.count("# TYPE vllm:generation_tokens_total") == 1
    assert 'handler="/v1/completions",method="POST",model_name="c"' in metrics


def test_a_crash_costs_only_that_models_running_requests(server, expected):
    complete(server, "b")
    complete(server, "a")
    [service] = [service for service in server.models.loaded if service.names[0] == "a"]
    psutil.Process(service.engine.client.child.pid).kill()
    eventually(lambda: loaded(server) == {"b"})
    assert "Killed" in str(service.engine.stopped)
    assert server.http.get("/health").status_code == 200
    assert [complete(server, name) for name in "ba"] == [expected["b"], expected["a"]]


def test_a_request_that_waits_for_a_model_leaves_the_memory_to_those_that_it_waits_for(server):
    budget = server.models.shared.budget
    complete(server, "a")
    complete(server, "b")
    waiting = server.models.named[2]
    body = {"model": "c", "prompt": PROMPT, "max_tokens": 1, "user": "x" * 13 * 2**20}  # It needs the reserve.
    with ThreadPoolExecutor(1) as client, contextlib.ExitStack() as sessions:
        for name in "ab":
            sessions.enter_context(realtime(server, name))
        reply = client.submit(server.http.post, "/v1/completions", json=body)
        eventually(lambda: waiting.waiting)
        with budget.request() as running:
            assert running.try_take(budget.largest)
    assert reply.result().status_code == 200


def test_a_session_keeps_its_model(server):
    with realtime(server, "a") as session:
        session.recv()
        session.send(json.dumps({"type": "session.update", "session": {"model": "b"}}))
        assert "connect again" in json.loads(session.recv())["error"]["message"]


def test_an_idle_session_gives_way_to_a_model_that_has_no_other_room(server, expected, monkeypatch):
    with realtime(server, "a") as older, realtime(server, "b") as newer:
        for session in older, newer:
            session.recv()
        monkeypatch.setattr("moonlet.entrypoints.api.realtime.route._GIVE_WAY_SECONDS", 0)
        assert complete(server, "c") == expected["c"]
        with pytest.raises(ConnectionClosed, match=r"1013.*another model"):
            older.recv()
        assert loaded(server) == {"b", "c"}


def test_a_model_may_have_a_name_of_openais(server, llama):
    entry = {"model": str(llama), "served_model_name": "gpt-mine"}
    assert server.http.post("/v1/models", json=entry).status_code == 200
    for asked, reached in ("gpt-mine", "gpt-mine"), ("gpt-realtime", "a"):
        with realtime(server, asked) as session:
            assert json.loads(session.recv())["session"]["model"] == reached
    server.client.models.delete("gpt-mine")
    eventually(lambda: "gpt-mine" not in loaded(server))


def test_keep_alive(server):
    client = ollama.Client(server.url, headers={"Authorization": "Bearer guest"})
    assert client.generate("a", keep_alive="1h").done_reason == "load"
    [model] = [model for model in client.ps().models if model.name == "a"]
    assert 3500 < model.expires_at.timestamp() - time.time() <= 3600
    assert client.chat("a:latest", keep_alive=0).done_reason == "unload"
    eventually(lambda: "a" not in loaded(server))
    client.generate("b", "Hi", keep_alive="1ms", options={"num_predict": 1})
    eventually(lambda: "b" not in loaded(server))


def test_a_model_is_added_replaced_and_removed_with_no_failed_request(server, expected, llama, granite, tmp_path):
    def put(model, **flags):
        return server.http.post("/v1/models", json={"model": str(model), "served_model_name": "new", **flags})

    assert put(llama).json()["status"] == "loaded"
    for response, cause in [(put(tmp_path), "config.json"), (put(llama, port=1), "whole server")]:
        assert response.status_code == 400 and cause in response.text
    with ThreadPoolExecutor(1) as operator:
        replacing = operator.submit(put, granite)
        while not replacing.done():
            assert complete(server, "new") in (expected["a"], expected["b"])
    assert complete(server, "new") == expected["b"]

    body = {"model": "new", "prompt": PROMPT, "max_tokens": 100, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        assert server.client.models.delete("new").deleted
        assert server.http.get("/v1/models/new").status_code == 404
        assert '"finish_reason":"length"' in stream.read().decode()
    eventually(lambda: "new" not in loaded(server))


@pytest.mark.parametrize("route", ["POST /v1/models", "DELETE /v1/models/a", "POST /api/pull", "DELETE /api/delete"])
def test_only_the_first_key_is_the_operators(server, route):
    for key, status in ("guest", 403), ("wrong", 401):
        response = server.http.request(*route.split(), json={"model": "a"}, headers={"Authorization": f"Bearer {key}"})
        assert response.status_code == status


def test_a_server_without_names_offers_the_disk_and_only_the_operator_downloads(hub, home, llama, expected):  # noqa: F811
    hub.publish("someone/model", llama)
    weights = gguf_files.decoder(llama).write(home / ".lmstudio/models/maker/Tiny-GGUF/tiny-F32.gguf").read_bytes()
    manifest = ollama_manifest(home, model=weights, system=b"Be brief.", params=b'{"num_predict": 3, "num_ctx": 2}')
    name_in_ollama(home, "manifests/registry.ollama.ai/library/tiny/latest", manifest)
    name_in_ollama(home, "manifests/registry.ollama.ai/library/broken/1b", ollama_manifest(home, model=b"no GGUF"))

    flags = ["--download-dir", hub.cache, "--dtype", "float32", "--enable-model-management"]
    with serving_several_here(*flags) as server:
        client = ollama.Client(server.url)
        assert [model.model for model in client.list().models] == ["maker/Tiny-GGUF:F32", "tiny:latest"]
        assert not loaded(server)
        assert complete(server, "maker/Tiny-GGUF") == expected["a"]
        own_system = client.generate("tiny", "Hi")
        assert own_system.eval_count <= 3
        assert "Be brief." in server.http.post("/detokenize", json={"model": "tiny", "tokens": own_system.context}).text
        with pytest.raises(ollama.ResponseError, match=r"broken:1b cannot be loaded.*GGUF"):
            client.generate("broken:1b", "Hi")

        for name in "someone/model", str(llama):
            assert server.chat(model=name, messages=[]).status_code == 404
        assert "moonlet pull" in server.http.post("/v1/models", json={"model": "someone/model"}).text
        from_page = server.http.post("/api/pull", json={"model": "someone/model"}, headers={"Origin": server.url})
        assert from_page.status_code == 403 and "web page" in from_page.text
        assert not hub.downloads and not hub.ranges
        *progress, last = client.pull("hf.co/someone/model", stream=True)
        assert last.status == "success" and progress[-1].completed == progress[-1].total > 0
        hub.faults[""] = (500,)
        assert complete(server, "someone/model") == expected["a"]

        with pytest.raises(ollama.ResponseError, match="not moonlet's to delete"):
            client.delete("tiny")
        assert client.delete("someone/model").status == "success"
        assert not list(hub.cache.glob("models--*")) and len(client.list().models) == 2
