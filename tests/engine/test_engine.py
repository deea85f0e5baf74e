import os
import signal

import pytest

from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from moonlet import EngineError, SamplingParams


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_so_and_the_parent_goes_on(llm):
    stream = llm.stream("Hello", SamplingParams(ignore_eos=True))
    next(stream)
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(30)
            for call in lambda: chat_reply(llm, "Hello"), lambda: list(stream):
                with pytest.raises(EngineError, match="fork"):
                    call()
            llm.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and chat_reply(llm, "Hello", greedy(2)).token_ids
