"""Qwen3.8-Flash-Next against `transformers`. This covers its layers in `layers/`, its config and its MTP head."""

import os
from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers.modeling_layers import MtpLayerHC
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from fixtures import adapters, copies, flash, hybrids
from fixtures.dimensions import FLASH_NEXT, written
from fixtures.drafts import NO_DRAFTS, widest  # noqa: F401
from fixtures.miniatures import edited
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, media_part, picture, user, video_file
from moonlet import LLM, LoadError
from moonlet.common.errors import EngineError
from moonlet.entrypoints.cli.main import main

# It is four times the indexer's budget, and has the token at which n-grams start afresh: alone, twice, and at its end.
PROMPT = [
    *range(30, 60),
    flash.BOUNDARY,
    *range(60, 75),
    flash.BOUNDARY,
    flash.BOUNDARY,
    *range(75, 90),
    flash.BOUNDARY,
]


def reply(folder, **settings):
    with LLM(folder, **{"dtype": "float32"} | settings) as llm:
        return generate_reply(llm, PROMPT, greedy())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return flash.text(tmp_path_factory.mktemp("flash"))


@pytest.fixture(scope="module")
def drafting(model, tmp_path_factory):
    return flash.with_mtp_head(model, tmp_path_factory.mktemp("drafting"))


@pytest.mark.parametrize(("kernels", "chunk"), [("auto", 3), ("torch", 18)])
def test_a_prompt_in_chunks_that_cut_groups_and_ngrams_apart(model, monkeypatch, kernels, chunk):
    answer = reply(model, max_num_batched_tokens=chunk, max_num_seqs=2, kernels=kernels)
    assert_matches(answer, flash.oracle(model, monkeypatch), 1e-4)


def test_neither_the_chunks_nor_a_prefix_hit_change_a_bit_in_int4(model):
    answers = [reply(model, dtype="auto", quantization="int4", max_num_batched_tokens=7)]
    with LLM(model, quantization="int4") as llm:
        answers += [generate_reply(llm, PROMPT, greedy()) for _ in range(2)]
        assert llm.generate([PROMPT], greedy(1))[0].num_cached_tokens == len(PROMPT) - 1
    assert len({tuple(each.value for each in answer.logprobs) for answer in answers}) == 1


def test_an_image_and_a_video(tmp_path, monkeypatch):
    photo = picture(101, 70)
    frames = [picture(96, 64, n) for n in range(4)]
    parts = image_part(photo), "and", media_part("video", video_file(frames, 2))
    with LLM(flash.vl(tmp_path), dtype="float32", max_num_batched_tokens=7) as llm:
        answer = chat_reply(llm, user(*parts), greedy())
    oracle = flash.oracle(tmp_path, monkeypatch, transformers.AutoModelForImageTextToText)
    assert_matches(answer, oracle, 5e-4, **hybrids.media_inputs(answer, photo, frames))


@contextmanager
def unreadable(folder):
    """The files seem to have been written to, which fails a read in any process."""
    times = {path: path.stat().st_mtime_ns for path in folder.glob("*.safetensors")}
    for path in times:
        os.utime(path, ns=(0, 0))
    try:
        yield
    finally:
        for path, time in times.items():
            os.utime(path, ns=(time, time))


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_that_draft_outlive_a_failed_read(drafting, model, monkeypatch, split):
    """Only a first stage reads the table. Nothing that the failed step has computed may stay in the cache."""
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    with LLM(drafting, dtype="float32", speculative_config=drafts, max_num_batched_tokens=32, **{split: 2}) as llm:
        with unreadable(drafting), pytest.raises(EngineError, match="was changed"):
            llm.generate([PROMPT], greedy())
        answer = generate_reply(llm, PROMPT, greedy())
    assert_matches(answer, flash.oracle(model, monkeypatch), 1e-4)


def test_the_table_outlives_a_failed_read_and_a_sleep_and_an_update_replaces_it(model, tmp_path, monkeypatch):
    tensors = copies.tensors_of(model)
    new_table = {name: tensor.flip(0) for name, tensor in tensors.items() if name.startswith(flash.TABLE)}
    updated = copies.resaved(model, tmp_path, tensors | new_table)
    with LLM(model, dtype="float32") as llm:
        with unreadable(model), pytest.raises(EngineError, match="was changed"):
            llm.generate([PROMPT], greedy())
        llm.sleep()
        llm.wake_up()
        assert_matches(generate_reply(llm, PROMPT, greedy()), flash.oracle(model, monkeypatch), 1e-4)
        llm.update_weights(updated)
        with unreadable(model):
            answer = generate_reply(llm, PROMPT, greedy())
    assert_matches(answer, flash.oracle(updated, monkeypatch), 1e-4)


