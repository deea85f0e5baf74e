import shutil

import pytest
import torch

from fixtures import miniatures
from fixtures.adapters import STACKED_EXPERTS, adapted, base_model, lora_request
from fixtures.card import Pretend
from fixtures.low_rank import LOW_RANK_FORMS, check_addends, check_low_rank
from fixtures.oracle import assert_matches, greedy
from moonlet import LLM


@pytest.mark.parametrize("form", LOW_RANK_FORMS)
def test_each_row_gets_the_update_of_its_own_adapter(gpu, form):
    check_low_rank(gpu(), form)


def test_a_row_is_shared_among_programs(gpu, monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.low_rank._COLUMNS", 64)
    check_low_rank(gpu(), "plain", torch.float16, tolerance=1e-3)


@pytest.mark.parametrize("tokens", [2, 17], ids=["unsorted", "sorted"])
def test_an_addend_counts_before_the_activation(gpu, tokens):
    check_addends(gpu(), tokens)


def test_graphs_serve_an_adapter_that_comes_after_them(granite, tmp_path, monkeypatch):
    targets = {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "target_parameters": STACKED_EXPERTS}
    folder = miniatures.edited(granite, tmp_path / "base", num_hidden_layers=1)  # The interpreter is slow.
    base_model(folder).save_pretrained(tmp_path / "one_layer")
    shutil.copy(tmp_path / "one_layer" / "model.safetensors", folder)
    model = adapted(base_model(folder), tmp_path / "lora", **targets)
    monkeypatch.setattr("moonlet.loading.load.choose_backend", lambda kernels, precision, *_: Pretend(precision))
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "max_model_len": 32}
    with LLM(folder, kernels="triton", dtype="float32", enable_lora=True, **sizes) as llm:
        driver = llm._engine.client.core.loaded.network.decoder.ops.driver
        compiled = set(driver.compiled)
        [output] = llm.generate([30, 31], greedy(2), lora_request=lora_request(tmp_path / "lora"))
    assert_matches(output.outputs[0].reply, model)
    assert driver.replays and driver.compiled == compiled
