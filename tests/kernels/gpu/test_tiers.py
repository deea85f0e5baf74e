import pytest

from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from tests.kernels.gpu.test_backend import on_card  # noqa: F401


def test_pages_leave_the_card_and_come_back_without_a_wait(llama, on_card, tmp_path):  # noqa: F811
    settings = {"kv_offloading_size": 0.01, "prefix_cache_dir": tmp_path, "kv_cache_dtype": "fp8", "max_model_len": 32}
    prompt, replies, traffic = list(range(40, 57)), [], []
    for turns in 1, 2:
        llm, driver = on_card(llama, **settings)
        driver.waits.clear()
        outputs, page = llm._engine.outputs, 16 * llm._engine.memory.token_bytes
        with llm:
            for _ in range(turns):
                llm._engine.reset_prefix_cache()
                replies.append(generate_reply(llm, prompt, greedy(1)))
        assert driver.waits == []
        traffic.append(outputs.stats.offloaded)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 16, 16]
    assert [reply.logprobs[0].value for reply in replies] == pytest.approx([replies[0].logprobs[0].value] * 3, abs=0.01)
    assert traffic == [{"host": [0, page], "disk": [0, page]}, {"host": [page, page], "disk": [page, 0]}]
