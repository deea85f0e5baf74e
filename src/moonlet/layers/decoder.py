"""The pre-norm transformer decoder that every family assembles from its own attention and MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moonlet.cache.spec import CacheSpec, LayerSpec, PagedSpec
from moonlet.distributed.rank import Rank
from moonlet.kernels.interface import Ops, move_into
from moonlet.layers.batch import ForwardBatch
from moonlet.layers.residual import PreNorm, Residual, ResidualConnection
from moonlet.layers.rotary import Rotary
from moonlet.layers.vocabulary import Embedding, Head, is_quantized
from moonlet.weights.loader import Loader


class Attention(Protocol):
    """A mixer. It declares what it keeps between steps, and adds its result to the residual in place."""

    @property
    def cache_spec(self) -> LayerSpec: ...

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor, /) -> None: ...


MLP = Callable[[Tensor, Tensor], None]
Embed = Callable[[Tensor, Tensor], None]  # as `Decoder.embed_rows`


class MtpNames(NamedTuple):
    """Where a checkpoint keeps the tensors of its multi-token prediction head."""

    block: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str

    @classmethod
    def as_layer(cls, layer: str) -> "MtpNames":
        """DeepSeek and GLM store the head as one more layer."""
        return cls(layer, f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", f"{layer}.shared_head.norm")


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
    mtp: MtpNames | None = None  # the head's block is built as the layer after the last
    norm_offset: float = 0.0  # added to the stored gains of the norms
    post_norms: bool = False  # each branch's result is normalized too, before it joins the residual
    window_rotary: Rotary | None = None  # takes the place of `rotary` in the layers that have a sliding window
    bidirectional_media: bool = False  # the tokens of one image all see each other

    @property
    def logits_width(self) -> int:
        return self.vocabulary if self.head else self.hidden


class LayerStack(Protocol):
    """What the model runner needs of a decoder or of a draft model."""

    ops: Ops
    rank: Rank
    rotary: Rotary
    cos_sin: Callable[[Tensor], Tensor]
    row_width: int
    branch_width: int  # of what a branch adds, which is what tensor-parallel ranks sum

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def forward(self, hidden: Tensor, batch: ForwardBatch, caches: Sequence[Any]) -> None:
        """Takes `[rows, row_width]` through this rank's layers in place. `caches` has one for each cache spec."""


class Block:
    def __init__(
        self, load: Loader, attention: Attention, mlp: MLP, connections: tuple[ResidualConnection, ResidualConnection]
    ) -> None:
        self.attention = attention
        self.mlp: MLP = partial(load.rank.engines, mlp) if load.rank.engines else mlp
        self.around_attention, self.around_mlp = connections

    def __call__(self, hidden: Tensor, batch: ForwardBatch, cache: Any, output_rows: Tensor | None = None) -> None:
        """With `output_rows`, the other rows stop once attention has cached them.

        If the batch has `partial_sums`, the last branch may be left there for the next connection to add.
        """
        sums = batch.partial_sums
        self.around_attention(lambda x, out: self.attention(x, batch, cache, out), hidden, sums)
        if output_rows is None:
            self.around_mlp(self.mlp, hidden, sums)
        elif len(output_rows):
            own_hidden = hidden[output_rows]
            own_sums = None if sums is None else sums[output_rows]
            self.around_mlp(self.mlp, own_hidden, own_sums)
            hidden[output_rows] = own_hidden
            if sums is not None and own_sums is not None:
                sums[output_rows] = own_sums


