"""Qwen3.5 and Qwen3-Next against `transformers`. This covers `layers/delta_net.py` and `hybrid_config.py`."""

import pytest
import torch
import transformers

from fixtures import copies, hybrids
from fixtures.drafts import widest  # noqa: F401
from fixtures.miniatures import edited
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, media_part, picture, user, video_file
from moonlet import LLM, LoadError

PROMPT = list(range(30, 105))


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reply(folder, **settings):
    with LLM(folder, dtype="float32", **settings) as llm:
        return generate_reply(llm, PROMPT, greedy())


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return hybrids.text(tmp_path_factory.mktemp("moe"), experts=True)


@pytest.mark.parametrize(("kernels", "chunk"), [("auto", 2), ("reference", 40)])
def test_a_prompt_in_chunks_even_shorter_than_the_convolution(moe, kernels, chunk):
    assert_matches(reply(moe, max_num_batched_tokens=chunk, kernels=kernels), oracle(moe), 1e-4)


def test_qwen3_next_whose_projections_are_fused_by_key_head(tmp_path):
    assert_matches(reply(hybrids.qwen3_next(tmp_path)), oracle(tmp_path), 1e-4)


@pytest.mark.slow
def test_three_ranks_that_cut_through_the_key_heads(tmp_path):
    hybrids.qwen3_next(tmp_path, num_attention_heads=3, num_key_value_heads=1)
    assert_matches(reply(tmp_path, tensor_parallel_size=3), oracle(tmp_path), 1e-4)


def test_an_image_and_a_video(tmp_path):
    photo = picture(101, 70)
    frames = [picture(96, 64, n) for n in range(4)]
    parts = image_part(photo), "and", media_part("video", video_file(frames, 2))
    with LLM(hybrids.vl(tmp_path), dtype="float32", max_num_batched_tokens=7) as llm:
        answer = chat_reply(llm, user(*parts), greedy())

    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches(answer, model, 5e-4, **hybrids.media_inputs(answer, photo, frames))


def mixed_precision(name):
    """NVIDIA's copies have FP8 in the mixers and NVFP4 in the experts, and leave the MTP head alone."""
    if name.startswith("mtp."):
        return None
    return copies.FORMATS["fp4 modelopt" if ".mlp." in name else "bytes modelopt"]


@pytest.mark.usefixtures("widest")
@pytest.mark.parametrize("kind", ["bytes deepseek", "gptq", "mixed"])
def test_a_quantized_copy_is_exactly_its_weights(moe, tmp_path, monkeypatch, kind):
    layers = {"linear_attn.out_proj": {"quant_algo": "FP8"}, "mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    format = copies.FORMATS.get(kind) or copies.Format(mixed | {"ignore": ["mtp*"]}, None)
    drafting = hybrids.with_mtp_head(moe, tmp_path / "drafting")
    copy, twin = copies.quantized(drafting, tmp_path, format, mixed_precision if kind == "mixed" else None)
    assert_matches(reply(copy), oracle(twin), 1e-4)
    logits = [hybrids.mtp_logits(folder, monkeypatch) for folder in (copy, twin)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["linear_attention"]}, "1 layer_types for its 4 layers"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"linear_num_key_heads": 4}, "6 value heads, which its 4 key heads do not divide"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(moe, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        LLM(edited(moe, tmp_path, **changes))