def mtp_oracle(target, tensors):
    """The layer has the name of the model's own attention layer, by which `transformers` finds its type."""
    classes = modeling.Qwen4ExpTextDecoderLayer, modeling.Qwen4ExpTextRMSNorm, modeling.Qwen4ExpTextGatedResidual
    head = MtpLayerHC(target.config, *classes, layer_idx=2)
    head.hnorm.group_size = None  # as in vLLM and SGLang
    head.mtp_block.load_state_dict(target.layers[2].state_dict())
    for name, own in ("enorm", "pre_fc_norm_embedding"), ("hnorm", "pre_fc_norm_hidden"):
        getattr(head, name).weight.data = tensors[f"mtp.{own}.weight"].float()
    for name, own in ("e_proj", "fc_embedding"), ("h_proj", "fc_hidden"):
        getattr(head, name).weight.data = tensors[f"mtp.{own}.weight"].float()
    mixer = {name: tensors[f"mtp.hyper_connection_mixer.{name}"] for name in head.hyper_connection_mixer.state_dict()}
    head.hyper_connection_mixer.load_state_dict(mixer)
    return head


@pytest.mark.usefixtures("widest")
def test_the_mtp_head_gives_the_logits_of_transformers_layer_for_two_guesses(drafting, model, tmp_path, monkeypatch):
    tensors = copies.tensors_of(drafting)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.layers.0.")}
    layer = {
        name.replace("model.layers.2.", "mtp.layers.0."): tensors[name] for name in tensors if ".layers.2." in name
    }
    got = hybrids.mtp_logits(copies.resaved(drafting, tmp_path, tensors | layer), monkeypatch)

    oracle = flash.oracle(model, monkeypatch)
    body = oracle.model
    head = mtp_oracle(body, tensors)
    seen = {}
    body.layers[2].register_forward_pre_hook(lambda _, args, kwargs: seen.update(layer=kwargs), with_kwargs=True)
    body.hyper_connection_mixer.register_forward_pre_hook(lambda _, args: seen.update(target=args[0]))
    head.hyper_connection_mixer.register_forward_pre_hook(lambda _, args: seen.update(draft=args[0]))
    tokens = torch.arange(30, 70)[None]
    with torch.no_grad():
        guess = oracle(tokens, use_cache=False).logits[:, -1].argmax(1)
        states = seen["target"]
        for depth in range(2):
            oracle(tokens, use_cache=False)  # This makes the angles and the mask for so many tokens.
            tokens = torch.cat((tokens, guess[:, None]), dim=1)
            arguments = seen["layer"]["position_embeddings"], seen["layer"]["attention_mask"], None, None
            logits = oracle.lm_head(head(body.embed_tokens(tokens[:, 1:]), states, *arguments))[:, -1]
            torch.testing.assert_close(got[depth], logits[0], rtol=0, atol=1e-4)
            guess = logits.argmax(1)
            states = torch.cat((states, seen["draft"][:, -1:]), dim=1)


@pytest.mark.parametrize("kind", ["bytes deepseek", "fp4 modelopt"])
def test_a_quantized_copy_is_exactly_its_weights(model, tmp_path, monkeypatch, kind):
    copy, twin = copies.quantized(model, tmp_path, copies.FORMATS[kind])
    assert_matches(reply(copy), flash.oracle(twin, monkeypatch), 1e-4)


def test_an_adapter_on_the_new_layers(model, tmp_path, monkeypatch):
    modules = ["q_proj", "index_qk_proj", "key_proj", "value_proj", "block_inject_weight"]
    modules += [f"mlp_hyper_connection.input_mix_weight_{name}" for name in ("down", "up")]
    adapted = adapters.adapted(flash.oracle(model, monkeypatch), tmp_path, target_modules=modules)
    with LLM(model, dtype="float32", enable_lora=True) as llm:
        [output] = llm.generate(PROMPT, greedy(), lora_request=adapters.lora_request(tmp_path))
    assert_matches(output.outputs[0].reply, adapted, 2e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_compress_ratio": 3}, "group 3 tokens"),
        ({"indexer_budget": 18}, "budget of 18"),
        ({"indexer_head_dim": 8}, "16 values rotated"),
        ({"ple_layer_ids": [5]}, "ple_layer_ids"),
        ({"ple_conv_kernel_size": 7}, "over 19 n-grams"),
        ({"heads_per_ngram": 3}, "128 values in 6 heads"),
        ({"eos_token_id": []}, "eos_token_id"),
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(model, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        LLM(edited(model, tmp_path, **changes))


def test_a_pipeline_whose_first_stage_ends_before_the_table_is_refused(model):
    with pytest.raises(LoadError, match="--pipeline-parallel-size can be at most 2"):
        LLM(model, pipeline_parallel_size=3)


def test_a_table_that_lacks_its_last_shard_is_refused(model, tmp_path):
    tensors = copies.tensors_of(model)
    del tensors[f"{flash.TABLE}.shard_{flash.SHARDS - 1}.weight"]
    with pytest.raises(LoadError, match="384 rows, and the checkpoint's heads do not fit"):
        LLM(copies.resaved(model, tmp_path, tensors))


def test_the_plan_counts_the_table_as_disk_and_not_as_memory(tmp_path, capsys):
    """The table has 320 million rows of 160 values in 16 bits, and is larger than the machine."""
    main(["plan", written(FLASH_NEXT, tmp_path), "--memory", "16GiB", "--quantization", "int4"])
    printed = capsys.readouterr().out
    assert "A table of 102.4 GB takes no memory" in printed
    assert "experts are read from disk" in printed