class Decoder:
    def __init__(
        self,
        load: Loader,
        config: DecoderConfig,
        layer: Callable[[Loader, int], tuple[Attention, MLP]],
        residual: Residual | None = None,
    ) -> None:
        """`layer` builds the two halves of the numbered block, from a loader at that block's names."""
        self.ops = load.ops
        self.rank = load.rank
        self.config = config
        self.rotary = config.rotary
        self.cos_sin = config.rotary.on(load.ops)
        self._window_cos_sin = config.window_rotary.on(load.ops) if config.window_rotary else None
        self.residual = residual or PreNorm(config.hidden, config.eps, config.norm_offset, config.post_norms)
        self.row_width = self.residual.row_width
        self.branch_width = config.hidden
        self.prefix = load.prefix
        self.adapters = load.adapters
        self.routing_log = load.routing_log
        self._layer = layer

        # The first stage of a pipeline holds both ends of the model.
        body = load.at(config.body)
        if load.rank.pp_rank == 0:
            self._load_ends(load, body)
        else:
            body.ignore(*self.residual.final_names, f"{config.embedding}.")
            if config.head:
                load.ignore(config.head)

        self.layers = load.rank.layers(config.layers)
        self.blocks = []
        for index in range(config.layers):
            block = body.at(f"layers.{index}").in_layer(index - self.layers.start)
            if index in self.layers:
                self.blocks.append(self.build_block(block, index))
            else:
                block.ignore("")

    def build_block(self, load: Loader, index: int) -> Block:
        return Block(load, *self._layer(load, index), self.residual.connections(load, index))

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [block.attention.cache_spec for block in self.blocks]

    def embed_rows(self, tokens: Tensor, rows: Tensor) -> None:
        """Writes the tokens' embeddings to the start of `[rows, row_width]`."""
        if self.row_width == self.branch_width:
            self.embed(tokens, rows)
        else:  # Ranks can sum only a contiguous tensor.
            self.ops.host(partial(Tensor.copy_, rows[:, : self.branch_width], self.embed(tokens)))

    def forward(self, hidden: Tensor, batch: ForwardBatch, caches: Sequence[Any]) -> None:
        """Takes `[rows, row_width]` through this rank's blocks in place."""
        batch = window_batch = self.completed(batch)
        if self._window_cos_sin:
            window_batch = replace(batch, cos_sin=self._window_cos_sin(batch.positions))
        num_deepstack = 0 if batch.deepstack is None else batch.deepstack.shape[1]
        # The last MLP skips the rows that nobody reads. Shared experts, adapters and the routing log count on all rows.
        needs_all_rows = self.rank.engines or self.adapters or self.routing_log
        may_skip_rows = not needs_all_rows and self.config.layers not in batch.captured_layers
        if self.rank.pp_rank == 0:
            self._capture(0, hidden, batch)
        for layer, block, cache in zip(self.layers, self.blocks, caches, strict=True):
            skips_rows = may_skip_rows and layer == self.config.layers - 1
            spec = block.attention.cache_spec
            has_window = isinstance(spec, PagedSpec) and spec.window
            layer_batch = (window_batch if has_window else batch).of_layer(layer - self.layers.start)
            block(hidden, layer_batch, cache, batch.output_rows if skips_rows else None)
            is_read = layer == self.layers[-1] or layer + 1 in batch.captured_layers or layer < num_deepstack
            if is_read and batch.partial_sums is not None:
                self.ops.host(partial(move_into, hidden[:, : self.branch_width], batch.partial_sums))
            self._capture(layer + 1, hidden, batch)
            if batch.deepstack is not None and layer < num_deepstack:
                self.ops.host(partial(_add_to_rows, hidden, batch.media_rows, batch.deepstack[:, layer]))

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Under int4 these are estimates, except around the likeliest tokens. `Head` says why."""
        return self.head(self.norm(hidden), out) if self.head else self.norm(hidden, out)

    def exact_logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        return self.head(self.norm(hidden), exact=True)

    def completed(self, batch: ForwardBatch) -> ForwardBatch:
        """Adds what only some models need to a batch."""
        if self.config.bidirectional_media:
            batch = batch.with_bidirectional_media()
        if self.residual.needs_whole_branches and batch.partial_sums is None:
            sums = self.ops.empty((len(batch.positions), self.branch_width))
            self.ops.host(partial(Tensor.zero_, sums))
            batch = replace(batch, partial_sums=sums)
        return batch

    def _capture(self, layer: int, hidden: Tensor, batch: ForwardBatch) -> None:
        for index, captured in enumerate(batch.captured_layers):
            if captured == layer:
                self.ops.host(partial(Tensor.copy_, batch.aux_hidden_states[:, index], hidden))

    def _load_ends(self, load: Loader, body: Loader) -> None:
        config = self.config
        shape = config.vocabulary, config.hidden
        # A head that was saved beside a tied embedding may have been tuned apart from it.
        tied = config.tied and config.head is not None and not load.has(config.head)
        head_load = body if tied else load
        head_name = config.embedding if tied else config.head
        if tied and head_name and not is_quantized(body, head_name, *shape, tied):
            head_load = body.as_duplicate()
        # The head is the largest matrix, so it is converted first, while there is memory to spare.
        self.head = Head(head_load, head_name, *shape, config.logit_scale) if head_name else None
        self.norm = self.residual.final_norm(body)
        if config.embedding:
            self.embed = Embedding(body, config.embedding, *shape, config.embedding_scale, self.head if tied else None)


def _add_to_rows(hidden: Tensor, rows: Tensor | None, features: Tensor) -> None:
    if rows is None:
        hidden += features
    else:
        hidden[rows] += features
