"""The engine and the coordinator run in this process, so that servers that must end are cheap to start."""

import contextlib
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
import trustme

from fixtures.api_processes import COMPLETION, ApiProcesses, client_ports
from fixtures.samples import image_part, picture, user
from fixtures.waiting import eventually
from moonlet.common.errors import EngineError
from moonlet.entrypoints.api.processes import coordinator as coordinator_module
from moonlet.entrypoints.api.processes.api_process import API_PROGRAM
from moonlet.entrypoints.api.processes.coordinator import Coordinator
from moonlet.entrypoints.api.processes.sockets import FOR_HTTP, send_socket
from moonlet.entrypoints.cli.launch import parse
from moonlet.ipc.fork_server import ForkServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fork_server():
    with contextlib.closing(ForkServer(API_PROGRAM, [])) as fork_server:
        yield fork_server


@pytest.fixture
def start(fork_server, monkeypatch):
    """A server's `signals` stand for those that it has caught, and `ended` is the future of its `run`."""
    signals = []
    shared_fork_server = SimpleNamespace(fork=fork_server.fork, close=lambda: None)
    monkeypatch.setattr(coordinator_module, "ForkServer", lambda *arguments: shared_fork_server)
    monkeypatch.setattr(coordinator_module, "_caught_signals", lambda: contextlib.nullcontext(signals))
    # How busy the machine is must not decide where connections go, or whose counts are in the metrics.
    for name in "_SUSPECT_TICKS", "_HUNG_TICKS", "_ANSWER_SECONDS", "_ENDING_SECONDS":
        monkeypatch.setattr(coordinator_module, name, 1000)

    def start(model, *flags, tls=None):
        launch = parse([str(model), "-asc", "2", "--server-dev-mode", *map(str, flags)], {})
        coordinator = cleanup.enter_context(contextlib.closing(Coordinator(launch.settings, launch.options)))
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        ended = cleanup.enter_context(ThreadPoolExecutor(1)).submit(coordinator.run, listener, lambda: None)
        cleanup.callback(signals.append, signal.SIGINT)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{address[1]}"
        api = ApiProcesses(fork_server._helpers[-1].pid, url, tls or False)
        return SimpleNamespace(api=api, address=address, coordinator=coordinator, signals=signals, ended=ended)

    with contextlib.ExitStack() as cleanup:
        yield start


def errors_of_waiting_requests(api, end_server):
    assert api.post(0, "/pause").is_success
    with ThreadPoolExecutor() as clients:
        waiting = [clients.submit(api.post, number, "/v1/completions", COMPLETION) for number in (0, 1)]
        api.wait_for_queue(2)
        end_server()
    return [each.result().json()["error"]["message"] for each in waiting]


def test_connections_are_shared_out_evenly_and_all_hear_of_the_engines_death(start, llama, monkeypatch):
    server = start(llama)
    processes = server.api.all()
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(socket.create_connection(server.address))
        eventually(lambda: [len(client_ports(process)) for process in processes] == [5, 5], 120)

    monkeypatch.setattr(coordinator_module, "FAILING_SECONDS", 0)
    loop = server.coordinator.service.engine.client

    def break_the_core():
        monkeypatch.setattr(loop.core, "step", lambda: 1 / 0)
        loop._wake()

    assert all("The engine has died" in message for message in errors_of_waiting_requests(server.api, break_the_core))
    with pytest.raises(EngineError, match="The engine has died"):
        server.ended.result(120)
    assert not server.api.all()


def test_media_over_https_with_replicas_and_a_shutdown_that_times_out(start, smolvlm, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    flags = ["--ssl-certfile", tmp_path / "pem", "--data-parallel-size", 2, "--shutdown-timeout", 0]
    server = start(smolvlm, *flags, "--dtype", "float32", tls=context)
    api = server.api
    with pytest.raises(httpx.TransportError):
        httpx.get("http://{}:{}".format(*server.address), trust_env=False)

    def first_logprob(number, image_seed):
        messages = user(image_part(picture(32, 32, image_seed)), "What is this?")
        body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True, "cache_salt": str(number)}
        return api.post(number, "/v1/chat/completions", body).json()["choices"][0]["logprobs"]["content"][0]["logprob"]

    # Prompts with nothing in common go to the replicas in turn.
    logprob = first_logprob(0, image_seed=0)
    assert first_logprob(1, image_seed=0) == pytest.approx(logprob, abs=1e-6)
    for engine in "01":
        api.wait_for_metric("vllm:generation_tokens_total", 1, engine=engine)
    assert first_logprob(1, image_seed=1) != pytest.approx(logprob, abs=1e-6)
    assert api.metric("vllm:mm_cache_queries_total") == 3

    messages = errors_of_waiting_requests(api, lambda: server.signals.append(signal.SIGTERM))
    assert all("shutting down" in message for message in messages)
    server.ended.result(120)
    assert not api.all()


def test_a_server_whose_replacements_hang_as_they_start_ends(start, llama, fork_server, monkeypatch):
    server = start(llama)

    def fork_and_suspend():
        child = fork_server.fork()
        psutil.Process(child.pid).suspend()
        return child

    monkeypatch.setattr(server.coordinator._fork_server, "fork", fork_and_suspend)
    monkeypatch.setattr(coordinator_module, "_STARTING_TICKS", 3)
    monkeypatch.setattr(coordinator_module, "FAILING_SECONDS", 0)
    for process in server.api.all():
        process.kill()
    with pytest.raises(EngineError, match="No API process is left"):
        server.ended.result(120)
    assert not server.api.all()


def test_handing_over_a_connection_does_not_wait_for_a_process_that_takes_none():
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket() as client:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        with pytest.raises(BlockingIOError):
            for _ in range(1000):
                send_socket(ours, client, FOR_HTTP, wait=False)
