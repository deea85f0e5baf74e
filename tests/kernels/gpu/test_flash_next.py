"""Qwen3.8-Flash-Next on a pretend GPU, whose graphs pause for the table, against the CPU.

It runs the floor, since the interpreter takes a minute for it. `test_sparse.py` has the Triton kernels.
"""

from functools import partial

import pytest

from fixtures import flash, gpu_offline
from fixtures.card import PretendFloor
from fixtures.dimensions import FLASH_NEXT
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from moonlet.cache.layout import CacheLayout
from moonlet.layers.ngram_embedding import NgramLookup
from moonlet.worker.model_runner import Capacity
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_prompt_and_a_reply_that_pass_the_indexers_budget(on_card, tmp_path):  # noqa: F811
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    model = flash.text(tmp_path, indexer_budget=4, **layers)
    llm, driver = on_card(model, PretendFloor, dtype="float32", max_num_batched_tokens=9)
    with llm, LLM(model, dtype="float32") as cpu:
        assert_same(*(generate_reply(each, list(range(30, 39)), greedy(2)) for each in (llm, cpu)))
    assert driver.replays >= 2


def test_no_kernel_is_first_compiled_or_checked_while_serving_at_full_width(monkeypatch):
    """Prompts within the indexer's budget take other kernels than longer ones. No tensor has contents here."""
    config = FLASH_NEXT | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 32}
    monkeypatch.setitem(gpu_offline.LAUNCH_LINES, "Flash-Next", (config, {"kv_cache_dtype": "fp8"}))
    monkeypatch.setattr(gpu_offline, "Capacity", partial(Capacity, layout=CacheLayout(state_pages=64)))
    monkeypatch.setattr("moonlet.weights.disk_table._Repeated", lambda rows: None)
    for method in "_start_reads", "_finish_reads":
        monkeypatch.setattr(NgramLookup, method, lambda lookup, tensor: None)
    stream = gpu_offline.Offline(gpu_offline.CARDS["sm_90"])
    served = gpu_offline.Served("Flash-Next", stream, sequences=8)
    ready = set(stream.tasks), len(served.ops.cases)
    for slot in range(7):
        served.forwards[0].caches.slots.load(slot, [])
    for sizes in [1], [1] * 7, [2], [17], [300], [2051], [4097], [1, 1, 7], [1, 33, 3000]:
        served.step(sizes, length=max(sizes))
    assert {"_select_groups", "_gate_by_match"} <= {name for name, *_ in stream.tasks}
    assert (set(stream.tasks), len(served.ops.cases)) == ready
