"""Gated DeltaNet: a mixer that keeps a state of fixed size for each sequence, instead of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moonlet.cache.spec import StateSpec
from moonlet.common.errors import LoadError
from moonlet.kernels.interface import GateActivation, Ops
from moonlet.kernels.recurrent import MAX_TAPS, Decay, DeltaInputs
from moonlet.kernels.state_batch import StateBatch
from moonlet.layers.basic import Linear
from moonlet.layers.batch import ForwardBatch
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    hidden: int
    key_heads: int  # Queries have as many.
    value_heads: int
    key_width: int
    value_width: int
    taps: int  # of the convolution
    eps: float
    output_gate: GateActivation = "silu"

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            heads = f"{self.value_heads} value heads, which its {self.key_heads} key heads do not divide"
            raise LoadError(f"config.json gives the linear attention {heads}.")
        check_taps(self.taps)

    @property
    def channels(self) -> int:
        """The convolution has all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width


def check_taps(taps: int) -> None:
    if not 2 <= taps <= MAX_TAPS:
        raise LoadError(f"config.json asks for a convolution of {taps} taps; moonlet runs 2 to {MAX_TAPS}.")


class Recurrence:
    """The part of a layer that has a state: a causal convolution, and the delta rule on what comes out of it.

    A row of its inputs has this rank's queries, keys and values, then `a` and then `b`, as `DeltaInputs` names them.
    """

    def __init__(self, ops: Ops, conv_weight: Tensor, decay: Decay, key_width: int, value_width: int) -> None:
        """`conv_weight` is `[channels, taps]`."""
        self.ops = ops
        self.conv_weight = conv_weight.T.contiguous()
        self.decay = decay
        self.key_width = key_width
        self.value_width = value_width

        self.channels, taps = conv_weight.shape
        heads = len(decay.a_log)
        key_channels = (self.channels - heads * value_width) // 2
        self.conv_widths = [key_channels, key_channels, heads * value_width]
        self.input_widths = [self.channels, decay.dt_bias.numel(), heads]
        shapes = (taps - 1, self.channels), (heads, key_width, value_width)
        self.spec = StateSpec(shapes=shapes, input_width=sum(self.input_widths), advance=self._advance)

    def _advance(self, inputs: Tensor, states: Sequence[Tensor], batch: StateBatch) -> Tensor:
        history, matrices = states
        qkv, a, b = inputs.split(self.input_widths, dim=1)
        q, k, v = self.ops.causal_conv(qkv, self.conv_weight, history, batch).split(self.conv_widths, dim=1)
        rows = DeltaInputs(
            q=q.unflatten(1, (-1, self.key_width)),
            k=k.unflatten(1, (-1, self.key_width)),
            v=v.unflatten(1, (-1, self.value_width)),
            a=a.unflatten(1, (b.shape[1], -1)),
            b=b,
        )
        return self.ops.delta_rule(rows, self.decay, matrices, batch)


