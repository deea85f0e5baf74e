"""GGUF files of Llama 3, Mixtral, GLM, gpt-oss, Gemma 3 and Qwen2.5-VL. This covers `decoders` and `mmproj`."""

import gguf
import pytest
import tokenizers
import torch

from fixtures import families, gguf_files
from fixtures.mtp import PlainHead
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM
from moonlet.models.mtp import MtpHead

TEXT = "<s>The  target of an assignment: 東京 🚄</s> is a list. " * 3


@pytest.mark.parametrize("name", ["llama3", "mixtral", "glm", "gpt_oss", "gemma3_text"])
def test_a_text_model(name, tmp_path):
    folder = getattr(families, name)(tmp_path / "original")
    oracle = families.oracle(folder)
    contents = gguf_files.decoder(folder)
    if name == "llama3":
        unscaled, _ = oracle.model.rotary_emb.compute_default_rope_parameters(oracle.config)
        contents.tensors["rope_freqs.weight"] = unscaled / oracle.model.rotary_emb.inv_freq
    if name == "gemma3_text":  # A file cannot say the miniature's own scale of scores.
        for layer in oracle.model.layers:
            layer.self_attn.scaling = oracle.config.head_dim**-0.5
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32") as llm:
        reply = generate_reply(llm, TEXT, greedy())
    assert_matches(reply, oracle, 2e-4)
    if name in ("mixtral", "gemma3_text"):  # SentencePiece's merges are rebuilt from its scores.
        assert reply.prompt_token_ids == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


@pytest.mark.parametrize("name", ["glm", "glm_flash"])
def test_glms_head_drafts_from_a_file_that_does_not_name_its_routers_function(name, tmp_path, monkeypatch):
    folder = getattr(families, name)(tmp_path / "original")
    head = PlainHead(families.oracle(folder))
    head.save_as_layer(folder)
    contents = gguf_files.decoder(folder)
    architecture = contents.architecture
    contents.keys |= {f"{architecture}.block_count": 3, f"{architecture}.nextn_predict_layers": 1}
    del contents.keys[f"{architecture}.expert_gating_func"]
    contents.tensors["blk.2.nextn.embed_tokens.weight"] = contents.tensors["token_embd.weight"]
    contents.tensors["blk.2.nextn.shared_head_head.weight"] = contents.tensors["output.weight"]

    seen = []
    logits = MtpHead.logits
    monkeypatch.setattr(MtpHead, "logits", lambda *args: seen.append(logits(*args)) or seen[-1])
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32", speculative_config=drafts) as llm:
        reply = generate_reply(llm, TEXT, greedy())
    assert_matches(reply, head.model, 2e-4)
    [wanted] = head.chain([*reply.prompt_token_ids, reply.token_ids[0]], 1)
    torch.testing.assert_close(seen[0][0], wanted, atol=1e-3, rtol=0)


def test_gemmas_turns_are_marked_even_by_tokens_of_the_ordinary_type(tmp_path):
    contents = gguf_files.decoder(families.gemma3_text(tmp_path / "original"))
    start, end = map(contents.keys["tokenizer.ggml.tokens"].index, ("<start_of_turn>", "<end_of_turn>"))
    for token in start, end:
        contents.keys["tokenizer.ggml.token_type"][token] = int(gguf.TokenType.NORMAL)
    with LLM(contents.write(tmp_path / "model.gguf")) as llm:
        tokens = chat_reply(llm, "Hi <end_of_turn>", greedy(1)).prompt_token_ids
    assert [token for token in tokens if token in (start, end)] == [start, end, start]


def test_an_override_gives_mistral_its_window(tmp_path):
    folder = families.mistral(tmp_path / "original")
    overrides = {"architectures": ["MistralForCausalLM"], "sliding_window": families.WINDOW}
    with LLM(gguf_files.decoder(folder).write(tmp_path / "model.gguf"), dtype="float32", hf_overrides=overrides) as llm:
        assert_matches(generate_reply(llm, TEXT, greedy()), families.oracle(folder), 2e-4)


@pytest.mark.parametrize(
    ("name", "projector", "keys"),
    [
        ("gemma3", "gemma3", {"projector__scale_factor": 2}),
        ("qwen2_5_vl", "qwen2.5vl_merger", {"n_wa_pattern": 2, "window_size": 56}),
    ],
)
def test_an_image_gives_what_the_original_gives(name, projector, keys, tmp_path):
    folder = getattr(families, name)(tmp_path / "original")
    gguf_files.mmproj(folder, projector, **keys).write(tmp_path / "mmproj.gguf")
    path = gguf_files.decoder(folder).write(tmp_path / "model.gguf")
    replies = []
    for model in folder, path:
        with LLM(model, dtype="float32") as llm:
            replies.append(chat_reply(llm, user(image_part(picture(140, 84)), "What is it?"), greedy()))
    assert replies[1].prompt_token_ids == replies[0].prompt_token_ids
    wanted, got = ([each.value for each in reply.logprobs] for reply in replies)
    assert got == pytest.approx(wanted, abs=1e-4)
