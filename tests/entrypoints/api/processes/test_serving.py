"""`--api-server-count`, with real processes. What one of them is told must hold in the other."""

import contextlib
import json
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fixtures import miniatures
from fixtures.adapters import ATTENTION, adapted, base_model
from fixtures.api_processes import COMPLETION, PROMPT, ApiProcesses
from fixtures.oracle import logprobs_from
from fixtures.servers import serving
from fixtures.waiting import eventually
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.launch import parse
from moonlet.entrypoints.cli.serve import _has_several_processes

pytestmark = pytest.mark.slow

GUEST = {"Authorization": "Bearer guest"}
SEED = 5


@pytest.fixture(scope="module")
def server(llama):
    flags = ["-asc", 2, "--dtype", "float32", "--seed", SEED, "--api-key", "op", "guest", "--enable-lora"]
    flags += ["--max-open-requests", 4, "--max-realtime-sessions", 2, "--disable-uvicorn-access-log"]
    flags += ["--shutdown-timeout", 120]
    with serving(llama, *flags, "--server-dev-mode", "--allow-runtime-lora-updating", api_key="op") as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    children = psutil.Process(server.process.pid).children()
    [fork_server] = [child for child in children if "ForkHelper" in str(child.cmdline())]
    return ApiProcesses(fork_server.pid, server.url)


@pytest.fixture
def paused(api):
    """Requests stay open for as long as the test needs them to."""
    eventually(lambda: api.get(0, "/load").json() == {"server_load": 0}, 120)
    assert api.post(0, "/pause").is_success
    with ThreadPoolExecutor() as clients:
        yield clients
        assert api.post(0, "/resume").is_success


def assert_sampled_from(model, response):
    choice = response.json()["choices"][0]
    wanted = logprobs_from(model, PROMPT, choice["token_ids"])[range(4), choice["token_ids"]]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], wanted, atol=1e-4)


def test_the_processes_draw_their_seeds_from_one_generator(api):
    """This comes first, since every request draws one."""
    seeds = random.Random(SEED)
    body = COMPLETION | {"max_tokens": 12, "temperature": 2}
    unseeded = [api.post(number, "/v1/completions", body).json()["choices"][0]["token_ids"] for number in (0, 1)]
    for tokens in unseeded:
        seeded = api.post(0, "/v1/completions", body | {"seed": seeds.getrandbits(64)})
        assert seeded.json()["choices"][0]["token_ids"] == tokens
    assert unseeded[0] != unseeded[1]


