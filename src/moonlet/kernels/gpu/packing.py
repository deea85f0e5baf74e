"""Arranged weights as Triton's kernels take them: plain tensors, and the constants that describe their format."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.formats import E2M1, ROW, WeightFormat
from moonlet.kernels.gpu.arrangement import Arranged, arrange, code_bits, span
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.task import Constants
from moonlet.kernels.matrix import Matrix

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
class Packed(Arranged):
    planes: Planes
    layout: Constants


def pack(card: Card, device: torch.device, matrices: Iterable[Matrix], count: int, gated: bool) -> Packed:
    stack = arrange(device, matrices, count, gated, card.adjacent_pairs)
    tensors = stack.tensors
    planes = {name: each.view(torch.int8) if each.dtype in _SMALL_FLOATS else each for name, each in tensors.items()}
    planes |= {name: tensors[name].view(torch.int32) for name in code_bits(stack.format)}
    layout = layout_of(card, stack.format, stack.values.shape[1], stack.inputs)
    return Packed(**vars(stack), planes=Planes(planes.pop("values"), **planes), layout=layout)


def layout_of(card: Card, format: WeightFormat, rows: int, inputs: int) -> Constants:
    """What `dequant.weights` needs to know."""
    shapes = {name: shape for name, (shape, _) in format.tensors(rows, inputs).items()}
    table = bytes(round(level / format.level_step) % 256 for level in format.table or ()).ljust(16, b"\0")
    integers = not (format.table or format.fp8)
    return Constants(
        ROWS=rows,
        INPUTS=inputs,
        BITS=format.bits,
        LOW_BITS=format.low_bits,
        HIGH_BITS=format.high_bits,
        LOW_SPAN=span(format.low_bits, inputs) if format.quantized else 1,
        HIGH_SPAN=span(format.high_bits, inputs) if format.high_bits else 1,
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
