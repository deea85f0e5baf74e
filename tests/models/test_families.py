"""Each family against `transformers`, with a prompt that is several windows long."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from fixtures import families
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, media_part, picture, prompt_text, user, video_file
from moonlet import LLM, LoadError
from moonlet.models.gemma.config import GemmaTextConfig
from moonlet.models.qwen.qwen2_5_vl import WindowedVisionConfig
from moonlet.weights.config_schema import parse_config

PROMPT = np.random.default_rng(0).integers(1, 400, 5 * families.WINDOW).tolist()
TEXT_MODELS = ["llama3", "mistral", "mixtral", "qwen2", "qwen2_moe", "glm", "glm_flash", "gemma3_text", "gpt_oss"]


def check(folder, reference=None, tolerance=2e-4, **settings):
    """The second prompt finds most of its pages in the prefix cache."""
    with LLM(folder, dtype="float32", **settings) as llm:
        replies = [generate_reply(llm, prompt, greedy()) for prompt in (PROMPT, [*PROMPT, 5, 6, 7])]
    assert replies[1].usage.cached_tokens > 3 * families.WINDOW
    oracle = families.oracle(reference or folder)
    for reply in replies:
        assert_matches(reply, oracle, tolerance)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_whole_and_in_chunks(name, tmp_path):
    folder = getattr(families, name)(tmp_path)
    check(folder)
    check(folder, max_num_batched_tokens=13, kernels="reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss"])
def test_on_two_ranks(name, tmp_path):
    """These two have what ranks must share in a new way: norms after a sum, sinks, and the biases of experts."""
    check(getattr(families, name)(tmp_path), tensor_parallel_size=2)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "qwen2_moe"])
def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(name, tmp_path):
    path = getattr(families, name)(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    for key in "rope_parameters", "rms_norm_eps", "layer_types":
        config.pop(key, None)
    if name == "qwen2_moe":
        config |= {"use_sliding_window": True, "sliding_window": families.WINDOW}
    path.write_text(json.dumps(config))
    check(tmp_path)


def test_a_stray_default_type_leaves_gemmas_scaling_in_force():
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "rope_type": "default", "rope_theta": None}
    config = parse_config(families.SIZES | {"rope_parameters": rope}, GemmaTextConfig, "config.json")
    assert (config.rope.kind, config.rope.factor, config.window_rope.kind) == ("linear", 8, "default")


def test_qwen2_5_vls_encoder_has_the_defaults_of_transformers():
    ours = parse_config({"hidden_size": 1280}, WindowedVisionConfig, "config.json")
    theirs = transformers.Qwen2_5_VLVisionConfig(hidden_size=1280)
    for key in set(ours.__struct_fields__) & set(theirs.to_dict()):
        assert np.array_equal(getattr(ours, key), getattr(theirs, key)), key


def test_a_decoder_that_is_not_causal_is_refused(tmp_path):
    with pytest.raises(LoadError, match="is_causal"):
        LLM(families.qwen2(tmp_path), hf_overrides={"is_causal": False})


def test_a_trainers_stacked_experts_replace_mixtrals(tmp_path):
    trained = families.oracle(families.mixtral(tmp_path))
    experts = {name: tensor.detach().mul_(2) for name, tensor in trained.named_parameters() if ".experts." in name}
    with LLM(tmp_path, dtype="float32") as llm:
        llm.update_weights(experts)
        assert_matches(generate_reply(llm, PROMPT, greedy()), trained, 2e-4)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    folder = families.gpt_oss_mxfp4(tmp_path / "packed", tmp_path / "unpacked")
    check(folder, tmp_path / "unpacked", quantization="mxfp4")


@pytest.mark.parametrize("chunk", [7, 1024])
def test_the_tokens_of_one_of_gemmas_images_see_each_other(tmp_path, chunk):
    photos = [picture(101, 70), picture(20, 30, 1)]
    messages = user("Compare", image_part(photos[0]), image_part(photos[1]), "in a few words. " * 3)
    with LLM(families.gemma3(tmp_path), dtype="float32", max_num_batched_tokens=chunk) as llm:
        replies = [chat_reply(llm, messages, greedy()) for _ in range(2)]
        text = prompt_text(llm, replies[0])
    assert f"Compare\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n\n\n<start_of_image>" in text
    assert replies[1].usage.cached_tokens > 0

    oracle = families.oracle(tmp_path)
    pixels = Gemma3ImageProcessorPil(size={"height": 32, "width": 32})(photos, return_tensors="pt")["pixel_values"]
    for reply in replies:
        tokens = torch.tensor([[*reply.prompt_token_ids, *reply.token_ids[:-1]]])
        is_image = (tokens == oracle.config.image_token_id).long()
        assert_matches(reply, oracle, 5e-4, pixel_values=pixels, token_type_ids=is_image)


@pytest.mark.parametrize("chunk", [1024, 7])
def test_qwen2_5_vl_with_images_and_a_video(tmp_path, chunk):
    """The first image has 5 by 3 tokens, so some of the encoder's windows of 2 by 2 are cut off."""
    photos = [picture(140, 84), picture(700, 300)]
    frames = [picture(84, 56, n) for n in range(17)]
    parts = [image_part(photos[0]), media_part("video", video_file(frames, 5)), "and", image_part(photos[1])]
    with LLM(families.qwen2_5_vl(tmp_path), dtype="float32", max_num_batched_tokens=chunk) as llm:
        replies = [chat_reply(llm, user(*parts), greedy()) for _ in range(2)]

    sizes = {"shortest_edge": 3136, "longest_edge": 40 * 28 * 28}
    processor = Qwen2VLImageProcessorPil(image_mean=[0.5] * 3, image_std=[0.5] * 3, size=sizes)
    inputs = dict(processor(photos, return_tensors="pt"))
    # 3.4 seconds give six frames. The image processor repeats each, and a pair takes one copy from each of two.
    each = processor([frames[n] for n in (0, 2, 5, 8, 11, 14)], return_tensors="pt")["pixel_values"]
    inputs["pixel_values_videos"] = each.view(3, 2, -1, 3, 2, 196)[..., 0, :].permute(0, 2, 3, 1, 4).reshape(-1, 1176)
    inputs["video_grid_thw"] = torch.tensor([[3, 4, 6]])
    inputs["second_per_grid_ts"] = torch.tensor([3.4 / 3])
    oracle = families.oracle(tmp_path)
    kinds = {oracle.config.image_token_id: 1, oracle.config.video_token_id: 2}
    for reply in replies:
        types = [kinds.get(token, 0) for token in reply.prompt_token_ids] + [0] * (len(reply.token_ids) - 1)
        assert_matches(reply, oracle, 5e-4, mm_token_type_ids=torch.tensor([types]), **inputs)
