"""Launching ranks as users do, and what happens when one of them fails."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.servers import MOONLET, serving
from moonlet import LLM, EngineError

pytestmark = pytest.mark.slow

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def wanted(llama):
    with LLM(llama, dtype="float32") as llm:
        return chat_reply(llm, "Hello", greedy(8)).text


def answer(server):
    return server.chat(**HELLO, max_tokens=8).json()["choices"][0]["message"]["content"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def machines(port):
    return ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]


def second_machine(model, port, *flags):
    command = [MOONLET, "serve", model, *machines(port), "--node-rank", "1", "--headless", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_two_machines_serve_and_stop_together(llama, wanted):
    port, sizes = free_port(), ["-tp", "2", "-pp", "2"]
    with second_machine(llama, port, *sizes) as other:  # it takes --dtype from the first
        with serving(llama, *machines(port), *sizes, "--dtype", "float32") as server:
            assert answer(server) == wanted
            children = [child for pid in (server.process.pid, other.pid) for child in psutil.Process(pid).children()]
        assert other.wait(30) == 0 and len(children) == 2 and not any(child.is_running() for child in children)


def test_under_torchrun(llama, wanted):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    with serving(llama, "-tp", "2", "--dtype", "float32", launcher=launcher) as server:
        assert answer(server) == wanted


def streamed_failure(server, harm):
    """The error that a waiting client gets when `harm` is done in the middle of its reply."""
    with server.http.stream("POST", "/v1/chat/completions", json=HELLO | {"model": "m", "stream": True}) as response:
        lines = response.iter_lines()
        next(lines)
        harm()
        [error] = [json.loads(line[5:])["error"] for line in lines if line.startswith('data: {"error"')]
    return error["message"]


def test_a_killed_rank_ends_everything_and_only_loopback_was_open(llama):
    with serving(llama, "-tp", "2", "-pp", "2") as server:
        ranks = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        assert "Rank" in streamed_failure(server, ranks[2].kill)
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(30) == 1 and not any(rank.is_running() for rank in ranks)


def test_ranks_that_go_silent(llama):
    """Three servers at once, as each takes some seconds to be sure."""

    def follower_hangs():
        with serving(llama, "-tp", "2") as server:
            [rank] = psutil.Process(server.process.pid).children()
            assert "Rank 1 has not answered" in streamed_failure(server, rank.suspend)
            assert server.process.wait(15) == 1 and not rank.is_running()

    def leader_hangs():
        with serving(llama, "-tp", "2") as server:
            [rank] = psutil.Process(server.process.pid).children()
            server.process.send_signal(signal.SIGSTOP)
            assert server.process.wait(30) == -signal.SIGKILL
            assert not psutil.wait_procs([rank], 5)[1] or rank.status() == psutil.STATUS_ZOMBIE

    def an_idle_second_machine_is_interrupted():
        port = free_port()
        with second_machine(llama, port, "-tp", "2") as other, serving(llama, *machines(port), "-tp", "2") as server:
            other.send_signal(signal.SIGINT)
            assert (other.wait(5), server.process.wait(30)) == (-signal.SIGINT, 1)

    with ThreadPoolExecutor(3) as pool:
        for future in [
            pool.submit(case) for case in (follower_hangs, leader_hangs, an_idle_second_machine_is_interrupted)
        ]:
            future.result()


def test_a_step_that_stalls_while_every_process_lives(llama, monkeypatch):
    monkeypatch.setattr("moonlet.distributed.watch.STALLED_SECONDS", 1)
    with LLM(llama, tensor_parallel_size=2) as llm:
        monkeypatch.setattr("moonlet.distributed.channel.RankChannel.send", lambda *args: None)  # rank 1 never joins in
        with pytest.raises(EngineError, match="no progress"):
            llm.chat("Hello")


def test_ctrl_c_ends_clients_and_both_machines(llama):
    port = free_port()
    with second_machine(llama, port, "-pp", "2") as other, serving(llama, *machines(port), "-pp", "2") as server:
        assert "interrupted" in streamed_failure(server, lambda: server.process.send_signal(signal.SIGINT))
        assert (server.process.wait(30), other.wait(30)) == (130, 1)


def test_a_rank_that_fails_while_loading_tells_the_first_why(llama, tmp_path):
    port, broken = free_port(), edited(llama, tmp_path)
    shard = min(broken.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 9)
    with second_machine(broken, port, "-tp", "2") as other:
        command = [MOONLET, "serve", llama, "--port", "0", "-tp", "2", *machines(port)]
        first = subprocess.run(command, capture_output=True, text=True, timeout=90)
        assert (first.returncode, other.wait(30)) == (1, 1)
    assert f"Rank 1: {shard.name} is cut off" in first.stderr and "Traceback" not in first.stderr
