"""GGUF files of Llama 3, Mixtral, GLM, gpt-oss, Gemma 3 and Qwen2.5-VL. This covers `decoders` and `mmproj`."""

import pytest
import tokenizers

from fixtures import families, gguf_files
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM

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
