"""The pre-norm transformer decoder that every family assembles from its own attention and MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from moonlet.kernels.interface import CacheShape, move_into
from moonlet.layers.attention import Batch
from moonlet.layers.basic import Norm
from moonlet.layers.rotary import Rotary
from moonlet.layers.vocabulary import Embedding, Head, is_quantized
from moonlet.weights.loader import Loader


class Attention(Protocol):
    """Like an MLP, it adds its result to the residual in place."""

    cache_shape: CacheShape

    def __call__(self, x: Tensor, batch: Batch, cache: Any, residual: Tensor, /) -> None: ...


MLP = Callable[[Tensor, Tensor], None]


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
    aux_layer: int | None = None  # after this many layers, the states of media tokens are kept for a later stage
    deepstack: int = 0  # after each of this many layers, more of the encoder's features are added to media tokens


class Block:
    def __init__(self, load: Loader, config: DecoderConfig, attention: Attention, mlp: MLP) -> None:
        self.ops, self.peers, self.attention = load.ops, load.rank.peers, attention
        self.mlp: MLP = partial(load.rank.engines, mlp) if load.rank.engines else mlp
        self.attention_norm = Norm.rms(load, "input_layernorm", config.hidden, config.eps)
        self.mlp_norm = Norm.rms(load, "post_attention_layernorm", config.hidden, config.eps)

    def __call__(self, hidden: Tensor, batch: Batch, cache: Any, wanted: Tensor | None = None) -> None:
        """If only some rows are `wanted`, the others stop once attention has cached them.

        With several ranks, the last branch is left in the batch's `partial_sums` for the next norm to add.
        """
        sums = batch.partial_sums
        self._add(lambda x, out: self.attention(x, batch, cache, out), self.attention_norm, hidden, sums)
        if wanted is None:
            self._add(self.mlp, self.mlp_norm, hidden, sums)
        elif len(wanted):
            some, own = hidden[wanted], None if sums is None else sums[wanted]
            self._add(self.mlp, self.mlp_norm, some, own)
            hidden[wanted] = some
            if sums is not None and own is not None:
                sums[wanted] = own

    def _add(self, branch: MLP, norm: Norm, hidden: Tensor, sums: Tensor | None) -> None:
        """Only the branch is summed over ranks, so that the residual is never rounded on the way."""
        if self.peers is None or sums is None:
            branch(norm(hidden), hidden)
        else:
            branch(self.ops.add_norm(hidden, sums, norm.weight, norm.eps), sums)
            self.ops.host(partial(self.peers.sum, sums, compressible=True))


class Decoder:
    def __init__(
        self, load: Loader, config: DecoderConfig, layer: Callable[[Loader, int], tuple[Attention, MLP]]
    ) -> None:
        """`layer` builds the two halves of the numbered block, from a loader at that block's names."""
        self.ops, self.rank, self.config, self.cos_sin = load.ops, load.rank, config, config.rotary.on(load.ops)
        self.prefix = load.prefix
        body, shape = load.at(config.body), (config.vocabulary, config.hidden)
        tied = config.tied and not (config.head and load.has(config.head))  # a head that was saved may have been tuned
        if config.head and load.rank.pp_rank:
            load.ignore(config.head)
        if load.rank.pp_rank:
            body.ignore("norm.", f"{config.embedding}.")
        else:
            # The head is the largest matrix, so it is converted first, while there is memory to spare.
            place, name = (body, config.embedding) if tied else (load, config.head)
            if tied and name and not is_quantized(body, name, *shape, tied):
                place = body.copied()
            self.head = Head(place, name, *shape, config.logit_scale) if name else None
            self.norm = Norm.rms(body, "norm", config.hidden, config.eps)
            if config.embedding:
                head = self.head if tied else None
                self.embed = Embedding(body, config.embedding, *shape, config.embedding_scale, head)

        self.layers = load.rank.layers(config.layers)
        self.blocks = []
        for index in range(config.layers):
            block = body.at(f"layers.{index}").in_layer(index - self.layers.start)
            if index in self.layers:
                self.blocks.append(Block(block, config, *layer(block, index)))
            else:
                block.ignore("")

    @property
    def cache_shapes(self) -> list[CacheShape]:
        return [block.attention.cache_shape for block in self.blocks]

    def partial_sums(self, tokens: int) -> Tensor | None:
        if not self.rank.peers:
            return None
        room = self.rank.peers.room(shape := (tokens, self.config.hidden))
        return (self.ops.empty(shape) if room is None else room).zero_()

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        caches: Sequence[Any],
        after: Callable[[int], None] | None = None,
        wanted: Tensor | None = None,
    ) -> None:
        """Take `[tokens, hidden]` through this rank's blocks in place, calling `after` with each layer's number.

        If the final states of only some rows are `wanted`, the others are left unfinished.
        """
        last = self.config.layers - 1 if self.config.aux_layer != self.config.layers else None
        wanted = None if self.rank.engines else wanted  # the other engines count on the same rows in every layer
        for layer, block, cache in zip(self.layers, self.blocks, caches, strict=True):
            block(hidden, batch, cache, wanted if layer == last else None)
            if batch.partial_sums is not None and (after or layer == self.layers[-1]):
                self.ops.host(partial(move_into, hidden, batch.partial_sums))
            if after:
                after(layer)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.head(self.norm(hidden), out) if self.head else self.norm(hidden, out)
