"""GGUF copies of Qwen3.5 and Qwen3-Next must load the same numbers as the checkpoints that they were made from."""

import json
from dataclasses import replace

import gguf
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from fixtures import gguf_files, hybrids
from fixtures.drafts import widest  # noqa: F401
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM, LoadError
from moonlet.models.qwen.hybrid_prompter import Qwen35Prompter
from moonlet.weights.gguf.variants import variants

OUT = "model.layers.0.linear_attn.out_proj"
SIZE = {"min_pixels": 3136}  # A GGUF file has no limits on images, and gets the published ones.


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    return hybrids.with_mtp_head(hybrids.vl(folder / "plain", experts=True), folder / "drafting")


def test_a_model_with_its_encoder(moe, tmp_path):
    path = hybrids.gguf_decoder(moe).write(tmp_path / "model.gguf")
    gguf_files.mmproj(moe, "qwen3vl_merger", spatial_merge_size=2).write(tmp_path / "mmproj.gguf")
    replies = []
    for model in moe, path:
        with LLM(model, dtype="float32") as llm:
            replies.append(
                chat_reply(llm, user(image_part(picture(256, 128)), "Hi"), greedy(), mm_processor_kwargs=SIZE)
            )
    assert replies[0].token_ids == replies[1].token_ids
    torch.testing.assert_close(*([each.value for each in reply.logprobs] for reply in replies), rtol=0, atol=1e-4)


@pytest.mark.usefixtures("widest")
def test_the_mtp_head_drafts_from_the_models_file_or_from_its_own(moe, tmp_path, monkeypatch):
    contents = hybrids.gguf_decoder(moe)
    model, head = hybrids.split_mtp_head(contents)
    head.write(tmp_path / "apart" / "mtp-model.gguf")
    gguf_files.mmproj(moe, "qwen3vl_merger", spatial_merge_size=2).write(tmp_path / "apart" / "mmproj.gguf")
    wanted = hybrids.mtp_logits(moe, monkeypatch)
    for path in contents.write(tmp_path / "whole" / "model.gguf"), model.write(tmp_path / "apart" / "model.gguf"):
        torch.testing.assert_close(hybrids.mtp_logits(path, monkeypatch), wanted, rtol=0, atol=1e-4)


def test_only_a_head_that_fits_and_is_missing_is_taken(moe, tmp_path):
    contents = hybrids.gguf_decoder(moe)
    model, head = hybrids.split_mtp_head(contents)
    path = model.write(tmp_path / "model-Q8_0.gguf")
    replace(head, keys=head.keys | {"qwen35moe.embedding_length": 128}).write(tmp_path / "mtp-model-F16.gguf")
    replace(head, architecture="qwen35").write(tmp_path / "mtp-model-Q8_0.gguf")
    assert gguf_files.opened(path).weight_files == [path.name]
    head.write(tmp_path / "mtp-another.gguf")
    head.write(tmp_path / "mtp-model-F32.gguf")
    assert gguf_files.opened(path).weight_files == [path.name, "mtp-model-F32.gguf"]
    assert gguf_files.opened(contents.write(path)).weight_files == [path.name]


def test_qwen3_next_whose_heads_stay_in_their_order(tmp_path):
    folder = hybrids.qwen3_next(tmp_path / "original")
    with LLM(hybrids.gguf_decoder(folder).write(tmp_path / "model.gguf"), dtype="float32") as llm:
        reply = generate_reply(llm, list(range(30, 70)), greedy())
    assert_matches(reply, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 1e-4)


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    return hybrids.text(tmp_path_factory.mktemp("wide"), linear_value_head_dim=128)


@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.IQ4_XS, Type.MXFP4], ids=lambda type: type.name)
def test_heads_are_put_back_in_order_through_the_middle_of_a_block(wide_heads, tmp_path, type):
    contents = hybrids.gguf_decoder(wide_heads)
    blocks = gguf_files.random_blocks(type, (64, 768), peaks=(0.03, 0.2))
    contents.tensors["blk.0.ssm_out.weight"] = type, blocks
    stored = gguf_files.opened(contents.write(tmp_path / "model.gguf")).source().matrix(OUT, (64, 768))
    # Two key heads have three value heads each, and the file has heads 0, 3, 1, 4, 2 and 5.
    wanted = torch.from_numpy(gguf.dequantize(blocks, type)).view(64, 6, 128)[:, [0, 2, 4, 1, 3, 5]].flatten(1)
    assert stored.read(slice(3, 40)).float().equal(wanted[3:40])
    assert stored.format.nbytes(64, 768) < 1.12 * blocks.nbytes


def test_metadata_that_do_not_fit_the_heads_are_refused(wide_heads, tmp_path):
    contents = hybrids.gguf_decoder(wide_heads)
    contents.keys["qwen35.ssm.group_count"] = 3
    with pytest.raises(LoadError, match=r"blk\.0\..* the file's metadata call for"):
        gguf_files.opened(contents.write(tmp_path / "model.gguf"))


def test_text_is_split_as_transformers_splits_it(wide_heads, tmp_path):
    tokenizer = gguf_files.opened(hybrids.gguf_decoder(wide_heads).write(tmp_path / "model.gguf")).text(
        "tokenizer.json"
    )
    split = json.loads(tokenizer)["pre_tokenizer"]["pretokenizers"][0]
    assert split["pattern"]["Regex"] == Qwen35Prompter.split_pattern == PRETOKENIZE_REGEX


def test_a_file_that_holds_only_the_mtp_head_is_no_variant():
    assert variants(["m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"]) == {"Q4_K_M": ["m-Q4_K_M.gguf"]}
