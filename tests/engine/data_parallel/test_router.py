"""Engines in processes of their own, as users launch them, and what happens when one is killed."""

import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np
import psutil
import pytest

from fixtures.drafts import NO_DRAFTS
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.processes import model_processes
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from fixtures.servers import MOONLET, serving_here
from fixtures.waiting import eventually
from moonlet import LLM, EngineError, LoadError, SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.engine.data_parallel.headless import serve_headless
from moonlet.inputs.prompt import Prompt
from tests.distributed.test_mesh import free_port
from tests.worker.test_ranks import assert_same

pytestmark = pytest.mark.slow

ASK = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}


def by_engine(server, name):
    return [
        float(value)
        for value in re.findall(rf'^vllm:{name}{{engine="\d".*}} (.*)', server.http.get("/metrics").text, re.M)
    ]


def conversations(server):
    """Eight at once, for four turns. Gives all that was said, and the tokens that were found in a cache."""

    def converse(number):
        messages, cached = [], 0
        for turn in range(4):
            messages += user(f"{number}: the name of a target, {turn}. " * 3)
            reply = server.chat(messages=messages, **ASK).json()
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return messages, cached

    with ThreadPoolExecutor(8) as pool:
        said, cached = zip(*pool.map(converse, range(8)), strict=True)
    return said, sum(cached)


def test_replicas_on_two_machines_keep_their_conversations_and_outlive_each_other(llama):
    with serving_here(llama, dtype="float32") as single:
        wanted, most_cached = conversations(single)
    port = free_port()
    place = {"data_parallel_size": 2, "data_parallel_size_local": 1, "data_parallel_rpc_port": port}
    line = f"serve {llama} --headless -dp 2 -dpl 1 -dpr 1 -dpa 127.0.0.1 -dpp {port}"  # --dtype comes from the first
    with subprocess.Popen([MOONLET, *line.split()]) as other, ExitStack() as stack:
        stack.callback(other.kill)
        with serving_here(llama, dtype="float32", speculative_config=NO_DRAFTS, **place) as server:
            with socket.create_connection(("127.0.0.1", port)) as stray:
                stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
            with pytest.raises(LoadError, match="rank 0 runs on the serving machine"):
                serve_headless(EngineConfig.from_flags(model=str(llama), **place))
            said, cached = conversations(server)
            assert said == wanted and cached >= 0.9 * most_cached > 0
            tokens = by_engine(server, "generation_tokens_total")
            assert sum(tokens) == 8 * 4 * 4 and min(tokens) > 0
            assert all(0 <= seconds < 1000 for seconds in by_engine(server, "request_queue_time_seconds_sum"))

            [victim] = psutil.Process(other.pid).children()
            victim.suspend()  # so that it is sure to have a request. Without a prefix, each engine gets one of two
            outputs, engine = SimpleQueue(), server.engine
            replies = engine.replies([engine.request(Prompt([40]), greedy(50)) for _ in range(2)])
            with replies.running(outputs.put):
                victim.kill()
                outcomes = [outputs.get(timeout=60) for _ in range(51)]
            [error] = [each for each in outcomes if isinstance(each, EngineError)]
            assert re.match(r"Replica 1 has stopped, and will be started again.* died \(Killed\)", str(error))
            assert server.http.get("/health").status_code == 200

            deadline = time.monotonic() + 120
            while by_engine(server, "generation_tokens_total")[1] == tokens[1]:
                assert (
                    server.chat(messages=user("Hi"), cache_salt=str(time.time()), **ASK).is_success
                    and time.monotonic() < deadline
                )
                time.sleep(0.2)
        assert other.wait(30) == 0


def test_a_replica_that_hangs_gets_no_more_requests_and_is_replaced(llama, monkeypatch):
    with serving_here(llama, data_parallel_size=2, speculative_config=NO_DRAFTS) as server:
        engine = server.engine
        hung = engine.client.clients[0]
        psutil.Process(hung.child.pid).suspend()
        outputs = SimpleQueue()
        stranded = engine.replies([engine.request(Prompt([40]), greedy(5))])
        with stranded.running(outputs.put):
            assert stranded.engine_of(0) == 0
            eventually(lambda: not hung.responsive)
            later = engine.replies([engine.request(Prompt([41]), greedy(1)) for _ in range(4)])
            with later.running(lambda output: None):
                assert [later.engine_of(index) for index in range(4)] == [1] * 4
            monkeypatch.setattr(hung, "_missed_beats", 100)  # so that the test need not wait for them
            assert re.match(r"Replica 0 has stopped.* has not answered", str(outputs.get(timeout=60)))
        eventually(lambda: engine.client.clients[0] is not hung)
        assert hung.child.poll() is not None
        assert server.chat(messages=user("Hi"), **ASK).is_success


def test_shared_experts_with_tensor_ranks_speak_and_end_together(omni, tmp_path):
    model = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=6)
    before = model_processes()
    questions = [
        (user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(0.5))), "Say it."), greedy(4), ""),
        ("Go", SamplingParams(seed=1, structured_outputs={"regex": "[a-f]{30}"}), None),
        ("Tell me a long story. " * 3, greedy(8, prompt_logprobs=0), ""),
    ]

    def ask(llm):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda each: chat_reply(llm, *each[:2], voice=each[2]), questions))

    with LLM(model, dtype="float32") as whole:
        wanted = ask(whole)
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    with LLM(model, dtype="float32", max_num_batched_tokens=24, **sizes) as shared:
        for got, expected in zip(ask(shared), wanted, strict=True):
            assert_same(got, expected)
            if expected.audio:
                waves = [np.frombuffer(reply.audio.pcm, np.int16).astype(int) for reply in (got, expected)]
                assert np.abs(waves[0] - waves[1]).max() <= 2
        ranks = model_processes() - before
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN}
        assert len(ranks) == 4 and listening == {"127.0.0.1"}
        next(stream := shared.stream("Hi", SamplingParams(ignore_eos=True)))
        psutil.Process(shared._engine.client.clients[1].child.pid).children()[0].kill()
        with pytest.raises(EngineError, match=r"^Rank 3 died \(Killed\)"):
            list(stream)
    assert not any(rank.is_running() for rank in ranks)