def test_each_process_answers_and_the_metrics_are_their_totals(api, llama):
    """The three long prompts are the first of more than 50 tokens."""
    for number in 0, 1, 1:
        assert api.post(number, "/v1/completions", COMPLETION | {"prompt": PROMPT * 2}).is_success
    for number in 0, 1:
        assert_sampled_from(base_model(llama), api.post(number, "/v1/completions", COMPLETION))

    bucket = partial(api.metric, "vllm:request_prompt_tokens_bucket")
    eventually(lambda: bucket(le="100.0") - bucket(le="50.0") == 3, 120)
    assert api.metric("vllm:cache_config_info") == 1
    assert api.get(0, "/v1/models").json() == api.get(1, "/v1/models").json()
    assert api.get(1, "/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_grammars_run_side_by_side_in_both(api):
    def answer(number):
        body = {"prompt": PROMPT, "structured_outputs": {"regex": f"[{number}x]{{12}}"}}
        return api.post(number, "/v1/completions", body | {"max_tokens": 20}).json()["choices"][0]["text"]

    with ThreadPoolExecutor() as clients:
        for number, text in enumerate(clients.map(answer, (0, 1))):
            assert len(text) == 12 and set(text) <= {str(number), "x"}


def test_a_process_that_stands_still_with_a_grammar_holds_up_no_other(api, paused):
    """Otherwise the plain request would end only once the other process had been killed, and its reply lost."""
    body = {"prompt": PROMPT, "structured_outputs": {"regex": "[ab]{12}"}, "max_tokens": 20}
    guided = paused.submit(api.post, 1, "/v1/completions", body)
    plain = paused.submit(api.post, 0, "/v1/completions", COMPLETION)
    api.wait_for_queue(2)
    still = api.all()[1]

    def resume():
        """A connection that has been renewed meanwhile may go to the process that stands still."""
        with contextlib.suppress(httpx.TimeoutException):
            return client.post("/resume", timeout=2).is_success

    with api.client(0) as client:
        still.suspend()
        try:
            eventually(resume, 120)
            assert plain.result().is_success
        finally:
            still.resume()
    assert re.fullmatch("[ab]{12}", guided.result().json()["choices"][0]["text"])


def test_a_stored_response_is_found_by_the_other_process_and_only_with_its_key(api):
    first = api.post(0, "/v1/responses", {"input": "Hi", "max_output_tokens": 3}).json()
    path = f"/v1/responses/{first['id']}"
    assert api.get(1, path).json() == first
    assert api.get(1, path, headers=GUEST).status_code == 404
    follow_up = {"input": "Hi", "max_output_tokens": 1, "previous_response_id": first["id"]}
    assert api.post(1, "/v1/responses", follow_up).json()["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    with api.client(1) as client:
        assert client.delete(path).is_success
    assert api.get(0, path).status_code == 404


def test_the_prefix_cache_and_its_reset_are_shared(api):
    def cached_tokens(number):
        reply = api.post(number, "/v1/completions", COMPLETION | {"cache_salt": "shared"}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(0), cached_tokens(1)] == [0, 32]
    assert api.post(0, "/reset_prefix_cache").is_success
    assert [cached_tokens(1), cached_tokens(0)] == [0, 32]


def test_the_queue_limit_and_the_load_count_all_processes(api, paused):
    """Of the four places, one is reserved for the guest."""
    waiting = [paused.submit(api.post, number, "/v1/completions", COMPLETION) for number in (0, 1, 1)]
    api.wait_for_queue(3)
    eventually(lambda: api.get(1, "/load").json() == {"server_load": 3}, 120)
    assert [api.post(number, "/v1/completions", COMPLETION).status_code for number in (0, 1)] == [503, 503]
    assert api.post(0, "/tokenize", {"prompt": "Hi"}, headers=GUEST).is_success
    assert api.get(1, "/is_paused").json() == {"is_paused": True}
    assert api.post(1, "/pause", params={"mode": "abort"}).is_success
    assert [each.result().json()["choices"][0]["finish_reason"] for each in waiting] == ["abort"] * 3


def test_a_client_that_leaves_cancels_its_request(api, paused):
    with api.client(1) as client, client.stream("POST", "/v1/completions", json=COMPLETION | {"stream": True}):
        api.wait_for_queue(1)
    api.wait_for_queue(0)


def test_realtime_sessions_share_one_limit(server):
    url = f"{server.url.replace('http', 'ws')}/v1/realtime"
    with connect(url, additional_headers=GUEST) as session:
        assert json.loads(session.recv())["type"] == "session.created"
        for _ in range(4):
            with pytest.raises(InvalidStatus, match="503"), connect(url, additional_headers=GUEST):
                pass


def test_an_adapter_that_one_process_loads_is_served_by_the_other(api, llama, tmp_path, paused):
    with_adapter = adapted(base_model(llama), tmp_path, target_modules=ATTENTION)
    assert api.post(0, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path)}).is_success
    waiting = paused.submit(api.post, 1, "/v1/completions", COMPLETION | {"model": "a"})
    api.wait_for_queue(1)
    assert api.post(0, "/v1/unload_lora_adapter", {"lora_name": "a"}).is_success
    assert api.post(1, "/v1/completions", COMPLETION | {"model": "a"}).status_code == 404
    assert api.post(1, "/resume").is_success
    assert_sampled_from(with_adapter, waiting.result())
    missing = api.post(1, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path / "missing")})
    assert missing.status_code == 400


