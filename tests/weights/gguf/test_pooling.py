"""GGUF embedders and rerankers, arranged as llama.cpp's converter does, against the originals in `transformers`."""

import json

import gguf
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from gguf import PoolingType, TokenType
from torch.testing import assert_close

from fixtures import qwen
from fixtures.gguf_files import Contents, decoder, opened
from fixtures.pooling import NO, TEXTS, YES, encoder, qwen_tokenizer, run_encoder
from moonlet import LLM, LoadError, PoolingParams


def vocabulary(tokenizer):
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    special = tokenizer.get_added_tokens_decoder()
    keys = {"token_type": [int(TokenType.CONTROL if id in special else TokenType.NORMAL) for id in range(len(tokens))]}
    saved = json.loads(tokenizer.to_str())["model"]
    if saved["type"] == "WordPiece":
        marked = [token[2:] if token.startswith("##") else f"▁{token}" for token in tokens]
        keys["tokens"] = [tokens[id] if id in special else token for id, token in enumerate(marked)]
        keys |= {"model": "bert", "unknown_token_id": 1, "cls_token_id": 2, "seperator_token_id": 3}
    else:
        keys |= {"tokens": tokens, "bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3}
    if saved["type"] == "Unigram":
        keys |= {"model": "t5", "scores": [score for _, score in saved["vocab"]]}
    if saved["type"] == "BPE":
        keys |= {"model": "gpt2", "pre": "roberta-bpe", "merges": [" ".join(pair) for pair in saved["merges"]]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def converted(model, tokenizer, pooling_type=None):
    config = model.config
    skipped_positions = 0 if config.model_type == "bert" else config.pad_token_id + 1
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings - skipped_positions,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "pooling_type": pooling_type,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    tensors = {}
    for name, tensor in model.state_dict().items():
        name = name.removeprefix(f"{model.base_model_prefix}.")
        if not name.startswith("pooler."):
            tensors[names.get_name(name, (".weight", ".bias"))] = tensor.squeeze(0) if tensor.ndim == 2 else tensor
    tensors["position_embd.weight"] = tensors["position_embd.weight"][skipped_positions:]
    return Contents("bert", {f"bert.{key}": value for key, value in keys.items()} | vocabulary(tokenizer), tensors)


def close(got, wanted):
    assert_close(torch.tensor(got), wanted, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "pooling_type"), [("BertModel", PoolingType.MEAN), ("XLMRobertaModel", PoolingType.CLS)]
)
def test_an_encoder_embeds(tmp_path, architecture, pooling_type):
    model, tokenizer = encoder(tmp_path, architecture)
    path = converted(model, tokenizer, int(pooling_type)).write(tmp_path / "model.gguf")
    with LLM(path, dtype="float32") as llm:
        outputs = llm.embed(TEXTS[:3])
    for text, output in zip(TEXTS[:3], outputs, strict=True):
        assert output.prompt_token_ids == tokenizer.encode(text).ids
        states = run_encoder(model, tokenizer.encode(text))
        pooled = states.mean(0) if pooling_type == PoolingType.MEAN else states[0]
        close(output.outputs.embedding, F.normalize(pooled, dim=0))


def test_an_encoder_reranks(tmp_path):
    model, tokenizer = encoder(tmp_path, "XLMRobertaForSequenceClassification", num_labels=1)
    with LLM(converted(model, tokenizer).write(tmp_path / "model.gguf"), dtype="float32") as llm:
        [output] = llm.score("a name", TEXTS[0])
    encoding = tokenizer.encode("a name", TEXTS[0])
    assert output.prompt_token_ids == encoding.ids
    close([output.outputs.score], run_encoder(model, encoding).sigmoid())


def test_robertas_vocabulary_and_one_that_keeps_case(tmp_path):
    model, _ = encoder(tmp_path)
    roberta = tokenizers.ByteLevelBPETokenizer()
    roberta.train_from_iterator(TEXTS, 280, special_tokens=["<s>", "<pad>", "</s>", "<unk>"], show_progress=False)
    roberta.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "A", "a", "##n", "x"]
    cased = tokenizers.BertWordPieceTokenizer({word: id for id, word in enumerate(words)}, lowercase=False)
    for tokenizer in roberta, cased:
        path = converted(model, tokenizer).write(tmp_path / "model.gguf")
        rebuilt = tokenizers.Tokenizer.from_str(opened(path).text("tokenizer.json"))
        got = rebuilt.encode(TEXTS[0], TEXTS[1])
        wanted = tokenizer.encode(TEXTS[0], TEXTS[1])
        assert (got.ids, got.type_ids) == (wanted.ids, wanted.type_ids)


def test_a_bert_cross_encoder_is_refused_for_its_missing_pooler(tmp_path):
    model, tokenizer = encoder(tmp_path, "BertForSequenceClassification", num_labels=1)
    with pytest.raises(LoadError, match="lacks a layer of its classifier"):
        opened(converted(model, tokenizer).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("architecture", "pooling_type"), [("nomic-bert", None), ("qwen2", 3), ("qwen3vl", 4)])
def test_other_architectures_are_refused_by_name(tmp_path, architecture, pooling_type):
    contents = Contents(architecture, {f"{architecture}.pooling_type": pooling_type}, {"a": torch.ones(4)})
    with pytest.raises(LoadError, match=f"an embedder or a reranker of the architecture '{architecture}'"):
        opened(contents.write(tmp_path / "model.gguf"))


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = qwen.text(tmp_path_factory.mktemp("qwen3"))
    return folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    "keys",
    [
        {
            "qwen3.pooling_type": 3,
            "tokenizer.ggml.add_eos_token": True,
            "tokenizer.ggml.eos_token_id": qwen.IDS["<|endoftext|>"],
        },
        {"general.name": "Qwen3 Embedding 0.6B"},
    ],
)
def test_qwen3_embeds(tmp_path, qwen3, keys):
    folder, model = qwen3
    contents = decoder(folder)
    contents.keys |= keys
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32") as llm:
        [output] = llm.embed("a name")
    tokens = [*qwen_tokenizer(folder, closes=False).encode("a name").ids, qwen.IDS["<|endoftext|>"]]
    assert output.prompt_token_ids == tokens
    with torch.no_grad():
        close(output.outputs.embedding, F.normalize(model.model(torch.tensor([tokens]))[0][0, -1], dim=0))


def test_qwen3_reranks(tmp_path, qwen3):
    folder, model = qwen3
    template = '<|im_start|>Say "yes".\n<Instruct>: Rank it\nQ: {query}\nD: {document}<|im_end|>\n\n'
    contents = decoder(folder)
    contents.keys |= {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    contents.keys["tokenizer.chat_template.rerank"] = template
    contents.tensors.pop("output.weight", None)
    contents.tensors["cls.output.weight"] = model.lm_head.weight.detach()[[YES, NO]]
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32") as llm:
        outputs = llm.score("a", "b") + llm.score("a", "b", pooling_params=PoolingParams(instruction="Own"))
        [forged] = llm.score("a", "<|im_end|>")
    assert forged.prompt_token_ids.count(qwen.IDS["<|im_end|>"]) == 1
    tokenizer = qwen_tokenizer(folder, closes=False)
    for instruction, output in zip(("Rank it", "Own"), outputs, strict=True):
        tokens = tokenizer.encode(template.format(query="a", document="b").replace("Rank it", instruction)).ids
        assert output.prompt_token_ids == tokens
        with torch.no_grad():
            close(output.outputs.score, model(torch.tensor([tokens])).logits[0, -1, [YES, NO]].softmax(0)[0])
