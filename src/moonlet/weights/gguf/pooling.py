"""Rebuilds an embedder or a reranker from a GGUF file, with the files that sentence-transformers would have saved."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from gguf import PoolingType

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.decoders import decoder_of
from moonlet.weights.gguf.encoder_vocabulary import encoder_tokenizer, post_processor
from moonlet.weights.gguf.header import Header
from moonlet.weights.gguf.mmproj import GgufModel
from moonlet.weights.gguf.names import numbered, renamed, views_of
from moonlet.weights.gguf.tensors import GgufTensor, View
from moonlet.weights.gguf.vocabulary import GgufVocabulary

VirtualFiles = dict[str, Callable[[], str]]

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_ENCODER_ARCHITECTURE = re.compile("bert|embed|encoder")
_QWEN3_EMBEDDING = re.compile(r"qwen3[ _-]embedding", re.IGNORECASE)

_BERT_BLOCK = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_BERT_ENDS = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}

# The converter's reranking template has two placeholders, and an instruction that is written out.
_TEMPLATE_SLOT = re.compile(r"(\{query\}|\{document\}|(?<=<Instruct>: )[^\n{]+)")
_TEXT_OF_ROLE = (
    "{% macro text(role) %}{% for m in messages if m.role == role %}{{ m.content }}{% endfor %}{% endmacro %}"
)
_NO_INSTRUCTION = "{% if text('system') %}{{ raise_exception('it has no place for an instruction') }}{% endif %}"


class GgufPoolingModel(NamedTuple):
    model: GgufModel
    files: VirtualFiles


def pooling_model_of(header: Header, name: str) -> GgufPoolingModel | None:
    """Returns None for a model that generates."""
    architecture = str(header.metadata.get("general.architecture"))
    pooling_type = header.metadata.get(f"{architecture}.pooling_type")
    if architecture == "bert":
        return _bert(header, name)
    if architecture == "qwen3" and pooling_type == PoolingType.RANK:
        return _qwen3_reranker(header, name)
    if architecture == "qwen3" and (pooling_type in _MODES or _is_qwen3_embedding(header)):
        return _qwen3_embedder(header, name)
    if pooling_type in (*_MODES, PoolingType.RANK) or _ENCODER_ARCHITECTURE.search(architecture):
        raise LoadError(
            f"{name} is an embedder or a reranker of the architecture {architecture!r}. From GGUF files moonlet runs "
            "only 'bert' (such as MiniLM, BGE, E5 and mxbai-embed-large) and 'qwen3'; see docs/pooling.md."
        )
    return None


def _bert(header: Header, name: str) -> GgufPoolingModel:
    """RoBERTa becomes a BERT here: the converter drops the positions that it skips, and their heads compute alike."""
    keys = header.under("bert.")
    views = views_of(header)
    for matrix in "token_types.weight", "cls.output.weight":
        if matrix in views and len(views[matrix].shape) == 1:  # A single row may be stored as a vector.
            views[matrix] = replace(views[matrix], shape=(1, *views[matrix].shape))
    config: Config = {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "vocab_size": views["token_embd.weight"].shape[0],
        "type_vocab_size": views["token_types.weight"].shape[0],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys["feed_forward_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": keys["attention.head_count"],
        "max_position_embeddings": keys["context_length"],
        "layer_norm_eps": keys["attention.layer_norm_epsilon"],
        "hidden_act": keys.get("hidden_activation", "gelu"),
    }
    files = _json_files({"tokenizer.json": encoder_tokenizer(header.under("tokenizer.ggml."), name)})

    pooling_type = keys.get("pooling_type")
    head = {"cls.weight", "cls.output.weight"}
    if head <= views.keys():
        config["architectures"] = ["BertForSequenceClassification"]
        config["num_labels"] = views["cls.output.weight"].shape[0]
        config["id2label"] = {str(id): label for id, label in enumerate(keys.get("classifier.output_labels", []))}
    elif head & views.keys() or pooling_type == PoolingType.RANK:
        raise LoadError(
            f"{name} lacks a layer of its classifier, so its scores would be wrong. The converter leaves out BERT's "
            "pooler; serve the original checkpoint in its place."
        )
    elif pooling_type in _MODES:
        files |= _embedder_files(pooling_type)
    names = _BERT_ENDS | numbered("blk", "encoder.layer", keys["block_count"], _BERT_BLOCK)
    return GgufPoolingModel(GgufModel(config, renamed(views, names)), files)


def _is_qwen3_embedding(header: Header) -> bool:
    """Its first conversions have no pooling type, and name the chat model's EOS in place of its own."""
    return bool(_QWEN3_EMBEDDING.search(header.metadata.get("general.name", "")))