def test_sleep_and_new_weights_hold_for_both(api, llama, tmp_path):
    trained = miniatures.randomized(base_model(llama), seed=1)
    trained.save_pretrained(tmp_path)
    assert api.post(0, "/sleep", params={"level": 10**30}).json()["error"]["param"] == "level"
    assert api.post(0, "/sleep").is_success
    assert api.get(1, "/is_sleeping").json() == {"is_sleeping": True}
    assert api.post(1, "/wake_up").is_success
    assert api.post(0, "/update_weights", {"weight_dir": str(tmp_path), "weight_version": "7"}).is_success
    response = api.post(1, "/v1/completions", COMPLETION)
    assert_sampled_from(trained, response)
    assert response.json()["choices"][0]["weight_versions"] == [{"version": "7", "start": 0, "end": 4}]
    assert response.headers["x-weight-version"] == "7"


def test_a_process_that_dies_costs_only_its_own_requests_and_is_replaced(api, paused):
    survivor = paused.submit(api.post, 0, "/v1/completions", COMPLETION)
    lost = [paused.submit(api.post, 1, "/v1/completions", COMPLETION) for _ in range(2)]
    api.wait_for_queue(3)
    tokens = api.metric("vllm:generation_tokens_total")
    kept, victim = api.all()
    victim.kill()
    assert all(isinstance(each.exception(), httpx.TransportError) for each in lost)

    eventually(lambda: len(api.all()) == 2 and victim not in api.all(), 120)
    api.wait_for_queue(1)
    assert api.metric("vllm:generation_tokens_total") >= tokens > 0
    replacement = 1 - api.all().index(kept)
    later = [paused.submit(api.post, replacement, "/v1/completions", COMPLETION) for _ in range(2)]
    api.wait_for_queue(3)  # so the places of the lost ones were free
    assert api.post(replacement, "/resume").is_success
    assert [each.result().status_code for each in (survivor, *later)] == [200] * 3


def test_a_shutdown_lets_requests_finish_until_ctrl_c_ends_them_and_leaves_no_process(api, server):
    """This comes last, since it ends the server. A terminal sends Ctrl-C to every process."""
    coordinator = psutil.Process(server.process.pid)
    processes = [*coordinator.children(recursive=True), coordinator]
    body = json.dumps({"input": "Hi"}).encode()

    def slow_body():
        yield body[:1]
        eventually(lambda: not is_listening(server.process.pid), 120)
        yield body[1:]

    def count_slowly(number):
        return api.post(number, "/v1/responses/input_tokens", content=slow_body(), headers=GUEST if number else {})

    eventually(lambda: api.get(0, "/load").json() == {"server_load": 0}, 120)
    assert api.post(0, "/pause").is_success
    with ThreadPoolExecutor() as clients:
        waiting = [clients.submit(api.post, number, "/v1/completions", COMPLETION) for number in (0, 1)]
        api.wait_for_queue(2)
        finishing = [clients.submit(count_slowly, number) for number in (0, 1)]
        eventually(lambda: api.get(0, "/load").json() == {"server_load": 4}, 120)
        server.process.terminate()
        assert [each.result().status_code for each in finishing] == [200, 200]
        for process in processes:
            process.send_signal(signal.SIGINT)
    assert all("interrupted" in each.result().json()["error"]["message"] for each in waiting)
    assert server.process.wait(120) == 128 + signal.SIGINT
    eventually(lambda: not any(map(is_alive, processes)), 120)


def is_listening(pid):
    return any(each.status == psutil.CONN_LISTEN for each in psutil.Process(pid).net_connections())


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(("line", "reason"), [("a b -asc 2", "loads and unloads"), ("a -asc 0", "--headless")])
def test_a_line_that_cannot_have_several_processes_gets_one_and_a_notice(line, reason, caplog):
    assert not _has_several_processes(parse(line.split(), {}))
    assert reason in caplog.text


def test_other_commands_notice_the_flag():
    [notice] = parse(["a", "-asc", "4"], {}, COMMANDS["plan"]).notices
    assert "--api-server-count" in notice
