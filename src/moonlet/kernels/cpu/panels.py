"""Repacks matrices into the interleaved panels that `native/tiles.h` draws and reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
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


class Packer:
    def __init__(self, call: Callable[..., None], lanes: int, exact: bool) -> None:
        self._call, self._lanes, self._exact, self._arena = call, lanes, exact, Arena()

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool) -> Panels:
        lanes, values, scales = self._lanes, None, None
        for index, matrix in zip(range(count), matrices, strict=True):
            if matrix.values.dtype == torch.bfloat16 and matrix.inputs % 2:
                matrix = Matrix(matrix.float())  # bfloat16 is read in pairs
            stored, unit = matrix.values, torch.int16 if matrix.values.dtype == torch.float16 else torch.int32
            outputs, strips = len(stored) // (2 if gated else 1), -(-len(stored) // (STRIP_PANELS * lanes))
            if values is None:
                units = stored.shape[1] * stored.itemsize // unit.itemsize
                values = self._arena.take((STRIP_PANELS, count, strips, units, lanes), unit)
            self._interleave(stored, values[:, index].transpose(0, 1), gated)
            if matrix.scales is not None:
                if scales is None:
                    shape = count, strips, matrix.scales.shape[1], STRIP_PANELS, lanes
                    scales = self._arena.take(shape, matrix.scales.dtype)
                self._interleave(matrix.scales, scales[index].transpose(1, 2), gated)

        assert values is not None
        types = TYPES[matrix.values.dtype], 0 if scales is None else TYPES[scales.dtype]
        integer_inputs = scales is not None and not self._exact
        fields = values, scales, *types, strips, matrix.inputs, values[0].nbytes, integer_inputs
        return Panels(count, outputs, matrix.inputs, gated, fields)

    def _interleave(self, rows: Tensor, panels: Tensor, gated: bool) -> None:
        """Copy rows into `[strips, panels, units, lanes]`. Gate and up panels alternate."""
        flipped = 0x80808080 if rows.dtype == torch.int8 else 0  # value + 128
        for offset, half in enumerate(halves := rows.contiguous().chunk(2 if gated else 1)):
            target, units = panels[:, offset :: len(halves)], panels.shape[2]
            layout = target, target.shape[1], *target.stride()[:3], target.itemsize
            self._call("interleave", half, len(half), units, *layout, flipped)
