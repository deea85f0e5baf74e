"""The pre-norm transformer decoder that every family assembles from its own attention and MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from moonlet.kernels.interface import CacheShape
from moonlet.layers.attention import Batch
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.rotary import Rotary
from moonlet.weights.loader import Loader


class Attention(Protocol):
    """Like an MLP, it adds its result to the residual in place."""

    cache_shape: CacheShape

    def __call__(self, x: Tensor, batch: Batch, cache: Any, residual: Tensor, /) -> None: ...


Mlp = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    layers: int
    eps: float
    context_length: int
    rotary: Rotary
    tied: bool = False  # the head is the embedding table
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    body: str = "model"  # where the tensors are
    embedding: str | None = "embed_tokens"
    head: str | None = "lm_head"  # without one, the "logits" are the final states, normalized
    tap: int | None = None  # after this many layers, the states of media tokens are kept for a later stage


class Block:
    def __init__(self, load: Loader, config: DecoderConfig, attention: Attention, mlp: Mlp) -> None:
        self.rank, self.attention, self.mlp = load.rank, attention, mlp
        self.attention_norm = Norm.rms(load, "input_layernorm", config.hidden, config.eps)
        self.mlp_norm = Norm.rms(load, "post_attention_layernorm", config.hidden, config.eps)

    def __call__(self, hidden: Tensor, batch: Batch, cache: Any) -> None:
        self.rank.add_up(partial(self.attention, self.attention_norm(hidden), batch, cache), hidden)
        self.rank.add_up(partial(self.mlp, self.mlp_norm(hidden)), hidden)


class Decoder:
    def __init__(
        self, load: Loader, config: DecoderConfig, layer: Callable[[Loader, int], tuple[Attention, Mlp]]
    ) -> None:
        """`layer` builds the two halves of the numbered block, from a loader at that block's names."""
        self.ops, self.config = load.ops, config
        body = load.at(config.body)
        shape, table = (config.vocabulary, config.hidden), config.embedding
        self.embedding = body.table(f"{table}.weight", *shape) if table else torch.empty(0)
        head = config.head
        if head and config.tied:
            load.ignore(head)
            head = f"{config.body}.{table}"
        # The head's errors land on the logits directly, with no later layer to average them out.
        # It is the largest matrix, so it is converted first, while there is memory to spare.
        self.head = Linear.load(load.at_least_int8(), head, *shape) if head else None

        self.layers = load.rank.layers(config.layers)
        self.blocks = []
        for index in range(config.layers):
            block = body.at(f"layers.{index}")
            block.ignore("self_attn.rotary_emb.")  # frequencies that some exporters left behind
            if index in self.layers:
                self.blocks.append(Block(block, config, *layer(block, index)))
            else:
                block.ignore("")

        self.norm = Norm.rms(body, "norm", config.hidden, config.eps)

    @property
    def cache_shapes(self) -> list[CacheShape]:
        return [block.attention.cache_shape for block in self.blocks]

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens).float().mul_(self.config.embedding_scale)

    def forward(
        self, hidden: Tensor, batch: Batch, caches: Sequence[Any], after: Callable[[int], None] | None = None
    ) -> None:
        """Take `[tokens, hidden]` through this rank's blocks in place, calling `after` with each layer's number."""
        for layer, block, cache in zip(self.layers, self.blocks, caches, strict=True):
            block(hidden, batch, cache)
            if after:
                after(layer)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        if self.head is None:
            return self.norm(hidden, out)
        return self.ops.linear(self.norm(hidden), self.head.weight, scale=self.config.logit_scale, out=out)
