"""Weights on their way from a file to a backend, which repacks them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE, ROW, WeightFormat


class MatrixSpec(NamedTuple):
    """All that decides how a backend lays a matrix out."""

    format: WeightFormat
    outputs: int  # if gated, the gate's and then the up projection's
    inputs: int
    gated: bool = False

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.outputs, self.inputs)


@dataclass(frozen=True)
class Matrix:
    """`[outputs, inputs]` weights. `WeightFormat` gives their formula, and the shape and type of each tensor.

    Codes that share a byte start at its lowest bits. Integer codes of 8 bits are stored less 128, as int8.
    """

    format: WeightFormat
    values: Tensor  # floats, or the low bits of codes
    scales: Tensor | None = None
    high: Tensor | None = None  # the other bits of the codes
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    g_idx: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor, scales: Tensor | None = None) -> "Matrix":
        """Floats, int8 or int4, as the tensors' types tell."""
        if scales is None:
            return cls(WeightFormat.floats(values.dtype), values)
        return cls(WeightFormat(4 if values.dtype == torch.uint8 else 8, scales.dtype), values, scales)

    @classmethod
    def from_codes(cls, format: WeightFormat, codes: Tensor, scales: Tensor, **others: Tensor) -> "Matrix":
        """From a byte for each weight: uint8 codes, fp8, or int8 levels around the usual zero point.

        The other tensors are named as the fields, hold one number in each element, and are cast and broadcast.
        """
        if codes.dtype == torch.int8 and format.bits < 8:
            codes = codes.view(torch.uint8) + 2 ** (format.bits - 1)
        elif codes.dtype == torch.uint8 and format.values_dtype == torch.int8:
            codes = codes ^ 128
        given = {"scales": scales, **others}
        if format.nibble_scales:
            given["scales"] = scales.to(torch.uint8) | given.pop("offsets").to(torch.uint8) << 4
        if format.high_bits:
            given["high"] = pack_codes(codes >> format.low_bits, format.high_bits)
            codes = codes & 2**format.low_bits - 1
        given["values"] = pack_codes(codes, format.low_bits).view(format.values_dtype)
        tensors = format.tensors(*codes.shape)
        assert given.keys() == tensors.keys()
        return cls(format, **{name: given[name].to(dtype).expand(shape) for name, (shape, dtype) in tensors.items()})

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * self.values.itemsize * 8 // self.format.low_bits

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    def spec(self, gated: bool = False) -> MatrixSpec:
        return MatrixSpec(self.format, len(self.values), self.inputs, gated)

    def float(self) -> Tensor:
        if not self.format.quantized:
            return self.values.float()
        scales, zeros, minimums = self._groups()
        weights = self._levels()
        if self.g_idx is None:
            size = math.gcd(self.format.group_size or ROW, self.inputs) or 1
            weights = weights.unflatten(1, (self.inputs // size, size))

        def spread(groups: Tensor) -> Tensor:
            if self.g_idx is None:
                return _regroup(groups, self.format.group_size, size, self.inputs)[..., None]
            return groups.gather(1, self.g_idx.long().repeat_interleave(len(groups) // len(self.g_idx), dim=0))

        weights = (weights if zeros is None else weights - spread(zeros)) * spread(scales)
        if minimums is not None:
            weights -= spread(minimums)
        return (weights @ hadamard_matrix(weights.device) if self.format.hadamard else weights).flatten(1)

    def widen(self, format: WeightFormat) -> "Matrix":
        """The same weights in a format that `holding` and `divisible` gave."""
        own = self.format
        inputs = self.inputs
        if format == own:
            return self
        if not format.quantized:
            return Matrix(format, (self.float() if own.quantized else self.values).to(format.dtype))
        if format.scatter and own.scatter and self.g_idx is not None:
            g_idx = self.g_idx.repeat_interleave(own.scatter.outputs // format.scatter.outputs, dim=0)
            return replace(self, format=format, g_idx=g_idx)
        super_size = own.super_size if format.super_size is None else format.super_size
        if format == replace(own, group_size=format.group_size, super_size=super_size):  # only the sizes change
            sizes = dict.fromkeys(("scales", "offsets"), (own.group_size, format.group_size))
            sizes |= dict.fromkeys(("super_scales", "super_minimums"), (own.super_size, format.super_size))
            tensors = self.tensors.items()
            return Matrix(format, **{k: _regroup(t, *sizes[k], inputs) if k in sizes else t for k, t in tensors})
        return self._recode(format)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix(self.format, **{name: change(tensor) for name, tensor in self.tensors.items()})

    def to(self, device: torch.device) -> "Matrix":
        return self.map(lambda tensor: tensor.to(device))

    def cut(self, outputs: slice, inputs: slice) -> "Matrix":
        """A view. The inputs must be cut where the format is `divisible`."""
        format = self.format
        rows = range(len(self.values))[outputs]
        start, stop, _ = inputs.indices(self.inputs)
        tensors = {name: tensor[outputs] for name, tensor in self.tensors.items()}
        if format.scatter and self.g_idx is not None:
            run = math.gcd(format.scatter.outputs, rows.start, len(rows))
            tensors["g_idx"] = self.g_idx[[row // format.scatter.outputs for row in rows[::run]]]
            format = replace(format, scatter=format.scatter._replace(outputs=run))
        assert not any(size and start % size for size in (format.group_size, format.super_size)) or format.scatter
        ends = format.tensors(len(rows), stop)
        sizes = format.tensors(len(rows), stop - start)
        columns = {name: slice(end - sizes[name][0][1], end) for name, ((_, end), _) in ends.items()}
        return Matrix(format, **{name: tensor[:, columns[name]] for name, tensor in tensors.items()})

    @staticmethod
    def join(parts: Sequence["Matrix"]) -> "Matrix":
        """The outputs of all parts, one after the other."""
        [format] = {part.format for part in parts}
        if len(parts) == 1:
            return parts[0]
        return Matrix(format, **{name: torch.cat([part.tensors[name] for part in parts]) for name in parts[0].tensors})

    def _levels(self) -> Tensor:
        """As float32, but for a group's own zero point."""
        format = self.format
        if format.bits == 8:
            return self.values.float() + 128 if format.offsets else self.values.float()
        codes = unpack_codes(self.values, format.low_bits)
        if self.high is not None:
            codes |= unpack_codes(self.high, format.high_bits) << format.low_bits
        if format.table:
            return torch.tensor(format.table, dtype=torch.float32, device=codes.device)[codes.int()]
        return codes.float() if format.offsets else codes.float() - 2 ** (format.bits - 1)

    def _groups(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each group's whole scale, and its zero point and its whole minimum if it has them, as float32."""
        format = self.format
        scales = self.scales
        offsets = self.offsets
        assert scales is not None
        if format.nibble_scales:
            offsets = scales >> 4 & 15
            scales = scales & 15

        def whole(part: Tensor, factors: Tensor | None) -> Tensor:
            if factors is None:
                return part.float()
            return part.float() * _regroup(factors.float(), format.super_size, format.group_size, self.inputs)

        scales = whole(scales, self.super_scales)
        offsets = None if offsets is None else whole(offsets, self.super_minimums)
        return (scales, offsets, None) if format.offsets == "zero" else (scales, None, offsets)

    def _recode(self, format: WeightFormat) -> "Matrix":
        """Into plain integers with one level of scales."""
        own = self.format
        scales, zeros, minimums = self._groups()
        shift = 0 if own.offsets else 2 ** (format.bits - 1)
        codes = (self._levels() / own.level_step + shift).to(torch.uint8)
        scales = scales * own.level_step
        groups = {"scales": scales}
        zeros = torch.full_like(scales, shift) if zeros is None else zeros
        if format.offsets:
            groups["offsets"] = zeros if format.offsets == "zero" else zeros * scales if minimums is None else minimums
        sizes = own.group_size, format.group_size, self.inputs
        return Matrix.from_codes(format, codes, **{name: _regroup(each, *sizes) for name, each in groups.items()})


def _regroup(groups: Tensor, size: int | None, smaller: int | None, inputs: int) -> Tensor:
    """What holds for groups of one size, repeated for those of a size that divides it."""
    if size == smaller or not smaller:
        return groups
    return groups[:, torch.arange(0, inputs, smaller, device=groups.device) // (size or inputs)]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    while bits < 8:  # neighbouring bytes merge
        pairs = codes.contiguous().view(torch.int16)
        codes = (pairs | pairs >> 8 - bits).to(torch.uint8)
        bits = 2 * bits
    return codes


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(1)


@cache
def hadamard_matrix(device: torch.device) -> Tensor:
    """The transform of one group: ones and minus ones. Applied twice, it multiplies by 32."""
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(GROUP_SIZE)] for i in range(GROUP_SIZE)]
    return torch.tensor(signs, device=device)
