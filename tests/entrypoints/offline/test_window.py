import os
import signal
import threading

import pytest

from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from fixtures.samples import picture, user
from moonlet import LLM, SamplingParams
from moonlet.engine.outputs import OutputProcessor


@pytest.fixture
def open_replies(monkeypatch):
    """How many the engine had each time that it got a request."""
    counts, submit = [], OutputProcessor.submit

    def counted(processor, request, replies):
        counts.append(len(processor._completions) + len(replies))
        return submit(processor, request, replies)

    monkeypatch.setattr(OutputProcessor, "submit", counted)
    return counts


def test_the_engine_is_kept_full_and_no_fuller(llama, open_replies):
    with LLM(llama, max_num_seqs=3) as llm:
        outputs = llm.generate([[30 + n] for n in range(14)], greedy(50))
    assert [output.prompt_token_ids for output in outputs] == [[30 + n] for n in range(14)]
    assert max(open_replies) == 6


def test_prepared_media_narrow_the_window(llm, open_replies, monkeypatch):
    monkeypatch.setattr("moonlet.entrypoints.offline.window._MEDIA_BYTES", 1)
    llm.chat([user({"type": "image_pil", "image_pil": picture(32, 32, n)}) for n in range(3)], greedy(20))
    assert open_replies == [1, 1, 1]


def test_ctrl_c_cancels_the_list_and_leaves_the_model_usable(llama):
    with LLM(llama, max_num_seqs=2) as llm:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            llm.generate(["Hello"] * 200, SamplingParams(ignore_eos=True))
        assert len(generate_reply(llm, "Hello", greedy(3)).token_ids) == 3
        pool = llm._engine.client.core.text.scheduler.cache.pool
        assert not llm._engine.outputs._completions and pool.available == pool.count
