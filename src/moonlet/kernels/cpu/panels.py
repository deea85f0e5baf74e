"""Repacks matrices into the interleaved panels that `native/tiles.h` draws and reads."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.cpu.library import Field, Library
from moonlet.kernels.matrix import Matrix, MatrixSpec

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


class _Layout(NamedTuple):
    """Of one matrix: its values, and then its scales."""

    dtype: torch.dtype
    scale_dtype: torch.dtype
    strips: int
    value_bytes: int  # of one output
    groups: int  # of one output; 0 for floats
    scales_at: int
    end: int


class PanelPacker:
    """Unless it is to be `exact`, 16-bit floats become int16 where the processor multiplies those faster."""

    def __init__(self, call: Callable[..., None], library: Library, exact: bool) -> None:
        self._call, self._library, self._exact = call, library, exact
        self.shortens = library.prefers_shorts and not exact

    @property
    def version(self) -> str:
        return hashlib.sha256(self._library.path.read_bytes() + Path(__file__).read_bytes()).hexdigest()

    def nbytes(self, spec: MatrixSpec) -> int:
        end = self._layout(spec).end
        return end + -end % 64

    def write(self, matrix: Matrix, gated: bool, out: Tensor) -> None:
        layout, lanes = self._layout(matrix.spec(gated)), self._library.lanes
        values, scales = matrix.values, matrix.scales
        if layout.dtype == torch.int16:
            values = torch.empty((len(values), layout.value_bytes // 2), dtype=torch.int16)
            scales = torch.empty((len(values), layout.groups), dtype=torch.float32)
            source = matrix.values.contiguous(), TYPES[matrix.values.dtype], len(values), matrix.inputs
            self._call("shorten", *source, values, scales)
        unit = torch.int16 if layout.dtype == torch.float16 else torch.int32
        panels = out[: layout.scales_at].view(unit).view(STRIP_PANELS, layout.strips, -1, lanes)
        self._interleave(values.to(layout.dtype), panels.transpose(0, 1), gated)
        if scales is not None:
            panels = out[layout.scales_at : layout.end].view(scales.dtype).view(layout.strips, -1, STRIP_PANELS, lanes)
            self._interleave(scales, panels.transpose(1, 2), gated)

    def weight(self, spec: MatrixSpec, data: Tensor) -> Panels:
        layout = self._layout(spec)
        integer_inputs = layout.groups > 0 and not self._exact
        assert integer_inputs or not spec.format.hadamard
        places = data[:, : layout.scales_at], data[:, layout.scales_at :] if layout.groups else data
        stream_bytes, scale_bytes = layout.scales_at // STRIP_PANELS, layout.end - layout.scales_at
        strides = stream_bytes, stream_bytes // layout.strips, scale_bytes // layout.strips, data.stride(0)
        sizes = layout.strips, spec.inputs, *strides
        fields = *places, TYPES[layout.dtype], TYPES[layout.scale_dtype], *sizes, integer_inputs, spec.format.hadamard
        return Panels(len(data), spec.outputs // (2 if spec.gated else 1), spec.inputs, spec.gated, fields)

    def _layout(self, spec: MatrixSpec) -> _Layout:
        format, inputs, strip = spec.format, spec.inputs, STRIP_PANELS * self._library.lanes
        dtype, scale_dtype, size = format.values_dtype, format.dtype, inputs * format.bits // 8
        groups = inputs // format.group_size if format.group_size else 0
        if self.shortens and format.bits == 16 and not format.exact:
            dtype, scale_dtype, size = torch.int16, torch.float32, 2 * (inputs + -inputs % SHORT_PADDING)
            groups = math.ceil(inputs / SHORT_GROUP_SIZE)
        elif dtype == torch.bfloat16 and inputs % 2:  # it is read in pairs
            dtype, size = torch.float32, 4 * inputs
        strips = math.ceil(spec.outputs / strip)
        ends = strips * strip * size, strips * strip * (size + groups * scale_dtype.itemsize)
        return _Layout(dtype, scale_dtype, strips, size, groups, *ends)

    def _interleave(self, source: Tensor, panels: Tensor, gated: bool) -> None:
        """Copy `[outputs, units]` into `[strips, panels, units, lanes]`. Gate and up panels alternate."""
        flipped = 0x80808080 if source.dtype == torch.int8 else 0  # value + 128
        for offset, half in enumerate(halves := source.contiguous().chunk(2 if gated else 1)):
            target, units = panels[:, offset :: len(halves)], panels.shape[2]
            layout = target, target.shape[1], *target.stride()[:3], target.itemsize
            self._call("interleave", half, len(half), units, *layout, flipped)
