"""Guides that the core does not wait for."""

import re
import threading

import pytest

from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM, RequestError, SamplingParams
from moonlet.inputs.chat.events import fold
from moonlet.inputs.chat.guide import Guide

GUIDED = SamplingParams(seed=3, structured_outputs={"regex": "[a-z]{60}"}, logprobs=0)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_slow_guide_holds_up_only_its_own_reply_and_changes_no_token(llama, overlaps, monkeypatch):
    advance, stuck, release = Guide.advance, threading.Event(), threading.Event()
    with LLM(llama, enable_prefix_caching=False) as llm:
        wanted = generate_reply(llm, [40], GUIDED)
        llm._engine.client.core.text.executor.overlaps = overlaps
        monkeypatch.setattr("moonlet.engine.outputs._GUIDE_MAX_OVERRUN", -1)
        monkeypatch.setattr(Guide, "advance", lambda *args: (stuck.set(), release.wait(30), advance(*args)))
        stream = llm.stream("Hi", GUIDED)
        first = next(stream)
        assert stuck.wait(30) and len(generate_reply(llm, [41], greedy(50)).token_ids) == 50 and not release.is_set()
        release.set()
        assert re.fullmatch("[a-z]{60}", fold([first, *stream]).text)
        assert generate_reply(llm, [40], GUIDED) == wanted


def test_a_guide_that_fails_in_the_middle_ends_its_reply_and_frees_its_pages(llm, monkeypatch):
    def give_up(*args):
        raise RequestError("too complex", "structured_outputs")

    monkeypatch.setattr(Guide, "advance", give_up)
    with pytest.raises(RequestError, match="too complex"):
        llm.generate([40], GUIDED)
    assert generate_reply(llm, [40], greedy(1)).token_ids and not llm._engine.client.core.text.sequences
