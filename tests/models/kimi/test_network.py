from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from fixtures import kimi
from fixtures.kimi import tower_inputs
from fixtures.miniatures import edited
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM
from moonlet.layers.mla import EXPAND_FROM_KEYS, EXPAND_FROM_QUERIES, MLA

TOLERANCE = 1e-4  # the other GELU in the tower or the projector is off by more


@pytest.mark.parametrize("name", ["kimi_vl", "kimi_k2"])
@pytest.mark.parametrize("settings", [{}, {"kernels": "reference"}, {"max_num_batched_tokens": 5}], ids=str)
def test_text_and_images(name, settings, request):
    folder, small, large = request.getfixturevalue(name), picture(45, 71, 1), picture(280, 140, 2)
    with LLM(folder, dtype="float32", **settings) as llm:
        text = chat_reply(llm, "Grüße aus 東京, it's 2024!", greedy())
        seen = chat_reply(llm, user(image_part(small), "and", image_part(large), "?"), greedy())
    oracle = kimi.oracle(folder)
    assert_matches(text, oracle, TOLERANCE)
    # 200 patches against a limit of 48 scale both sides by sqrt(0.24).
    assert_matches(seen, oracle, TOLERANCE, **tower_inputs(([small], small.size), ([large], (137, 68))))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_other_stored_formats(format, tmp_path):
    with LLM(kimi.k2(tmp_path, format), dtype="float32") as llm:
        assert_matches(chat_reply(llm, "Hello there", greedy()), kimi.oracle(tmp_path), TOLERANCE)


@pytest.mark.parametrize("quantization", [None, "int8", "compressed-tensors"])
def test_packed_weights_stay_as_they_are(kimi_k2, quantization):
    with LLM(kimi_k2, kernels="reference", quantization=quantization) as llm:
        down = llm._engine.client.core.loaded.network.decoder.blocks[1].mlp.branches[1].experts.down.matrix(7)
    assert down.values.dtype == torch.uint8
    assert torch.equal(down.float(), kimi.oracle(kimi_k2).model.language_model.layers[1].mlp.experts.down_proj[7])


@pytest.mark.parametrize(
    ("length", "settings", "expands"),
    [
        (EXPAND_FROM_KEYS - 1, {}, False),
        (EXPAND_FROM_KEYS, {}, True),
        (EXPAND_FROM_KEYS, {"batch_invariant": True}, False),
        (800, {"max_num_batched_tokens": EXPAND_FROM_QUERIES - 1}, False),
        (800, {"max_num_batched_tokens": EXPAND_FROM_QUERIES + 40, "kernels": "reference"}, True),
    ],
)
def test_both_forms_of_attention_beside_other_requests(kimi_k2, length, settings, expands, monkeypatch):
    calls, expanded = [], MLA._expanded
    monkeypatch.setattr(MLA, "_expanded", lambda *args: calls.append(expanded(*args)))
    prompts = [[5, 6, 7], [n * 7 % 400 for n in range(length)], [9] * 20]
    with LLM(kimi_k2, dtype="float32", **settings) as llm, ThreadPoolExecutor() as pool:
        replies = list(pool.map(partial(generate_reply, llm), prompts, [greedy(30), greedy(), greedy()]))
    assert bool(calls) == expands
    oracle = kimi.oracle(kimi_k2)
    for reply in replies:
        assert_matches(reply, oracle, 3e-4)


def test_dummy_weights_need_no_files_follow_the_seed_and_have_the_stored_size(kimi_k2, tmp_path):
    folder = edited(kimi_k2, tmp_path)
    for path in folder.glob("model*"):
        path.unlink()
    replies = []
    for seed in 1, 1, 2:
        with LLM(folder, load_format="dummy", seed=seed) as llm:
            replies.append(chat_reply(llm, user(image_part(picture(30, 30))), greedy()).logprobs)
    assert replies[0] == replies[1] != replies[2]
    with LLM(kimi_k2) as real, LLM(folder, load_format="dummy") as llm:
        assert llm._engine.memory.weight_bytes == real._engine.memory.weight_bytes
