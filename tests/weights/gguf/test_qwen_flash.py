"""A GGUF copy of Qwen3.8-Flash-Next must give the numbers of the checkpoint that it was made from."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from fixtures import copies, flash, gguf_files, hybrids
from fixtures.drafts import widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM

SIZE = {"min_pixels": 3136}  # A GGUF file has no limits on images, and gets the published ones.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash")
    return flash.with_mtp_head(flash.vl(folder / "plain"), folder / "drafting")


def quantize(contents, name, type):
    """Puts random blocks in the place of a tensor, and returns their values."""
    torch.manual_seed(0)
    blocks = gguf_files.random_blocks(type, contents.tensors[name].shape, peaks=(0.1, 0.6))
    contents.tensors[name] = type, blocks
    return torch.from_numpy(gguf.dequantize(blocks, type))


def test_a_model_with_its_encoder_and_a_table_in_iq4_nl(model, tmp_path):
    contents = flash.gguf_decoder(model)
    shards = quantize(contents, "per_layer_token_embd.weight", Type.IQ4_NL).chunk(flash.SHARDS)
    table = flash.TABLE.replace("model.", "model.language_model.")
    tensors = copies.tensors_of(model) | {f"{table}.shard_{n}.weight": shard for n, shard in enumerate(shards)}
    gguf_files.mmproj(model, "qwen3vl_merger", spatial_merge_size=2).write(tmp_path / "mmproj.gguf")
    logprobs = []
    for folder in copies.resaved(model, tmp_path / "twin", tensors), contents.write(tmp_path / "model.gguf"):
        with LLM(folder, dtype="float32") as llm:
            reply = chat_reply(llm, user(image_part(picture(256, 128)), "Hi"), greedy(), mm_processor_kwargs=SIZE)
        logprobs.append([each.value for each in reply.logprobs])
    torch.testing.assert_close(*logprobs, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("widest")
def test_the_mtp_head_drafts_from_a_file_of_its_own_in_which_its_projections_are_joined(model, tmp_path, monkeypatch):
    contents = flash.gguf_decoder(model)
    of_embedding, of_hidden = quantize(contents, "blk.4.nextn.eh_proj.weight", Type.Q8_0).chunk(2, dim=1)
    tensors = copies.tensors_of(model) | {"mtp.fc_embedding.weight": of_embedding, "mtp.fc_hidden.weight": of_hidden}
    wanted = hybrids.mtp_logits(copies.resaved(model, tmp_path / "twin", tensors), monkeypatch)
    decoder, head = hybrids.split_mtp_head(contents)
    head.write(tmp_path / "mtp-model.gguf")
    got = hybrids.mtp_logits(decoder.write(tmp_path / "model.gguf"), monkeypatch)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)
