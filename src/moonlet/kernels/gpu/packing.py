"""How quantized weights lie on a GPU. They take the bytes of their `Matrix`, in another order.

Codes are arranged so that one shift and one mask of a 32-bit word give two neighbouring inputs, each in its own half,
and so that a thread needs only whole words. Four words make a span. Of 4-bit codes, that is 32 inputs:

                  low half          high half
    word 0     0   8  16  24  |  1   9  17  25
    word 1     2  10  18  26  |  3  11  19  27      and so on, where a thread takes one pair at a time

Whatever a group has (scales, offsets) is stored `[groups, outputs]`, which a tile reads in whole lines.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.formats import E2M1, ROW, WeightFormat
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.task import Constants
from moonlet.kernels.matrix import Matrix, pack_codes, unpack_codes
from moonlet.kernels.reference import Stack

_BY_GROUP = ("scales", "offsets", "super_scales", "super_minimums")
_SMALL_FLOATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}  # not every card has these types


class Planes(NamedTuple):
    """A stack's tensors as kernels take them."""

    main: Tensor  # the values, a name that Triton keeps for itself
    high: Tensor | None = None
    scales: Tensor | None = None
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    g_idx: Tensor | None = None


@dataclass(frozen=True)
class Packed(Stack):
    planes: Planes
    layout: Constants

    def matrix(self, index: int) -> Matrix:
        return _arranged(super().matrix(index), self.layout.PAIRS, undo=True)


def pack(card: Card, device: torch.device, matrices: Iterable[Matrix], count: int, gated: bool) -> Packed:
    def room(name: str, like: Tensor) -> Tensor:
        if name in _BY_GROUP:
            return torch.empty((count, *like.shape[::-1]), dtype=like.dtype, device=device).transpose(1, 2)
        return torch.empty((count, *like.shape), dtype=like.dtype, device=device)

    for index, matrix in zip(range(count), matrices, strict=True):
        if index == 0:
            tensors = {name: room(name, each) for name, each in matrix.tensors.items()}
        for name, each in _arranged(matrix.to(device), card.adjacent_pairs).tensors.items():
            tensors[name][index].copy_(each)
    format = matrix.format
    rows = len(matrix.values)
    planes = {name: each.view(torch.int8) if each.dtype in _SMALL_FLOATS else each for name, each in tensors.items()}
    planes |= {name: tensors[name].view(torch.int32) for name in _code_bits(format)}
    layout = layout_of(card, format, rows, matrix.inputs)
    return Packed(
        format, tensors, gated, rows // (1 + gated), matrix.inputs, Planes(planes.pop("values"), **planes), layout
    )


def layout_of(card: Card, format: WeightFormat, rows: int, inputs: int) -> Constants:
    """What `dequant.weights` needs to know."""
    assert not format.hadamard
    shapes = {name: shape for name, (shape, _) in format.tensors(rows, inputs).items()}
    table = bytes(round(level / format.level_step) % 256 for level in format.table or ()).ljust(16, b"\0")
    integers = not (format.table or format.fp8)
    return Constants(
        ROWS=rows,
        INPUTS=inputs,
        BITS=format.bits,
        LOW_BITS=format.low_bits,
        HIGH_BITS=format.high_bits,
        LOW_SPAN=_span(format.low_bits, inputs) if format.quantized else 1,
        HIGH_SPAN=_span(format.high_bits, inputs) if format.high_bits else 1,
        PAIRS=card.adjacent_pairs,
        LEVELS="integers" if integers else "e4m3" if format.fp8 else "e2m1" if format.table == E2M1 else "table",
        TABLE_LOW=int.from_bytes(table[:8], "little", signed=True),
        TABLE_HIGH=int.from_bytes(table[8:], "little", signed=True),
        TABLE_STEP=format.level_step,
        OFFSETS=format.offsets,
        GROUPS=shapes["scales"][1] if format.quantized else 0,
        GROUP_SIZE=format.group_size or inputs,
        SUPER_SIZE=format.super_size or inputs,
        # The inputs that surely share all that a group has. A power of two, as blocks are.
        RUN=1 if format.scatter else math.gcd(format.group_size or ROW, format.super_size or ROW, 1024),
        SCALES="nibbles" if format.nibble_scales else _SMALL_FLOATS.get(format.dtype),
        SCATTERED_ROWS=format.scatter.outputs if format.scatter else 0,
        PAIRED=not card.amd,  # it has arithmetic on pairs of bfloat16
        PTX=card.ptx,
    )


def _code_bits(format: WeightFormat) -> dict[str, int]:
    planes = {"values": format.low_bits, "high": format.high_bits}
    return {name: bits for name, bits in planes.items() if bits and format.quantized}


def _span(bits: int, inputs: int) -> int:
    """Fewer than four words, which is slower, only where rows would need padding."""
    return math.gcd(128 // bits, inputs)


def _arranged(matrix: Matrix, adjacent_pairs: int, undo: bool = False) -> Matrix:
    tensors = matrix.tensors
    for name, bits in _code_bits(matrix.format).items():
        words = _span(bits, matrix.inputs) * bits // 32
        pairs = min(adjacent_pairs, 16 // bits)
        codes = unpack_codes(tensors[name].view(torch.uint8), bits)
        if undo:
            codes = codes.reshape(-1, words, 2, 16 // bits // pairs, pairs).permute(0, 3, 1, 4, 2)
        else:
            codes = codes.reshape(-1, 16 // bits // pairs, words, pairs, 2).permute(0, 2, 4, 1, 3)
        tensors[name] = pack_codes(codes.reshape(-1, matrix.inputs), bits).view(tensors[name].dtype)
    return Matrix(matrix.format, **tensors)