class GatedDeltaNet:
    """A rank has some of the value heads, and the key heads that those use."""

    def __init__(self, load: Loader, config: DeltaNetConfig) -> None:
        self.ops = load.ops
        self.config = config
        heads = load.rank.heads(config.value_heads)
        key_heads = load.rank.cached_heads(config.value_heads, config.key_heads)
        channels = _channels(config, key_heads, heads)

        if load.has("in_proj_qkvz"):
            qkv, z = _from_fused_qkvz(config, key_heads, heads)
        else:
            qkv = [Part("in_proj_qkv", (config.channels, config.hidden), outputs=rows) for rows in channels]
            z_shape = config.value_heads * config.value_width, config.hidden
            z = [Part("in_proj_z", z_shape, outputs=_scaled(heads, config.value_width))]
        if load.has("in_proj_ba"):
            ab = _from_fused_ba(config, heads)
        else:
            ab = [Part(f"in_proj_{name}", (config.value_heads, config.hidden), outputs=heads) for name in "ab"]
        self.project_qkv = Linear.fuse(load, *qkv)
        self.project_z = Linear.fuse(load, *z)
        # These few rows decide how long the state remembers, so an error in them would last.
        self.project_ab = Linear.fuse(load.with_role(Role.UNQUANTIZED), *ab)

        conv_weight = load.tensor("conv1d.weight", config.channels, 1, config.taps)[:, 0]
        conv_weight = torch.cat([conv_weight[rows] for rows in channels])
        a_log = load.tensor("A_log", config.value_heads)[heads]
        dt_bias = load.tensor("dt_bias", config.value_heads)[heads, None]
        self.recurrence = Recurrence(load.ops, conv_weight, Decay(a_log, dt_bias), config.key_width, config.value_width)
        self.cache_spec = self.recurrence.spec

        self.gain = load.tensor("norm.weight", config.value_width)
        out_shape = config.hidden, config.value_heads * config.value_width
        self.output = Linear.fuse(load, Part("out_proj", out_shape, inputs=_scaled(heads, config.value_width)))

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor) -> None:
        inputs = self.ops.empty((len(x), self.cache_spec.input_width))
        self.project_qkv(x, out=inputs[:, : self.recurrence.channels])
        self.project_ab(x, out=inputs[:, self.recurrence.channels :])
        z = self.project_z(x).unflatten(1, (-1, self.config.value_width))
        gated = self.ops.gate(cache.advance(inputs, batch), z, self.config.output_gate, self.gain, self.config.eps)
        self.output.add_to(residual, gated.flatten(1))


def _channels(config: DeltaNetConfig, key_heads: Sequence[int], heads: slice) -> list[slice]:
    """Returns the runs of the convolution's channels that belong to these key heads and value heads."""
    key_channels = config.key_heads * config.key_width
    queries = [_scaled(slice(head, head + 1), config.key_width) for head in key_heads]
    keys = [_shifted(rows, key_channels) for rows in queries]
    values = _shifted(_scaled(heads, config.value_width), 2 * key_channels)
    return [*queries, *keys, values]


def _from_fused_qkvz(config: DeltaNetConfig, key_heads: Sequence[int], heads: slice) -> tuple[list[Part], list[Part]]:
    """Qwen3-Next stores, for each key head in turn, its query, its key, its value heads' values and then their z."""
    sharing = config.value_heads // config.key_heads
    group_rows = 2 * config.key_width + 2 * sharing * config.value_width

    def part(key_head: int, offset: int, count: int) -> Part:
        rows = _shifted(slice(offset, offset + count), key_head * group_rows)
        return Part("in_proj_qkvz", (config.key_heads * group_rows, config.hidden), outputs=rows)

    def by_value_head(offset: int) -> list[Part]:
        places = (divmod(head, sharing) for head in range(heads.start, heads.stop))
        return [part(key_head, offset + n * config.value_width, config.value_width) for key_head, n in places]

    queries = [part(head, 0, config.key_width) for head in key_heads]
    keys = [part(head, config.key_width, config.key_width) for head in key_heads]
    values = by_value_head(2 * config.key_width)
    return [*queries, *keys, *values], by_value_head(2 * config.key_width + sharing * config.value_width)


def _from_fused_ba(config: DeltaNetConfig, heads: slice) -> list[Part]:
    """Qwen3-Next stores, for each key head in turn, its value heads' b and then their a. This returns a, then b."""
    sharing = config.value_heads // config.key_heads
    b_rows = [head // sharing * 2 * sharing + head % sharing for head in range(heads.start, heads.stop)]
    a_rows = [row + sharing for row in b_rows]
    shape = 2 * config.value_heads, config.hidden
    return [Part("in_proj_ba", shape, outputs=slice(row, row + 1)) for row in a_rows + b_rows]


def _scaled(heads: slice, width: int) -> slice:
    return slice(heads.start * width, heads.stop * width)


def _shifted(rows: slice, offset: int) -> slice:
    return slice(rows.start + offset, rows.stop + offset)
