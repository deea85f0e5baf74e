"""Kimi Delta Attention (KDA): Gated DeltaNet in which each key dimension of a head decays at its own rate."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.recurrent import Decay
from moonlet.layers.basic import Linear
from moonlet.layers.batch import ForwardBatch
from moonlet.layers.delta_net import Recurrence, check_taps
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role


@dataclass(frozen=True, kw_only=True)
class KdaConfig:
    hidden: int
    heads: int
    head_width: int  # of queries, keys and values, and also the rank of the low-rank projections
    taps: int  # of the convolution
    eps: float
    lower_bound: float | None  # as in `Decay`
    full_rank_gate: bool

    def __post_init__(self) -> None:
        check_taps(self.taps)

    @property
    def width(self) -> int:
        return self.heads * self.head_width


class KimiDeltaAttention:
    """A rank has some of the heads."""

    def __init__(self, load: Loader, config: KdaConfig) -> None:
        self.ops = load.ops
        self.config = config
        heads = load.rank.heads(config.heads)
        rows = load.rank.heads(config.heads, config.head_width)
        wide = config.width, config.hidden
        self.project_qkv = Linear.fuse(load, *(Part(f"{name}_proj", wide, outputs=rows) for name in "qkv"))

        # These small matrices decide how long the state remembers, so an error in them would last.
        exact = load.with_role(Role.UNQUANTIZED)
        self.project_decay = _LowRank(exact, "f", config, rows)
        self.project_beta = Linear.fuse(exact, Part("b_proj", (config.heads, config.hidden), outputs=heads))
        self.project_gate: Linear | _LowRank
        if config.full_rank_gate:
            self.project_gate = Linear.fuse(load, Part("g_proj", wide, outputs=rows))
        else:
            self.project_gate = _LowRank(load.with_role(Role.SENSITIVE), "g", config, rows)

        conv_weight = torch.cat([weight[rows, 0] for weight in _conv_weights(load, config)])
        dt_bias = load.tensor("dt_bias", config.width).unflatten(0, (config.heads, -1))
        decay = Decay(_a_log(load, config)[heads], dt_bias[heads], config.lower_bound)
        self.recurrence = Recurrence(load.ops, conv_weight, decay, config.head_width, config.head_width)
        self.cache_spec = self.recurrence.spec

        self.gain = load.tensor("o_norm.weight", config.head_width)
        self.output = Linear.fuse(load, Part("o_proj", (config.hidden, config.width), inputs=rows))

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor) -> None:
        inputs = self.ops.empty((len(x), self.cache_spec.input_width))
        qkv, decays, betas = inputs.split(self.recurrence.input_widths, dim=1)
        self.project_qkv(x, out=qkv)
        self.project_decay(x, out=decays)
        self.project_beta(x, out=betas)
        gates = self.project_gate(x).unflatten(1, (-1, self.config.head_width))
        gated = self.ops.gate(cache.advance(inputs, batch), gates, "sigmoid", self.gain, self.config.eps)
        self.output.add_to(residual, gated.flatten(1))


class _LowRank:
    """A projection to some `rows` of all heads, by way of one head's width."""

    def __init__(self, load: Loader, name: str, config: KdaConfig, rows: slice) -> None:
        self.down = Linear.load(load, f"{name}_a_proj", config.head_width, config.hidden)
        self.up = Linear.fuse(load, Part(f"{name}_b_proj", (config.width, config.head_width), outputs=rows))

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.up(self.down(x), out=out)


def _conv_weights(load: Loader, config: KdaConfig) -> list[Tensor]:
    """Returns those of the queries, the keys and the values. In memory, transformers has them in one tensor."""
    if load.has("conv1d"):
        return list(load.tensor("conv1d.weight", 3 * config.width, 1, config.taps).chunk(3))
    return [load.tensor(f"{name}_conv1d.weight", config.width, 1, config.taps) for name in "qkv"]


def _a_log(load: Loader, config: KdaConfig) -> Tensor:
    """Returns a value for each head. Kimi-Linear gives it four dimensions, and K3 pads it to a head's width."""
    for shape in (1, 1, config.heads, 1), (max(config.heads, config.head_width),):
        with suppress(LoadError):
            return load.tensor("A_log", *shape).flatten()[: config.heads]
    return load.tensor("A_log", config.heads)
