"""The few forms of weights that kernels multiply. Every stored format is read into one of them."""

from dataclasses import dataclass

import torch

GROUP_SIZE = 32

# The integers that quantizing tries mapping a group's largest weight to. They are negative because
# the range reaches one further on that side. Eight bits gain nothing from a search.
PEAK_LEVELS = {8: [-127.0], 4: [-7.0, -7.3, -7.6, -7.8, -8.0, -8.2, -8.4, -8.7, -9.0]}


@dataclass(frozen=True)
class WeightFormat:
    """Floats, or integers with a scale for each group of inputs. `Matrix` lays them out.

    With `hadamard`, each group has been through the inverse of the Hadamard transform, and is to meet activations
    that have been through the transform. The product is the same, but one large activation is spread over its group
    and no longer coarsens the rounding of the others.
    """

    bits: int
    dtype: torch.dtype = torch.bfloat16  # of the floats: the weights themselves, or their scales
    group_size: int | None = GROUP_SIZE  # None for floats
    hadamard: bool = False
    exact: bool = False  # a backend must not round these floats for the sake of speed

    @classmethod
    def floats(cls, dtype: torch.dtype, exact: bool = False) -> "WeightFormat":
        return cls(8 * dtype.itemsize, dtype, None, exact=exact)

    @property
    def quantized(self) -> bool:
        return self.group_size is not None

    @property
    def values_dtype(self) -> torch.dtype:
        return {8: torch.int8, 4: torch.uint8}[self.bits] if self.quantized else self.dtype

    def nbytes(self, weights: int) -> int:
        return weights * self.bits // 8 + (weights // self.group_size * self.dtype.itemsize if self.group_size else 0)


INT8, INT4 = WeightFormat(8), WeightFormat(4)
