"""BERT and XLM-RoBERTa against `transformers`."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fixtures.pooling import TEXTS, encoder, run_encoder, write_modules
from moonlet import LLM, PoolingParams

QUERY = "Which name is bound?"


def close(got, wanted):
    assert_close(torch.as_tensor(got), wanted, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["BertModel", "XLMRobertaForMaskedLM"])
def test_embeddings_of_texts_and_of_each_token(tmp_path, architecture):
    model, tokenizer = encoder(tmp_path, architecture)
    texts = [*TEXTS, "a <pad> b [SEP] c"]  # RoBERTa's padding token has a position of its own.
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=50) as llm:
        outputs = zip(texts, llm.embed(texts), llm.encode(texts, pooling_task="token_embed"), strict=True)
        assert llm.get_tokenizer().encode(texts[0]) == tokenizer.encode(texts[0]).ids
    for text, pooled, each_token in outputs:
        states = run_encoder(model.base_model, tokenizer.encode(text))
        assert pooled.prompt_token_ids == tokenizer.encode(text).ids
        close(pooled.outputs.embedding, F.normalize(states.mean(0), dim=0))
        close(each_token.outputs.data, F.normalize(states, dim=1))


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_cross_encoder_cuts_pairs_as_the_tokenizers_library_does(tmp_path, family):
    model, tokenizer = encoder(tmp_path, f"{family}ForSequenceClassification", num_labels=1)
    with LLM(tmp_path, dtype="float32") as llm:
        for limit in 128, 41, 14:
            tokenizer.enable_truncation(limit)
            outputs = llm.score(QUERY, TEXTS, truncate_prompt_tokens=limit)
            for text, output in zip(TEXTS, outputs, strict=True):
                encoding = tokenizer.encode(QUERY, text)
                assert output.prompt_token_ids == encoding.ids
                close([output.outputs.score], run_encoder(model, encoding).sigmoid())


@pytest.mark.parametrize(
    ("head", "changes", "activation"),
    [
        ("Sequence", {}, lambda logits: logits.softmax(-1)),
        ("Sequence", {"problem_type": "multi_label_classification", "hidden_act": "gelu_new"}, torch.sigmoid),
        ("Token", {}, lambda logits: logits.softmax(-1)),
    ],
)
def test_classifiers(tmp_path, head, changes, activation):
    model, tokenizer = encoder(tmp_path, f"BertFor{head}Classification", num_labels=3, **changes)
    logits = run_encoder(model, tokenizer.encode(TEXTS[0]))
    with LLM(tmp_path, dtype="float32") as llm:
        close(llm.encode(TEXTS[0])[0].outputs.data, activation(logits))
        close(llm.encode(TEXTS[0], pooling_params=PoolingParams(use_activation=False))[0].outputs.data, logits)


def test_every_pooling_mode_with_a_dense_layer_and_a_prompt_that_is_not_pooled(tmp_path):
    model, tokenizer = encoder(tmp_path)
    modes = ["max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    dense = {"in_features": 5 * 48, "out_features": 20, "activation_function": "torch.nn.modules.activation.Tanh"}
    pooling = {"pooling_mode": modes, "include_prompt": False}
    write_modules(tmp_path, ("Pooling", pooling), ("Dense", dense), prompts={"a": "a b: "}, default_prompt_name="a")
    weight = torch.randn(20, 5 * 48) / 40
    bias = torch.randn(20)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense" / "model.safetensors")
    with LLM(tmp_path, dtype="float32") as llm:
        outputs = llm.embed(TEXTS)
    for text, output in zip(TEXTS, outputs, strict=True):
        states = run_encoder(model, tokenizer.encode(f"a b: {text}"))[4:]  # without [CLS] and the prompt's three
        weights = torch.arange(5, 5 + len(states))[:, None]
        means = states.mean(0), states.sum(0) / len(states) ** 0.5, (states * weights).sum(0) / weights.sum()
        close(output.outputs.embedding, torch.tanh(weight @ torch.cat((states.amax(0), *means, states[-1])) + bias))


def test_an_old_checkpoint_with_gamma_and_beta_and_only_a_word_list(tmp_path):
    model, tokenizer = encoder(tmp_path, "BertForPreTraining")
    write_modules(tmp_path, ("Pooling", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}))
    tensors = load_file(tmp_path / "model.safetensors")
    old_names = [name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in tensors]
    save_file(dict(zip(old_names, map(torch.clone, tensors.values()), strict=True)), tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").unlink()
    words = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(words).encode("utf-8-sig"))
    with LLM(tmp_path, dtype="float32") as llm:
        close(llm.embed(TEXTS[0])[0].outputs.embedding, run_encoder(model.bert, tokenizer.encode(TEXTS[0]))[0])


def test_the_default_precision_is_close_and_the_same_bits_in_any_batch(tmp_path):
    model, tokenizer = encoder(tmp_path)
    with LLM(tmp_path) as llm:
        together = [output.outputs.embedding for output in llm.embed(TEXTS * 3)]
        alone = [llm.embed(text)[0].outputs.embedding for text in TEXTS]
    assert together == alone * 3
    for text, embedding in zip(TEXTS, alone, strict=True):
        wanted = run_encoder(model, tokenizer.encode(text)).mean(0)
        assert F.cosine_similarity(torch.tensor(embedding), wanted, dim=0) > 0.9999
