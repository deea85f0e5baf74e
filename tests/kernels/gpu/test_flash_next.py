"""Qwen3.8-Flash-Next on a pretend GPU, whose graphs pause for the table, against the CPU.

It runs the floor, since the interpreter takes a minute for it. `test_sparse.py` has the Triton kernels.
"""

import pytest

from fixtures import flash
from fixtures.card import PretendFloor
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_prompt_and_a_reply_that_pass_the_indexers_budget(on_card, tmp_path):  # noqa: F811
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    model = flash.text(tmp_path, indexer_budget=4, **layers)
    llm, driver = on_card(model, PretendFloor, dtype="float32", max_num_batched_tokens=9)
    with llm, LLM(model, dtype="float32") as cpu:
        assert_same(*(generate_reply(each, list(range(30, 39)), greedy(2)) for each in (llm, cpu)))
    assert driver.replays >= 2
