"""The core in a process of its own, against the core on a thread."""

import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from fixtures.servers import serving
from moonlet import LLM, EngineError, LoadError, SamplingParams
from moonlet.engine.core_server import EngineCoreProc

pytestmark = pytest.mark.slow


def test_pictures_grammars_stop_strings_and_speech_give_the_same_replies(omni, tmp_path):
    model = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=6)

    def ask(llm):
        text = chat_reply(llm, "Hi", greedy(20)).text
        questions = [
            (user(image_part(picture(64, 64)), "What?"), greedy(6, prompt_logprobs=1), {}),
            ("Go", SamplingParams(seed=1, structured_outputs={"regex": "[a-f]{30}"}), {}),
            ("Hi", greedy(20, stop=text[len(text) // 2 :][:4]), {"voice": ""}),
        ]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda question: chat_reply(llm, *question[:2], **question[2]), questions))

    settings = {"dtype": "float32", "enable_prefix_caching": False}
    with LLM(model, engine_process=True, **settings) as apart, LLM(model, **settings) as together:
        replies = ask(apart)
        assert replies == ask(together) and replies[2].stop_reason and replies[2].audio
        huge = SamplingParams(seed=10**30, top_k=10**30, priority=-(10**30), max_tokens=4, logit_bias={4: 2})
        assert generate_reply(apart, [40], huge) == generate_reply(together, [40], huge)
        loose = SamplingParams(seed=np.int64(3), logprobs=True, ignore_eos=None, min_tokens=None, max_tokens=2)
        salted = {"prompt_token_ids": [40], "cache_salt": "\ud800"}
        assert generate_reply(apart, salted, loose) == generate_reply(together, salted, loose)
        with pytest.raises(EngineError, match="cannot be read"):  # it fails alone
            apart.generate([40], SamplingParams(top_k=2.5))
        child = psutil.Process(apart._engine.client.child.pid)
        stream = apart.stream("Hi", SamplingParams(ignore_eos=True))
        next(stream)
        child.kill()
        with pytest.raises(EngineError, match=r"process died \(Killed\)"):
            list(stream)


def test_the_heartbeat_stops_while_the_core_has_work_and_does_none():
    server = EngineCoreProc(connection=None)
    cpu_seconds = [None] * 20 + [1.0, 2.0] + [3.0] * 20 + [4.0]  # idle, working, stalled and working again
    server._loop = SimpleNamespace(busy_cpu_seconds=iter(cpu_seconds).__next__)
    assert [server._is_responsive() for _ in cpu_seconds] == [True] * 37 + [False] * 5 + [True]


def test_a_fault_in_loading_reaches_the_caller(llama):
    with pytest.raises(LoadError, match="--max-model-len"):
        LLM(llama, engine_process=True, max_model_len=10**6)


def test_the_process_and_its_ranks_end_with_the_server(llama):
    with serving(llama, "--engine-process", "-tp", "2") as server:
        assert server.chat(messages=user("Hi"), max_tokens=2).is_success
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGKILL)
        _, alive = psutil.wait_procs(children, 5)
    assert len(children) == 2 and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
