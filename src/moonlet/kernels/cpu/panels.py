"""Repacks matrices into the interleaved panels that `native/tiles.h` draws and reads."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.cpu.library import Field
from moonlet.kernels.cpu.memory import Arena
from moonlet.kernels.matrix import Matrix

STRIP_PANELS = 4
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.uint8: 4}  # `Type` in op.h


@dataclass(frozen=True)
class Panels:
    count: int
    outputs: int
    inputs: int
    gated: bool
    fields: tuple[Field, ...]  # `Weight` in tiles.h


def pack(matrices: Iterable[Matrix], count: int, gated: bool, *, lanes: int, exact: bool, arena: Arena) -> Panels:
    values = scales = None
    for index, matrix in zip(range(count), matrices, strict=True):
        if matrix.values.dtype == torch.bfloat16 and matrix.inputs % 2:
            matrix = Matrix(matrix.float())  # bfloat16 is read in pairs
        unit = torch.int16 if matrix.values.dtype == torch.float16 else torch.int32
        stored = matrix.values ^ -128 if matrix.values.dtype == torch.int8 else matrix.values  # value + 128
        flat = stored.contiguous().view(-1)
        aligned = flat.storage_offset() * flat.itemsize % unit.itemsize == 0  # a view of one row may not be
        units = (flat if aligned else flat.clone()).view(unit).view(len(stored), -1)
        outputs = len(units) // 2 if gated else len(units)
        strips = -(-outputs * (2 if gated else 1) // (STRIP_PANELS * lanes))

        if values is None:
            values = arena.take((count, strips * STRIP_PANELS, units.shape[1], lanes), unit)
        _interleave(units, values[index], gated)
        if matrix.scales is not None:
            if scales is None:
                scales = arena.take((count, strips * STRIP_PANELS, matrix.scales.shape[1], lanes), matrix.scales.dtype)
            _interleave(matrix.scales, scales[index], gated)

    types = TYPES[matrix.values.dtype], 0 if scales is None else TYPES[scales.dtype]
    integer_inputs = scales is not None and not exact
    return Panels(count, outputs, matrix.inputs, gated, (values, scales, *types, strips, matrix.inputs, integer_inputs))


def _interleave(rows: Tensor, panels: Tensor, gated: bool) -> None:
    """Copy `[rows, units]` into `[panels, units, lanes]`. Gate and up panels alternate."""
    lanes = panels.shape[-1]
    halves = rows.chunk(2 if gated else 1)
    for offset, half in enumerate(halves):
        padded = F.pad(half, (0, 0, 0, -len(half) % lanes)) if len(half) % lanes else half
        source = padded.unflatten(0, (-1, lanes)).transpose(1, 2)
        panels[offset :: len(halves)][: len(source)] = source
