"""BERT's network. Positions are learned, attention goes both ways, and each norm follows its residual sum."""

from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Activation, Ops
from moonlet.kernels.transfer import upload
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.vocabulary import Embedding
from moonlet.models.pooling.heads import Dense, dense_modules
from moonlet.models.pooling.spec import PoolingSpec
from moonlet.models.pooling.text_encoder import PackedBatch
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import (
    JsonConfig,
    NonNegativeInt,
    OneOrMoreNames,
    PositiveFloat,
    PositiveInt,
    as_list,
)
from moonlet.weights.loader import Loader, Part


class BertConfig(JsonConfig, kw_only=True):
    architectures: OneOrMoreNames
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: NonNegativeInt = 1  # Only RoBERTa needs it.
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    @property
    def is_roberta(self) -> bool:
        return "Roberta" in as_list(self.architectures)[0]


class _Buffers(NamedTuple):
    """All layers of a batch share these, so that no layer pays for new memory or for making views."""

    qkv: Tensor
    heads: tuple[Tensor, ...]  # the queries, keys and values in `qkv`, each `[tokens, heads, width]`
    neurons: Tensor  # It has the same memory as `qkv`, which attention is done with by then.

    @classmethod
    def of(cls, ops: Ops, config: BertConfig, tokens: int) -> "_Buffers":
        qkv_width = 3 * config.hidden_size
        memory = ops.empty((tokens * max(qkv_width, config.intermediate_size),))
        qkv = memory[: tokens * qkv_width].view(tokens, -1)
        heads = qkv.unflatten(1, (3 * config.num_attention_heads, -1)).chunk(3, dim=1)
        return cls(qkv, heads, memory[: tokens * config.intermediate_size].view(tokens, -1))


class BertLayer:
    def __init__(self, load: Loader, config: BertConfig) -> None:
        hidden = config.hidden_size
        self.ops = load.ops
        self.scale = (hidden // config.num_attention_heads) ** -0.5
        self.activation: Activation = "gelu" if config.hidden_act == "gelu" else "gelu_tanh"
        projections = (Part(f"attention.self.{name}", (hidden, hidden)) for name in ("query", "key", "value"))
        self.qkv = Linear.fuse(load, *projections, bias=True)
        self.output = Linear.load(load, "attention.output.dense", hidden, hidden, bias=True)
        self.attention_norm = Norm.layer(load, "attention.output.LayerNorm", hidden, config.layer_norm_eps)
        self.up = Linear.load(load, "intermediate.dense", config.intermediate_size, hidden, bias=True)
        self.down = Linear.load(load, "output.dense", hidden, config.intermediate_size, bias=True)
        self.mlp_norm = Norm.layer(load, "output.LayerNorm", hidden, config.layer_norm_eps)

    def __call__(self, hidden: Tensor, starts: Tensor, buffers: _Buffers) -> None:
        """Updates float32 `[tokens, hidden]` in place."""
        self.qkv(hidden, out=buffers.qkv)
        q, k, v = buffers.heads
        attended = self.ops.packed_attention(q, k, v, starts, self.scale)
        self.output.add_to(hidden, attended.flatten(1))
        self.attention_norm(hidden, hidden)
        self.down.add_to(hidden, self.up(hidden, self.activation, buffers.neurons))
        self.mlp_norm(hidden, hidden)


class BertEncoder:
    def __init__(self, checkpoint: Checkpoint, load: Loader, spec: PoolingSpec) -> None:
        config = self._config = checkpoint.parse(BertConfig)
        if config.is_decoder:
            raise LoadError(f"{checkpoint.describe('config.json')} has is_decoder, which moonlet does not support.")
        if config.hidden_size % config.num_attention_heads:
            raise LoadError(f"num_attention_heads in {checkpoint.describe('config.json')} must divide hidden_size.")
        self.ops = load.ops
        self.vocabulary = config.vocab_size
        self.hidden_size = hidden = config.hidden_size
        # RoBERTa gives the padding token its own id as a position, and counts the other tokens from the next one.
        self.max_length = config.max_position_embeddings - (config.pad_token_id + 1 if config.is_roberta else 0)
        self.token_bytes = 4 * (8 * hidden + 2 * config.intermediate_size)

        tables = load.at("embeddings")
        self._words = Embedding(tables, "word_embeddings", config.vocab_size, hidden)
        self._positions = Embedding(tables, "position_embeddings", config.max_position_embeddings, hidden)
        self._types = Embedding(tables, "token_type_embeddings", config.type_vocab_size, hidden)
        self._norm = Norm.layer(tables, "LayerNorm", hidden, config.layer_norm_eps)
        self._layers = [BertLayer(load.at(f"encoder.layer.{n}"), config) for n in range(config.num_hidden_layers)]
        self.head = self._load_head(checkpoint, load, spec)
        # These are the heads of pretraining, and a buffer that old releases of transformers saved.
        load.ignore("pooler.", "cls.", "lm_head.", "embeddings.token_type_ids")

    def __call__(self, batch: PackedBatch) -> Tensor:
        device = self.ops.device
        types = np.minimum(batch.token_types, self._config.type_vocab_size - 1)
        hidden = self._words(upload(batch.tokens, device))
        hidden += self._types(upload(types, device))
        hidden += self._positions(upload(self._position_ids(batch), device))
        self._norm(hidden, hidden)
        starts = upload(batch.starts, device)
        buffers = _Buffers.of(self.ops, self._config, len(hidden))
        for layer in self._layers:
            layer(hidden, starts, buffers)
        return hidden

    def _position_ids(self, batch: PackedBatch) -> np.ndarray:
        if not self._config.is_roberta:
            return batch.positions
        pad = self._config.pad_token_id
        is_counted = batch.tokens != pad
        counted_before = np.cumsum(is_counted) - is_counted
        within_sequence = counted_before - np.repeat(counted_before[batch.starts[:-1]], batch.lengths)
        return np.where(is_counted, pad + 1 + within_sequence, pad).astype(np.int32)

    def _load_head(self, checkpoint: Checkpoint, load: Loader, spec: PoolingSpec) -> list[Dense]:
        hidden = self.hidden_size
        if spec.task == "embed":
            return dense_modules(checkpoint, load, spec)
        if spec.task == "token_classify":
            return [Dense.load(load, "classifier", spec.width, hidden)]
        names = (
            ("classifier.dense", "classifier.out_proj") if self._config.is_roberta else ("pooler.dense", "classifier")
        )
        return [
            Dense.load(load, names[0], hidden, hidden, activation="tanh"),
            Dense.load(load, names[1], spec.width, hidden),
        ]
