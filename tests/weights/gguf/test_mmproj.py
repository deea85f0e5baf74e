"""Copies with an mmproj against the makers' layout, which the families' tests hold to `transformers`."""

import pytest

from fixtures import gguf_files, qwen
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user, video_file
from moonlet import LLM

KIMI = {"projector__scale_factor": 2, "image_max_pixels": 48 * 14**2}
MMPROJS = {
    "smolvlm": ("idefics3", {"projector__scale_factor": 2, "preproc_image_size": 96}),
    "kimi_vl": ("kimivl", KIMI),
    "kimi_k2": ("kimik25", KIMI),
    "omni": ("qwen3vl_merger", {"spatial_merge_size": 2}),
}


def assert_same(folder, copy, *media):
    replies = []
    for model in folder, copy:
        with LLM(model, dtype="float32") as llm:
            replies.append(chat_reply(llm, user(*media, "What is this?"), greedy()))
    wanted, got = replies
    assert (got.prompt_token_ids, got.token_ids) == (wanted.prompt_token_ids, wanted.token_ids)
    assert [x.value for x in got.logprobs] == pytest.approx([x.value for x in wanted.logprobs], abs=1e-4)


def written(name, folder, copy):
    gguf_files.decoder(folder).write(copy / "model.gguf")
    projector, keys = MMPROJS[name]
    return gguf_files.mmproj(folder, projector, **keys)


@pytest.mark.parametrize("name", MMPROJS)
def test_it_sees_and_hears_as_the_makers_model(name, request, tmp_path):
    written(name, folder := request.getfixturevalue(name), tmp_path).write(tmp_path / "mmproj.gguf")
    media = [image_part(picture(150, 100))]
    if name == "omni":
        media.append(media_part("audio", sound_file(tone(1.5))))
    if name == "kimi_k2":
        media.append(media_part("video", video_file([picture(56, 28, seed) for seed in range(12)], 4)))
    assert_same(folder, tmp_path, *media)


def test_qwen3_vls_mmproj_is_omnis_without_hearing(tmp_path_factory, tmp_path):
    size = {"shortest_edge": 65536, "longest_edge": 16777216}  # as published
    folder = edited(qwen.vl(tmp_path_factory.mktemp("vl")), tmp_path / "makers", "preprocessor_config.json", size=size)
    written("omni", folder, tmp_path).write(tmp_path / "mmproj.gguf")
    assert_same(folder, tmp_path / "model.gguf", image_part(picture(150, 100)))


def test_early_files_name_smolvlms_two_layers_the_wrong_way_round(smolvlm, tmp_path):
    mmproj, swaps = written("smolvlm", smolvlm, tmp_path), [("_up", "_x"), ("_down", "_up"), ("_x", "_down")]
    for old, new in swaps:
        mmproj.tensors = {name.replace(old, new): tensor for name, tensor in mmproj.tensors.items()}
    mmproj.write(tmp_path / "mmproj.gguf")
    assert_same(smolvlm, tmp_path, image_part(picture(40, 40)))
