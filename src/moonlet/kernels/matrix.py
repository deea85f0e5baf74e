"""The one form that every stored weight format decodes to, and that a backend repacks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

GROUP_SIZE = 32


@dataclass(frozen=True)
class Matrix:
    """`[rows, inputs]` weights. The type of `values` tells the format:

    floats  the weights themselves
    int8    weight = value * scale
    uint8   two inputs to a byte, the even one in the low half; weight = (half - 8) * scale

    `scales` is `[rows, inputs / 32]`, in any float type.

    In a `hadamard` matrix each group has been through the inverse of the Hadamard transform, and is to meet activations
    that have been through the transform. The product is the same, but one large activation is spread over its group
    and no longer coarsens the rounding of the others.
    """

    values: Tensor
    scales: Tensor | None = None
    hadamard: bool = False
    exact: bool = False  # tells `pack` not to round these floats for the sake of speed

    @property
    def inputs(self) -> int:
        return self.values.shape[1] if self.scales is None else self.scales.shape[1] * GROUP_SIZE

    def float(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        levels = self.values
        if levels.dtype == torch.uint8:
            levels = torch.stack((levels & 15, levels >> 4), dim=-1).to(torch.int8) - 8
        groups = levels.reshape(*self.scales.shape, GROUP_SIZE) * self.scales.float()[..., None]
        return (groups @ hadamard_matrix(groups.device) if self.hadamard else groups).flatten(1)

    def to(self, device: torch.device) -> "Matrix":
        return Matrix(self.values.to(device), None if self.scales is None else self.scales.to(device), self.hadamard)

    def cut(self, rows: slice, inputs: slice) -> "Matrix":
        """A view of some rows and inputs. Quantized inputs must be cut on group borders."""
        if self.scales is None:
            return Matrix(self.values[rows, inputs])
        start, stop, _ = inputs.indices(self.inputs)
        assert start % GROUP_SIZE == stop % GROUP_SIZE == 0
        groups = slice(start // GROUP_SIZE, stop // GROUP_SIZE)
        values = self.values.unflatten(1, (self.scales.shape[1], -1))
        return Matrix(values[rows, groups].flatten(1), self.scales[rows, groups], self.hadamard)

    @staticmethod
    def join(parts: Sequence["Matrix"]) -> "Matrix":
        """The rows of all parts, which share a format."""
        if len(parts) == 1:
            return parts[0]
        scales = [part.scales for part in parts if part.scales is not None]
        return Matrix(
            torch.cat([part.values for part in parts]), torch.cat(scales) if scales else None, parts[0].hadamard
        )


def hadamard_matrix(device: torch.device) -> Tensor:
    """The transform of one group: ones and minus ones. Applied twice, it multiplies by 32."""
    signs = torch.ones((1, 1), device=device)
    while len(signs) < GROUP_SIZE:
        signs = torch.cat((torch.cat((signs, signs), dim=1), torch.cat((signs, -signs), dim=1)))
    return signs


# The integers that quantizing tries mapping a group's largest weight to. They are negative because
# the range reaches one further on that side. Eight bits gain nothing from a search.
PEAK_LEVELS = {8: [-127.0], 4: [-7.0, -7.3, -7.6, -7.8, -8.0, -8.2, -8.4, -8.7, -9.0]}
