"""Every miniature on a whole GPU backend, against the reference.

Without a card that is the floor on the pretend one, which notes each wait and replays graphs. With a card, the floor
and Triton both run on it as they would serve, checks and real graphs included.
"""

from functools import partial

import numpy as np
import pytest

from fixtures import families, hybrids
from fixtures.card import PretendFloor
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.real_card import HAS_CARD
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from moonlet import LLM
from moonlet.kernels.gpu.floor import bounds
from moonlet.layers import mla
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401

TEXT_MODELS = ["llama", "granite"]
VISION_MODELS = ["smolvlm", "kimi_vl", "kimi_k2"]


@pytest.fixture(params=["torch", "triton"] if HAS_CARD else ["torch"])
def start(request, on_card):  # noqa: F811
    def started(model, **settings):
        if not HAS_CARD:
            return on_card(model, PretendFloor, **settings)[0]
        sizes = {"max_num_seqs": 2, "max_model_len": 256, "kv_cache_memory_bytes": 2**26}
        llm = LLM(model, device="cuda", kernels=request.param, **sizes | settings)
        assert not llm._engine.info.kernel_report.has_faults, llm._engine.info.kernel_report.lines
        return llm

    return started


@pytest.mark.parametrize("name", TEXT_MODELS + VISION_MODELS)
def test_each_family_gives_the_reference_tokens(name, start, request, monkeypatch):
    monkeypatch.setattr(mla, "EXPAND_FROM_QUERIES", 8)
    monkeypatch.setattr(mla, "EXPAND_FROM_KEYS", 16)
    model = request.getfixturevalue(name)
    messages = user(image_part(picture(28, 56)), "Hi") if name in VISION_MODELS else "Tell me of the sea. " * 3
    options = {"mm_processor_kwargs": {"do_image_splitting": False}} if name == "smolvlm" else {}
    with start(model, dtype="float32", max_num_batched_tokens=20) as llm, LLM(model, dtype="float32") as cpu:
        assert_same(*(chat_reply(each, messages, greedy(4), **options) for each in (llm, cpu)))


@pytest.mark.parametrize(
    ("write", "sees"),
    [
        pytest.param(families.gpt_oss, False, id="gpt-oss"),
        pytest.param(partial(families.gemma3, layers=2), True, id="Gemma 3"),
        pytest.param(partial(hybrids.vl, experts=True), True, id="Qwen3.5"),
    ],
)
def test_windows_sinks_and_states(write, sees, start, tmp_path):
    model = write(tmp_path)
    text = "Tell me of the sea. " * 3
    messages = user(image_part(picture(40, 30)), text) if sees else text
    with start(model, dtype="float32", max_num_batched_tokens=24) as llm, LLM(model, dtype="float32") as cpu:
        assert_same(*(chat_reply(each, messages, greedy(3)) for each in (llm, cpu)))


def test_qwen3_omni_sees_hears_and_speaks(omni, start, tmp_path):
    model = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=2)
    messages = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(0.3))))
    with start(model, dtype="float32") as llm, LLM(model, dtype="float32") as cpu:
        got, wanted = (chat_reply(each, messages, greedy(2), voice="") for each in (llm, cpu))
    assert_same(got, wanted)
    waves = [np.frombuffer(reply.audio.pcm, np.int16).astype(int) for reply in (got, wanted)]
    assert np.abs(waves[0] - waves[1]).max() <= 2 < np.abs(waves[1]).max()


def test_int4_experts_in_16_bits(kimi_k2, start):
    with start(kimi_k2, dtype="float16", language_model_only=True) as llm, LLM(kimi_k2, dtype="float32") as cpu:
        assert_same(*(generate_reply(each, [*range(40, 60)], greedy(3)) for each in (llm, cpu)), 0.03)


def test_the_floor_never_waits_and_records_a_step_again_when_it_outgrows_its_graph(granite, on_card, monkeypatch):  # noqa: F811
    """The prompt's chunks end at 12, 24 and 30 tokens and the reply at 34, and graphs hold 16, 32 or 64 keys."""
    monkeypatch.setattr(bounds, "FEWEST_RECORDED_KEYS", 16)
    llm, driver = on_card(granite, PretendFloor, dtype="float32", max_num_batched_tokens=12)
    driver.waits.clear()
    with llm, LLM(granite, dtype="float32") as cpu:
        recordings = [driver.recordings]
        for prompt in [*range(40, 70)], [*range(50, 80)]:
            assert_same(generate_reply(llm, prompt, greedy(5)), generate_reply(cpu, prompt, greedy(5)))
            recordings.append(driver.recordings)
    assert recordings[0] + 3 <= recordings[1] == recordings[2]
    assert driver.waits == [] and driver.replays >= 14
