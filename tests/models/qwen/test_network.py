"""Qwen3 and Qwen3-VL against `transformers`."""

import pytest
import torch
import transformers

from fixtures import qwen
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, prompt_text, user, video_file
from moonlet import LLM

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"tie_word_embeddings": True}, 4096),
        ({"rope_parameters": YARN}, 8192),
        ({"experts": True}, 4096),
        ({"experts": True, "norm_topk_prob": True}, 4096),
    ],
    ids=["dense", "yarn", "experts", "normalized"],
)
def test_text_models(tmp_path, changes, context):
    with LLM(qwen.text(tmp_path, **changes), dtype="float32") as llm:
        reply = chat_reply(llm, "Grüße aus 東京, it's 2024!", greedy())
        assert llm._engine.memory.context_length == context
    assert_matches(reply, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), 1e-4)


@pytest.mark.parametrize(("experts", "chunk"), [(False, 1024), (True, 7)])
def test_images_and_a_video_with_an_odd_number_of_frames(tmp_path, experts, chunk):
    photos, frames = [picture(101, 70), picture(700, 300)], [picture(96, 64, n) for n in range(13)]
    parts = [image_part(photos[0]), media_part("video", video_file(frames, 5)), "and", image_part(photos[1])]
    with LLM(qwen.vl(tmp_path, experts), dtype="float32", max_num_batched_tokens=chunk) as llm:
        reply = chat_reply(llm, user(*parts), greedy())
        text = prompt_text(llm, reply)
    pair = "<|vision_start|>" + "<|video_pad|>" * 6 + "<|vision_end|>"
    assert f"<|vision_end|><0.3 seconds>{pair}<1.5 seconds>{pair}<2.4 seconds>{pair}and" in text

    video = qwen.video([frames[n] for n in (0, 3, 6, 9, 12, 12)], 1)
    del video["video_second_per_grid"]
    kinds = {qwen.IDS["<|image_pad|>"]: 1, qwen.IDS["<|video_pad|>"]: 2}
    types = [kinds.get(token, 0) for token in reply.prompt_token_ids] + [0] * (len(reply.token_ids) - 1)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches(reply, oracle, 5e-4, mm_token_type_ids=torch.tensor([types]), **video, **qwen.images(*photos))
