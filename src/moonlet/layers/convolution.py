"""Streaming one-dimensional layers on `[streams, channels, time]`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.weights.loader import Loader

Tails = dict[Any, Tensor]  # one stream's most recent inputs, by layer
Layer = Callable[[Tensor, Sequence[Tails]], Tensor]


def chain(layers: Sequence[Layer], x: Tensor, tails: Sequence[Tails]) -> Tensor:
    for layer in layers:
        x = layer(x, tails)
    return x


def _continued(layer: object, x: Tensor, tails: Sequence[Tails], keep: int, silence: int) -> Tensor:
    """`x` after the `keep` steps that came before it, or at the start after `silence` zeros."""
    if not keep:
        return x
    start = x.new_zeros(x.shape[1], silence)
    x = torch.cat((torch.stack([stream.get(layer, start) for stream in tails]), x), dim=2)
    for stream, tail in zip(tails, x[..., -keep:], strict=True):
        stream[layer] = tail.clone()
    return x


class CausalConvolution:
    def __init__(self, load: Loader, inputs: int, outputs: int, size: int, dilation: int = 1, groups: int = 1) -> None:
        self.weight, self.bias = load.tensor("weight", outputs, inputs // groups, size), load.tensor("bias", outputs)
        self.dilation, self.groups, self.reach = dilation, groups, (size - 1) * dilation

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        x = _continued(self, x, tails, self.reach, self.reach)
        return F.conv1d(x, self.weight, self.bias, dilation=self.dilation, groups=self.groups)


class Upsampling:
    """A transposed convolution that gives only outputs to which all their inputs have contributed.

    With a kernel of two strides, a stream therefore comes out one stride short, once.
    """

    def __init__(self, load: Loader, inputs: int, outputs: int, size: int, stride: int) -> None:
        self.weight, self.bias = load.tensor("weight", inputs, outputs, size), load.tensor("bias", outputs)
        self.stride, self.overlap = stride, size - stride

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        x = _continued(self, x, tails, self.overlap // self.stride, 0)
        return F.conv_transpose1d(x, self.weight, self.bias, stride=self.stride, padding=self.overlap)


class Snake:
    def __init__(self, load: Loader, width: int) -> None:
        self.frequency = load.tensor("alpha", width).exp()[:, None]
        self.height = 1 / (load.tensor("beta", width).exp()[:, None] + 1e-9)

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        return x.addcmul((x * self.frequency).sin_().square_(), self.height)
