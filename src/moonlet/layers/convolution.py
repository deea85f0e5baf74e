"""Convolutions, and streaming one-dimensional layers on `[streams, time, channels]`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.interface import Activation
from moonlet.weights.loader import Loader

Tails = dict[Any, Tensor]  # one stream's most recent inputs, by layer
Layer = Callable[[Tensor, Sequence[Tails]], Tensor]


class Convolution:
    """It has no padding, and takes its channels last."""

    def __init__(self, load: Loader, weight: Tensor, bias: Tensor, stride: int = 1, dilation: int = 1) -> None:
        self.ops = load.ops
        self.bias = bias
        self.stride = stride
        self.dilation = dilation
        self.filter = None if load.surveying else load.ops.pack_filter(weight)

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        return self.ops.convolve(x, self.filter, self.bias, activation, self.stride, self.dilation)


def chain(layers: Sequence[Layer], x: Tensor, tails: Sequence[Tails]) -> Tensor:
    for layer in layers:
        x = layer(x, tails)
    return x


def _continued(layer: object, x: Tensor, tails: Sequence[Tails], keep: int, silence: int) -> Tensor:
    """Puts the `keep` earlier steps of each stream before `x`. A stream that has just begun gets `silence` zeros."""
    if not keep:
        return x
    start = x.new_zeros(silence, x.shape[2])
    x = torch.cat((torch.stack([stream.get(layer, start) for stream in tails]), x), dim=1)
    for stream, tail in zip(tails, x[:, -keep:], strict=True):
        stream[layer] = tail.clone()
    return x


class CausalConvolution:
    def __init__(self, load: Loader, inputs: int, outputs: int, size: int, dilation: int = 1) -> None:
        weight = load.tensor("weight", outputs, inputs, size)
        self.convolve = Convolution(load, weight, load.tensor("bias", outputs), dilation=dilation)
        self.reach = (size - 1) * dilation  # the earlier inputs that an output reads

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        return self.convolve(_continued(self, x, tails, self.reach, self.reach))


class DepthwiseConvolution:
    """It is causal, and mixes no channels."""

    def __init__(self, load: Loader, width: int, size: int) -> None:
        self.weight = load.tensor("weight", width, 1, size)[:, 0]
        self.bias = load.tensor("bias", width)
        self.size = size

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        windows = _continued(self, x, tails, self.size - 1, self.size - 1).unfold(1, self.size, 1)
        return sum((windows * self.weight).unbind(3), self.bias)  # this adds in one order, whatever the shape


class Upsampling:
    """A transposed convolution that gives only outputs to which all their inputs have contributed.

    With a kernel of two strides, a stream therefore comes out one stride short, once. It is computed as a plain
    convolution whose channels are those of a whole stride of outputs.
    """

    def __init__(self, load: Loader, inputs: int, outputs: int, size: int, stride: int) -> None:
        self.stride = stride
        self.reach = size // stride - 1
        weight = load.tensor("weight", inputs, outputs, size)
        bias = load.tensor("bias", outputs)
        if not load.surveying:
            weight = weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self.convolve = Convolution(load, weight, bias.repeat(stride))

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        return self.convolve(_continued(self, x, tails, self.reach, 0)).unflatten(2, (self.stride, -1)).flatten(1, 2)


class Snake:
    def __init__(self, load: Loader, width: int) -> None:
        self.ops = load.ops
        self.frequencies = load.tensor("alpha", width).exp()
        self.heights = 1 / (load.tensor("beta", width).exp() + 1e-9)

    def __call__(self, x: Tensor, tails: Sequence[Tails]) -> Tensor:
        return self.ops.snake(x.flatten(0, 1), self.frequencies, self.heights).view(x.shape)