def _qwen3_embedder(header: Header, name: str) -> GgufPoolingModel:
    if not header.metadata.get("qwen3.attention.causal", True):
        raise LoadError(f"{name} is a Qwen3 that attends in both directions, which moonlet does not support.")
    keys = header.under("tokenizer.ggml.")
    opening = [keys["bos_token_id"]] if keys.get("add_bos_token") else []
    closing = [keys["eos_token_id"]] if keys.get("add_eos_token") else []
    if _is_qwen3_embedding(header):
        closing = [keys["tokens"].index("<|endoftext|>")]
    processor = post_processor(keys["tokens"], [*opening, "A", *closing], ["B", *closing])

    decoder = decoder_of(header, name)
    files = GgufVocabulary(header, name, {"post_processor": processor}).files
    files |= _embedder_files(header.metadata.get("qwen3.pooling_type") or PoolingType.LAST)
    return GgufPoolingModel(GgufModel(decoder.config, decoder.tensors()), files)


def _qwen3_reranker(header: Header, name: str) -> GgufPoolingModel:
    """Of the LM head, the converter keeps only the rows of the two answers."""
    records = dict(header.records)
    answers = View.of(records.pop("cls.output.weight"))
    if header.metadata.get("qwen3.classifier.output_labels") != ["yes", "no"] or answers.shape[0] != 2:
        raise LoadError(f"{name} has other answers than yes and no; serve the original checkpoint in its place.")
    decoder = decoder_of(replace(header, records=records), name)
    config = decoder.config | {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    tensors = decoder.tensors() | {"score.weight": _RowDifference(answers)}
    template = _as_jinja(header.metadata["tokenizer.chat_template.rerank"])
    files = GgufVocabulary(header, name).files | {"additional_chat_templates/reranker.jinja": lambda: template}
    return GgufPoolingModel(GgufModel(config, tensors), files)


class _RowDifference(GgufTensor):
    """A softmax over two logits is the sigmoid of their difference, which one row gives."""

    format = WeightFormat.floats(torch.float32)

    def __init__(self, view: View) -> None:
        self._view = view
        self.shape = 1, *view.shape[1:]

    def matrix(self, rows: slice) -> Matrix:
        both = self._view.read().float()
        return Matrix.of((both[:1] - both[1:])[rows])


def _as_jinja(template: str) -> str:
    """Returns a template for the roles "query" and "document", in which a system message replaces the instruction."""
    source = _TEXT_OF_ROLE
    takes_instruction = False
    for index, piece in enumerate(_TEMPLATE_SLOT.split(template)):  # Text and slots alternate.
        expression = json.dumps(piece, ensure_ascii=False)
        if piece in ("{query}", "{document}"):
            expression = f"text('{piece.strip('{}')}')"
        elif index % 2:
            expression = f"text('system') or {expression}"
            takes_instruction = True
        source += "{{ " + expression + " }}"
    return source if takes_instruction else source + _NO_INSTRUCTION


def _embedder_files(pooling_type: int) -> VirtualFiles:
    """A GGUF file does not say whether its vectors are normalized. llama.cpp and Ollama normalize all."""
    folders = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in folders.items()]
    pooling = {"pooling_mode": _MODES[PoolingType(pooling_type)]}
    return _json_files({"modules.json": modules, "1_Pooling/config.json": pooling})


def _json_files(contents: Mapping[str, object]) -> VirtualFiles:
    return {name: partial(json.dumps, each) for name, each in contents.items()}
