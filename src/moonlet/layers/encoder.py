"""The bidirectional transformer block of the vision and audio encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.interface import Activation
from moonlet.layers.basic import Linear, Norm
from moonlet.weights.loader import Loader, Part


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    width: int
    heads: int
    mlp_width: int
    eps: float
    activation: Activation
    adjacent_pairs: bool = False  # how rope pairs values, if it is used
    rms_norms: bool = False  # in place of layer norms
    biases: bool = True  # in the linear layers
    qkv_width: int | None = None  # of all heads together, if that is not `width`

    # Every encoder names the same tensors differently.
    norms: tuple[str, str]
    qkv: Sequence[str]  # three modules, or one that holds all three
    output: str
    mlp: tuple[str, str]
    gate: str | None = None  # if the MLP has one, the activation applies to it

    @property
    def position_bytes(self) -> int:
        """A bound on the memory that a position takes in a block: in float32, the states and the widest branch."""
        return 4 * (2 * self.width + 4 * (self.qkv_width or self.width) + (2 if self.gate else 1) * self.mlp_width)


class Windows(NamedTuple):
    """Position i sees the positions [begins[i], ends[i]). Both are int32."""

    begins: Tensor
    ends: Tensor


class EncoderBlock:
    def __init__(self, load: Loader, config: EncoderConfig) -> None:
        self.ops = load.ops
        self.config = config
        width = config.width
        norm = Norm.rms if config.rms_norms else Norm.layer
        self.attention_norm, self.mlp_norm = (norm(load, name, width, config.eps) for name in config.norms)
        qkv_width = config.qkv_width or width
        qkv = (Part(name, (3 * qkv_width // len(config.qkv), width)) for name in config.qkv)
        self.qkv = Linear.fuse(load, *qkv, bias=config.biases)
        linear = partial(Linear.load, load, bias=config.biases)
        self.output = linear(config.output, width, qkv_width)
        self.up = linear(config.mlp[0], config.mlp_width, width)
        self.down = linear(config.mlp[1], width, config.mlp_width)
        self.gate = linear(config.gate, config.mlp_width, width) if config.gate else None

    def __call__(self, x: Tensor, cos_sin: Tensor | None = None, window: int | Windows | None = None) -> None:
        """Updates `[positions, width]` in place. Attention stays within windows, which a number makes equally long."""
        if not isinstance(window, Windows):
            size = window or len(x)
            begins = torch.arange(len(x), dtype=torch.int32, device=x.device) // size * size
            window = Windows(begins, (begins + size).clamp(max=len(x)))
        self._attend(x, cos_sin, window)
        normed = self.mlp_norm(x)
        if self.gate:
            neurons = self.gate(normed, self.config.activation).mul_(self.up(normed))
        else:
            neurons = self.up(normed, self.config.activation)
        self.down.add_to(x, neurons)

    def _attend(self, x: Tensor, cos_sin: Tensor | None, windows: Windows) -> None:
        heads = self.config.heads
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3 * heads, -1))
        if cos_sin is not None:
            self.ops.rope(qkv[:, : 2 * heads], cos_sin, self.config.adjacent_pairs)
        q, k, v = qkv.chunk(3, dim=1)
        attended = self.ops.attention(q, k, v, windows.begins, windows.ends, q.shape[-1] ** -0.5)
        self.output.add_to(x, attended.flatten(1))


def patches(pixels: Tensor, size: int, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Cuts uint8 `[frames, height, width, 3]` into normalized `[frames, rows, columns, 3, size, size]`."""
    values = (pixels / 255 - torch.tensor(mean).to(pixels.device)) / torch.tensor(std).to(pixels.device)
    return values.unflatten(2, (-1, size)).unflatten(1, (-1, size)).permute(0, 1, 3, 5, 2, 4)


def merge_blocks(grid: Tensor, size: int) -> Tensor:
    """Groups `[rows, columns, ...]` into `[blocks, size * size, ...]`. Blocks and their contents are row-major."""
    return grid.unflatten(1, (-1, size)).unflatten(0, (-1, size)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
