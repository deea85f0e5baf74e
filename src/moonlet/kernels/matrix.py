"""Weights on their way from a file to a backend, which repacks them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE, WeightFormat


class MatrixSpec(NamedTuple):
    """All that decides how a backend lays a matrix out."""

    format: WeightFormat
    outputs: int  # if gated, the gate's and then the up projection's
    inputs: int
    gated: bool = False

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.outputs * self.inputs)


@dataclass(frozen=True)
class Matrix:
    """`[outputs, inputs]` weights, with `[outputs, groups]` scales if they are quantized. The values are:

    floats  the weights themselves
    int8    weight = value * scale
    uint8   two inputs to a byte, the even one in the low half; weight = (half - 8) * scale
    """

    format: WeightFormat
    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor, scales: Tensor | None = None) -> "Matrix":
        """In the format that the tensors' types tell."""
        if scales is None:
            return cls(WeightFormat.floats(values.dtype), values)
        return cls(WeightFormat(4 if values.dtype == torch.uint8 else 8, scales.dtype), values, scales)

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * self.values.itemsize * 8 // self.format.bits

    def spec(self, gated: bool = False) -> MatrixSpec:
        return MatrixSpec(self.format, len(self.values), self.inputs, gated)

    def float(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        levels = self.values
        if self.format.bits == 4:
            levels = torch.stack((levels & 15, levels >> 4), dim=-1).to(torch.int8) - 8
        groups = levels.reshape(*self.scales.shape, -1) * self.scales.float()[..., None]
        return (groups @ hadamard_matrix(groups.device) if self.format.hadamard else groups).flatten(1)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return replace(self, values=change(self.values), scales=None if self.scales is None else change(self.scales))

    def to(self, device: torch.device) -> "Matrix":
        return self.map(lambda tensor: tensor.to(device))

    def cut(self, outputs: slice, inputs: slice) -> "Matrix":
        """A view. Quantized inputs must be cut on group borders."""
        (start, stop, _), whole, unit = inputs.indices(self.inputs), self.inputs, self.format.group_size or 1
        assert start % unit == stop % unit == 0
        return self.map(
            lambda tensor: tensor[outputs, start * tensor.shape[1] // whole : stop * tensor.shape[1] // whole]
        )

    @staticmethod
    def join(parts: Sequence["Matrix"]) -> "Matrix":
        """The outputs of all parts, one after the other."""
        [format] = {part.format for part in parts}
        if len(parts) == 1:
            return parts[0]
        scales = [part.scales for part in parts if part.scales is not None]
        return Matrix(format, torch.cat([part.values for part in parts]), torch.cat(scales) if scales else None)


@cache
def hadamard_matrix(device: torch.device) -> Tensor:
    """The transform of one group: ones and minus ones. Applied twice, it multiplies by 32."""
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(GROUP_SIZE)] for i in range(GROUP_SIZE)]).to(
        device
    )
