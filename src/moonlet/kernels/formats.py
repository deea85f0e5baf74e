"""The forms of weights that kernels multiply. Every stored format is read into one of them, without loss."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

GROUP_SIZE = 32  # of what moonlet quantizes itself. Kernels take quantized inputs in runs of this many
ROW = 0  # as a size: all the inputs of an output

# The integers that quantizing tries mapping a group's largest weight to. They are negative because
# the range reaches one further on that side. Eight bits gain nothing from a search.
PEAK_LEVELS = {
    8: [-127.0],
    5: [-14.0, -14.5, -15.0, -15.4, -15.8, -16.2, -16.6, -17.0],
    4: [-7.0, -7.3, -7.6, -7.8, -8.0, -8.2, -8.4, -8.7, -9.0],
}

E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))  # FP4's table


class Scatter(NamedTuple):
    """GPTQ's `desc_act`: a group's inputs lie anywhere, and `g_idx` gives the group of each."""

    groups: int  # a cut of the inputs keeps them all
    outputs: int  # each run of this many has a `g_idx` of its own, as joined matrices do


@dataclass(frozen=True)
class WeightFormat:
    """Floats, or codes with a scale for each group of inputs. `Matrix` lays them out.

        weight = level * (scale * super scale) - minimum * super minimum

    A code's level is its entry in the `table`, or its value as an `fp8`, or else the code less a zero point. That
    is half the codes' range, unless each group has `offsets`: its own zero point, or a minimum and a zero point of 0.

    With `hadamard`, each group has been through the inverse of the Hadamard transform, and is to meet activations
    that have been through the transform. The product is the same, but one large activation is spread over its group
    and no longer coarsens the rounding of the others.
    """

    bits: int  # of a code: 2 to 6, or 8
    dtype: torch.dtype = torch.bfloat16  # of floats; or of scales and minimums, which may also be int8, e4m3 or e8m0
    group_size: int | None = GROUP_SIZE  # or ROW; None for floats
    hadamard: bool = False
    exact: bool = False  # a backend must not round these floats for the sake of speed
    table: tuple[float, ...] | None = None  # for 3 or 4 bits: integers, or halves of integers, that fit int8
    fp8: bool = False  # e4m3, with float scales and nothing else
    offsets: Literal["zero", "minimum"] | None = None
    super_size: int | None = None  # the inputs that share a super scale and a super minimum: a multiple of 32, or ROW
    super_dtype: torch.dtype = torch.float16
    nibble_scales: bool = False  # a group's scale and minimum are the low and the high half of one uint8
    scatter: Scatter | None = None

    @classmethod
    def floats(cls, dtype: torch.dtype, exact: bool = False) -> "WeightFormat":
        return cls(8 * dtype.itemsize, dtype, None, exact=exact)

    @property
    def quantized(self) -> bool:
        return self.group_size is not None

    @property
    def high_bits(self) -> int:
        """Codes that do not divide a byte are stored in two parts that do."""
        return {3: 1, 5: 1, 6: 2}.get(self.bits, 0)

    @property
    def low_bits(self) -> int:
        return self.bits - self.high_bits

    @property
    def values_dtype(self) -> torch.dtype:
        if not self.quantized:
            return self.dtype
        return torch.float8_e4m3fn if self.fp8 else torch.int8 if self.bits == 8 else torch.uint8

    @property
    def level_step(self) -> float:
        """Every level but an fp8 is this times an integer."""
        return 0.5 if any(level % 1 for level in self.table or ()) else 1.0

    def tensors(self, outputs: int, inputs: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """The shape and type of each tensor that a `Matrix` has."""
        if self.group_size is None:
            return {"values": ((outputs, inputs), self.dtype)}
        groups = outputs, self.scatter.groups if self.scatter else _count(inputs, self.group_size)
        found = {"values": ((outputs, inputs * self.low_bits // 8), self.values_dtype), "scales": (groups, self.dtype)}
        if self.high_bits:
            found["high"] = (outputs, inputs * self.high_bits // 8), torch.uint8
        if self.offsets and not self.nibble_scales:
            found["offsets"] = groups, torch.uint8 if self.offsets == "zero" else self.dtype
        if self.super_size is not None:
            found["super_scales"] = (outputs, _count(inputs, self.super_size)), self.super_dtype
            if self.offsets == "minimum":
                found["super_minimums"] = found["super_scales"]
        if self.scatter:
            found["g_idx"] = (outputs // self.scatter.outputs, inputs), torch.int16
        return found

    def nbytes(self, outputs: int, inputs: int) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors(outputs, inputs).values())

    def divisible(self, outputs: int, inputs: int) -> "WeightFormat":
        """The next format that may be cut and joined at every multiple of these. Its sizes are powers of two."""
        if inputs % GROUP_SIZE or (self.scatter and outputs % 16):
            return FLOAT32
        if self.scatter:
            return replace(self, scatter=self.scatter._replace(outputs=outputs))
        group_size, super_size = (size and math.gcd(size, inputs, 2**30) for size in (self.group_size, self.super_size))
        return FLOAT32 if group_size in range(1, 16) else replace(self, group_size=group_size, super_size=super_size)

    @staticmethod
    def holding(formats: Set["WeightFormat"]) -> "WeightFormat":
        """A format that holds each of these without loss, but for float32's last bit if it gives one a minimum."""
        if len(formats) == 1:
            return next(iter(formats))
        if any(not each.quantized or each.fp8 or each.scatter or each.hadamard for each in formats):
            return FLOAT32
        kinds = {each.offsets for each in formats}
        # A minimum that stands for a zero point, and a product of two scales, need the room of float32.
        dtypes = {each.dtype if each.super_size is None and not each.table else torch.float32 for each in formats}
        return WeightFormat(
            max(8 if each.table else each.bits for each in formats),
            dtypes.pop() if len(dtypes) == 1 and "minimum" not in kinds else torch.float32,
            math.gcd(*(each.group_size or ROW for each in formats)),
            offsets="minimum" if "minimum" in kinds else "zero" if "zero" in kinds else None,
        )


def for_rounded_activations(format: WeightFormat) -> WeightFormat:
    """Returns what moonlet quantizes to in place of `INT8`, `INT5` or `INT4` where activations are rounded to int8.

    Below 8 bits, a group's scale is an int8 and only a row has a float. That is a quarter of a bit less for each
    weight, and a CPU applies such a scale with the instruction that widens the group's sum.
    """
    if format.bits == 8:
        return replace(format, hadamard=True)
    return replace(format, dtype=torch.int8, hadamard=True, super_size=ROW, super_dtype=torch.bfloat16)


def _count(inputs: int, size: int) -> int:
    """Returns the number of groups. The last may be short, though no backend is given such a one."""
    return 1 if size == ROW else -(-inputs // size)


INT8 = WeightFormat(8)
INT5 = WeightFormat(5)
INT4 = WeightFormat(4)
FLOAT32 = WeightFormat.floats(torch.float32)
