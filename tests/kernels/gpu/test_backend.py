"""Whole miniatures through the Triton backend on a pretend GPU, against the CPU, which is held to `transformers`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from fixtures.card import Pretend, PretendReference
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from moonlet import LLM, SamplingParams
from moonlet.kernels.interface import EXACT
from moonlet.kernels.selftest import self_test
from moonlet.layers import mla
from moonlet.layers.experts.beside_gpu import BesideGpu
from tests.kernels.gpu.common import FP8, backend

pytestmark = pytest.mark.slow


@pytest.fixture
def on_card(monkeypatch):
    """At the end it checks that nothing was compiled once the model was ready."""
    ready = []

    def start(model, make=Pretend, **settings):
        with monkeypatch.context() as patch:
            patch.setattr("moonlet.loading.load.choose_backend", lambda kernels, precision, *_: make(precision))
            llm = LLM(model, kernels="triton", **{"max_num_seqs": 1, "max_model_len": 256} | settings)
        driver = llm._engine.client.core.loaded.network.decoder.ops.driver
        ready.append((driver, set(driver.compiled)))
        return llm, driver

    yield start
    assert not [key for driver, compiled in ready for key in driver.compiled - compiled]


def assert_same(got, wanted, tolerance=1e-3):
    assert got.token_ids == wanted.token_ids
    assert [x.value for x in got.logprobs] == pytest.approx([x.value for x in wanted.logprobs], abs=tolerance)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("granite", "float32"), ("smolvlm", "float16"), ("kimi_vl", "float16"), ("kimi_k2", "float32")],
)
def test_each_family_gives_the_reference_tokens(name, dtype, on_card, request, monkeypatch):
    monkeypatch.setattr(mla, "EXPAND_FROM_QUERIES", 8)
    monkeypatch.setattr(mla, "EXPAND_FROM_KEYS", 16)
    model = request.getfixturevalue(name)
    messages = "Hi" if name == "granite" else user(image_part(picture(28, 56)), "Hi")
    options = {"mm_processor_kwargs": {"do_image_splitting": False}} if name == "smolvlm" else {}
    # A step of up to 16 tokens replays a graph, and a larger one runs eagerly.
    llm, driver = on_card(model, dtype=dtype, max_num_batched_tokens=20 if name == "kimi_k2" else 14)
    with llm, LLM(model, dtype="float32", kernels="reference") as cpu:
        replies = [chat_reply(each, messages, greedy(3), **options) for each in (llm, cpu)]
    assert_same(*replies, 1e-3 if dtype == "float32" else 0.03)
    assert driver.replays >= 2


def test_qwen3_omni_sees_hears_and_speaks(omni, on_card, tmp_path):
    model = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=2)
    messages = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(0.3))))
    llm, _ = on_card(model, dtype="float32")
    with llm, LLM(model, dtype="float32") as cpu:
        got, wanted = (chat_reply(each, messages, greedy(2), voice="") for each in (llm, cpu))
    assert_same(got, wanted)
    waves = [np.frombuffer(reply.audio.pcm, np.int16).astype(int) for reply in (got, wanted)]
    assert np.abs(waves[0] - waves[1]).max() <= 2 < np.abs(waves[1]).max()


def test_speech_runs_in_16_bits(omni, on_card, tmp_path):
    llm, _ = on_card(edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=1), enforce_eager=True)
    with llm:
        assert any(chat_reply(llm, user(media_part("audio", sound_file(tone(0.3)))), greedy(1), voice="").audio.pcm)


def test_padded_overlapped_steps_never_make_the_host_wait(llama, on_card):
    rules = {
        "presence_penalty": 1,
        "repetition_penalty": 1.2,
        "logit_bias": {9: 2},
        "min_tokens": 2,
        "bad_words": ["a"],
    }
    requests = [
        SamplingParams(temperature=0, max_tokens=5, logprobs=2, **rules),
        SamplingParams(
            seed=1, top_k=20, top_p=0.9, min_p=0.01, max_tokens=4, logprobs=0, allowed_token_ids=range(50, 99)
        ),
        SamplingParams(seed=2, max_tokens=4, logprobs=0, prompt_logprobs=1, structured_outputs={"regex": "[a-f]{40}"}),
    ]
    prompts = [[40, 41], [42] * 17, [43, 44, 45]]
    llm, driver = on_card(llama, dtype="float32", max_num_seqs=4)
    driver.waits.clear()
    with llm, LLM(llama, dtype="float32") as cpu, ThreadPoolExecutor(3) as pool:
        replies = [list(pool.map(partial(generate_reply, each), prompts, requests)) for each in (llm, cpu)]
        for got, wanted in zip(*replies, strict=True):
            assert_same(got, wanted)
    assert driver.waits == [] and driver.replays >= 3


@pytest.mark.parametrize(
    ("name", "dtype", "flags", "tiers"),
    [
        ("kimi_k2", "float32", {"n_cpu_moe": 2}, {"ram", "streamed"}),
        ("granite", "float16", {"expert_cache": 1, "quantization": "int4"}, {"disk"}),
    ],
)
def test_experts_on_the_cpu_give_the_reference_tokens(name, dtype, flags, tiers, on_card, request, monkeypatch):
    """From RAM, the prompt's first chunk is streamed in several groups, and its second is not."""
    monkeypatch.setattr(BesideGpu, "_break_even", lambda *args: 1)
    monkeypatch.setattr(Pretend, "scratch_bytes", 60_000)
    model, prompt = request.getfixturevalue(name), [*range(40, 54)]
    settings = {"language_model_only": True, "max_num_batched_tokens": 12, "quantization": flags.get("quantization")}
    llm, driver = on_card(model, dtype=dtype, **settings | flags)
    with llm, LLM(model, dtype="float32", kernels="reference", **settings) as cpu:
        assert_same(
            *(generate_reply(each, prompt, greedy(3)) for each in (llm, cpu)), 1e-3 if dtype == "float32" else 0.03
        )
        assert llm._engine.cores[0][1].experts.keys() >= tiers
    assert driver.replays >= 2 * {"kimi_k2": 3, "granite": 2}[name]  # graphs: around a shared expert, there are two


def falling_back(precision):
    ops = Pretend(precision)
    for op in "linear", "embed", "experts", "paged_attention", "add_norm", "sample":
        ops.fall_back(op)
    return ops


@pytest.mark.parametrize("make", [PretendReference, falling_back])
def test_whole_requests_on_the_fallback(make, kimi_k2, on_card):
    messages = user(image_part(picture(28, 56)), "Hi")
    sampled = SamplingParams(seed=1, top_p=0.9, max_tokens=3, logprobs=1)
    llm, _ = on_card(kimi_k2, make, dtype="float32")
    with llm, LLM(kimi_k2, dtype="float32") as cpu:
        for params in greedy(2), sampled:
            assert_same(chat_reply(llm, messages, params), chat_reply(cpu, messages, params))


@pytest.mark.parametrize("precision", [EXACT, FP8])
def test_the_self_test(precision):
    assert [verdict for verdict in self_test(backend(precision)) if verdict.fault] == []


def test_the_pretend_card_notices_what_it_is_there_for():
    def mistakes():
        ops = Pretend(EXACT)
        x = ops.empty((3,)).zero_()
        float(x[0]), x[[0, 1]], torch.ones(2).to(ops.device)
        with pytest.raises(AssertionError, match="mixes devices"):
            x + torch.ones(3)
        with pytest.raises(AssertionError, match="NumPy cannot"):
            np.asarray(x)
        return ops.driver.waits

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(mistakes).result() == ["__float__", "__getitem__", "to"]
