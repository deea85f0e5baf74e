"""Repacks matrices into the interleaved panels that `native/tiles.h` draws and reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from moonlet.kernels.cpu.library import Field, Library
from moonlet.kernels.cpu.memory import Arena
from moonlet.kernels.matrix import Matrix

STRIP_PANELS = 4
SHORT_GROUP_SIZE, SHORT_PADDING = 256, 16  # as in blocks.h
_TYPES = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int16  # `Type` in op.h
TYPES = {dtype: number for number, dtype in enumerate(_TYPES)}


@dataclass(frozen=True)
class Panels:
    count: int
    outputs: int
    inputs: int
    gated: bool
    fields: tuple[Field, ...]  # `Weight` in tiles.h


class Packer:
    """Unless it is to be `exact`, 16-bit floats become int16 where the processor multiplies those faster."""

    def __init__(self, call: Callable[..., None], library: Library, exact: bool) -> None:
        self._call, self._lanes, self._exact, self._arena = call, library.lanes, exact, Arena()
        self.shortens = library.prefers_shorts and not exact

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool) -> Panels:
        lanes, values, scales = self._lanes, None, None
        for index, matrix in zip(range(count), matrices, strict=True):
            stored, factors = self._converted(matrix)
            unit = torch.int16 if stored.dtype == torch.float16 else torch.int32
            outputs, strips = len(stored) // (2 if gated else 1), -(-len(stored) // (STRIP_PANELS * lanes))
            if values is None:
                units = stored.shape[1] * stored.itemsize // unit.itemsize
                values = self._arena.take((STRIP_PANELS, count, strips, units, lanes), unit)
            self._interleave(stored, values[:, index].transpose(0, 1), gated)
            if factors is not None:
                if scales is None:
                    scales = self._arena.take((count, strips, factors.shape[1], STRIP_PANELS, lanes), factors.dtype)
                self._interleave(factors, scales[index].transpose(1, 2), gated)

        assert values is not None
        types = TYPES[stored.dtype], 0 if scales is None else TYPES[scales.dtype]
        integer_inputs = scales is not None and not self._exact
        fields = values, scales, *types, strips, matrix.inputs, values[0].nbytes, integer_inputs, matrix.hadamard
        return Panels(count, outputs, matrix.inputs, gated, fields)

    def _converted(self, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
        """The values and scales that the tiles will read."""
        source, inputs = matrix.values, matrix.inputs
        if self.shortens and not matrix.exact and source.dtype in (torch.float16, torch.bfloat16):
            values = torch.empty((len(source), inputs + -inputs % SHORT_PADDING), dtype=torch.int16)
            scales = torch.empty((len(source), -(-inputs // SHORT_GROUP_SIZE)), dtype=torch.float32)
            self._call("shorten", source.contiguous(), TYPES[source.dtype], len(source), inputs, values, scales)
            return values, scales
        if source.dtype == torch.bfloat16 and inputs % 2:
            return source.float(), None  # bfloat16 is read in pairs
        return source, matrix.scales

    def _interleave(self, rows: Tensor, panels: Tensor, gated: bool) -> None:
        """Copy rows into `[strips, panels, units, lanes]`. Gate and up panels alternate."""
        flipped = 0x80808080 if rows.dtype == torch.int8 else 0  # value + 128
        for offset, half in enumerate(halves := rows.contiguous().chunk(2 if gated else 1)):
            target, units = panels[:, offset :: len(halves)], panels.shape[2]
            layout = target, target.shape[1], *target.stride()[:3], target.itemsize
            self._call("interleave", half, len(half), units, *layout, flipped)
