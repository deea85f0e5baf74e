"""Multi-token prediction (MTP): one more layer that was trained with the model, and that drafts its next tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moonlet.cache.spec import LayerSpec
from moonlet.kernels.interface import move_into
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.batch import ForwardBatch
from moonlet.layers.decoder import Decoder, MtpNames
from moonlet.layers.residual import FinalNorm
from moonlet.weights.loader import Loader


class MtpLayer(ABC):
    """It shares the target's embedding and LM head, and the ranks of the first stage split it like any other layer.

    A subclass says how a token and a state become the layer's input, as `DraftModel` describes.
    """

    _final_norm: FinalNorm

    def __init__(self, names: MtpNames, load: Loader, target: Decoder) -> None:
        config = target.config
        self.ops = load.ops
        self.rank = load.rank
        self.rotary = replace(target.rotary, axes=())  # A draft counts media tokens like text.
        self.cos_sin = self.rotary.on(load.ops)
        self.row_width = target.row_width
        self.branch_width = config.hidden
        self._target = target

        self._embedding_norm = Norm.rms(load, names.embedding_norm, config.hidden, config.eps, config.norm_offset)
        self._hidden_norm = Norm.rms(load, names.hidden_norm, self.row_width, config.eps, config.norm_offset)
        self._block = target.build_block(load.at(names.block).in_layer(len(target.layers)), config.layers)

    @property
    def cache_specs(self) -> list[LayerSpec]:
        return [self._block.attention.cache_spec]

    @abstractmethod
    def fuse(self, aux_hidden_states: Tensor) -> Tensor: ...

    @abstractmethod
    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor: ...

    @abstractmethod
    def feed_back(self, states: Tensor) -> Tensor: ...

    def forward(self, hidden: Tensor, batch: ForwardBatch, caches: Sequence[Any]) -> None:
        """Most rows of a prompt only fill the cache, so they skip the MLP."""
        batch = self._target.completed(batch)
        self._block(hidden, batch, caches[0], batch.output_rows)
        if batch.partial_sums is not None:
            self.ops.host(partial(move_into, hidden[:, : self.branch_width], batch.partial_sums))

    def states(self, rows: Tensor) -> Tensor:
        return rows

    def logits(self, states: Tensor) -> Tensor:
        assert self._target.head
        return self._target.head(self._final_norm(states))

    def propose(self, states: Tensor) -> Tensor:
        return self.logits(states).argmax(1)


class MtpHead(MtpLayer):
    """DeepSeek's, GLM's and Qwen3.5's, in which one matrix takes the embedding and the state side by side."""

    def __init__(self, names: MtpNames, load: Loader, target: Decoder) -> None:
        super().__init__(names, load, target)
        config = target.config
        self._projection = Linear.load(load, names.projection, config.hidden, 2 * config.hidden)
        self._final_norm = Norm.rms(load, names.final_norm, config.hidden, config.eps, config.norm_offset)

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:
        """The head was trained on the states that the target gives its LM head, which are normalized."""
        return self._target.norm(aux_hidden_states[:, 0]).float()

    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor:
        hidden = self.row_width
        joined = self.ops.empty((len(tokens), 2 * hidden))
        self._embedding_norm(self._target.embed(tokens.int()), joined[:, :hidden])
        self._hidden_norm(states, joined[:, hidden:])
        return self._projection(joined, out=self.ops.empty((len(tokens), hidden), torch.float32))

    def feed_back(self, states: Tensor) -> Tensor:
        return self._final_norm(states).float()
