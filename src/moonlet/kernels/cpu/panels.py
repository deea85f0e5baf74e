"""Repacks matrices into the interleaved panels that `native/weight.h` draws."""

import hashlib
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.cpu import fp8, sorted_columns
from moonlet.kernels.cpu.library import Field, Library
from moonlet.kernels.formats import GROUP_SIZE, INT4, INT5, for_rounded_activations
from moonlet.kernels.matrix import Matrix, MatrixSpec, pack_codes, unpack_codes

STRIP_PANELS = 4
# These two are as in blocks.h.
SHORT_GROUP_SIZE = 256
SHORT_PADDING = 16
_TYPES = "float32", "float16", "bfloat16", "int8", "uint8", "int16", "float8_e4m3fn", "float8_e8m0fnu"  # `Type` in op.h
TYPES = {getattr(torch, name): number for number, name in enumerate(_TYPES)}
_RECORD = "scales", "offsets", "super_scales", "super_minimums"
_ROW_SCALED = for_rounded_activations(INT4), for_rounded_activations(INT5)
_SORTED_FLAG_BYTES = 8


@dataclass(frozen=True)
class Panels:
    count: int
    outputs: int
    inputs: int
    gated: bool
    fields: tuple[Field, ...]  # `Weight` in weight.h
    spec: MatrixSpec
    data: Tensor  # [matrices, bytes]
    places: Tensor | None
    row_scaled: bool  # only products read this layout. A table of embeddings has 8 bits or more


class _PanelLayout(NamedTuple):
    """The bytes of one matrix are its values, a record for each strip, and its `g_idx` or its columns' order."""

    dtype: torch.dtype  # uint8 for all codes
    strips: int
    value_bytes: int  # of one output
    places: dict[str, slice]  # in a record
    record_bytes: int
    records_at: int
    records_end: int
    end: int
    unit: torch.dtype  # an integer or a float of the size that a lane loads at a time
    recodes_fp8: bool  # see fp8.h
    row_scaled: bool  # see row_scaled_tile.h
    pairs_groups: bool


class PanelPacker:
    """Unless it is to be `exact`, 16-bit floats and FP8 become int16 where the processor multiplies those faster."""

    def __init__(self, call: Callable[..., None], library: Library, exact: bool) -> None:
        self._call = call
        self._library = library
        self._exact = exact
        self.shortens = library.prefers_shorts and not exact

    @property
    def version(self) -> str:
        files = self._library.path, __file__, fp8.__file__, sorted_columns.__file__
        return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()

    def nbytes(self, spec: MatrixSpec) -> int:
        end = self._layout(spec).end
        return end + -end % 64

    def write(self, matrix: Matrix, gated: bool, out: Tensor) -> None:
        spec = matrix.spec(gated)
        lanes = self._library.lanes
        format = spec.format
        layout = self._layout(spec)
        if format.scatter:
            matrix = self._write_order(matrix, out[layout.records_end : layout.end])
        tensors = self._converted(matrix, layout)

        values = out[: layout.records_at].view(STRIP_PANELS, layout.strips, -1).transpose(0, 1)
        if layout.dtype == torch.uint8:
            groups = values.view(torch.int32).unflatten(2, (-1, format.bits, lanes))
            low, high = groups.split([format.low_bits, format.high_bits], dim=3)
            self._interleave(tensors["values"], low, gated, format.low_bits, layout.pairs_groups)
            if format.high_bits:
                self._interleave(tensors["high"], high, gated, format.high_bits, layout.pairs_groups)
        else:
            units = values.view(layout.unit).unflatten(2, (1, -1, lanes))
            self._interleave(tensors["values"].to(layout.dtype), units, gated)

        records = out[layout.records_at : layout.records_end].view(layout.strips, layout.record_bytes)
        for name, place in layout.places.items():
            if name == "g_idx":
                records[:, place].view(torch.int32).copy_(self._g_idx_distances(spec, layout))
            else:
                unit = _record_unit(name, tensors[name].dtype, layout)
                part = records[:, place].view(unit).unflatten(1, (-1, STRIP_PANELS, 1, lanes))
                self._interleave(tensors[name], part.transpose(1, 2), gated)

    def read(self, spec: MatrixSpec, data: Tensor) -> Matrix:
        """Undoes `write` in plain torch, on the device that the bytes are on."""
        format = spec.format
        layout = self._layout(spec)
        lanes = self._library.lanes
        kinds = {name: dtype for name, (_, dtype) in format.tensors(spec.outputs, spec.inputs).items()}
        values = data[: layout.records_at].view(STRIP_PANELS, layout.strips, -1).transpose(0, 1)
        if layout.dtype == torch.uint8:
            groups = values.unflatten(2, (-1, format.bits, lanes, 4))
            if layout.pairs_groups:  # the groups of a pair change places with the halves of a word
                groups = groups.unflatten(5, (2, 2)).unflatten(2, (-1, 2)).transpose(3, 6).flatten(6).flatten(2, 3)
            tensors = {"values": _codes(_rows(groups[:, :, :, : format.low_bits], spec), format.low_bits)}
            tensors["values"] = tensors["values"].view(format.values_dtype)
            if format.high_bits:
                tensors["high"] = _codes(_rows(groups[:, :, :, format.low_bits :], spec), format.high_bits)
        else:
            units = values.unflatten(2, (1, -1, lanes, layout.unit.itemsize))
            tensors = {"values": _rows(units, spec).view(layout.dtype)}

        records = data[layout.records_at : layout.records_end].view(layout.strips, layout.record_bytes)
        for name, place in layout.places.items():
            if name == "g_idx":
                g_idx = data[layout.records_end + _SORTED_FLAG_BYTES : layout.end]
                tensors[name] = g_idx.view(torch.int16).view(-1, spec.inputs)
            else:
                dtype = kinds[name] if layout.dtype == torch.uint8 else torch.float32
                unit = _record_unit(name, dtype, layout)
                part = records[:, place].unflatten(1, (-1, STRIP_PANELS, 1, lanes, unit.itemsize))
                tensors[name] = _rows(part.transpose(1, 2), spec).view(dtype)
        if layout.recodes_fp8:
            tensors = {"values": fp8.to_e4m3(tensors["values"]), "scales": tensors["scales"] * fp8.SHORTS_PER_UNIT}
        elif format.fp8:
            tensors["scales"] = tensors["scales"] / 256
        if layout.dtype == torch.int16:
            scales = tensors["scales"].repeat_interleave(SHORT_GROUP_SIZE, dim=1)
            tensors["values"] = tensors["values"][:, : spec.inputs] * scales[:, : spec.inputs]
        tensors = {name: tensors[name].to(dtype) for name, dtype in kinds.items()}
        if format.scatter and data[layout.records_end : layout.records_end + _SORTED_FLAG_BYTES].any():
            return sorted_columns.unsort_columns(format, tensors, tensors["g_idx"][0].long() & 0xFFFF)
        return Matrix(format, **tensors)

    def weight(self, spec: MatrixSpec, data: Tensor, places: Tensor | None = None) -> Panels:
        format = spec.format
        layout = self._layout(spec)
        integer_inputs = (layout.dtype in (torch.uint8, torch.int16) or layout.recodes_fp8) and not self._exact
        assert integer_inputs or not format.hadamard
        starts = data[:, : layout.records_at], data[:, layout.records_at :] if layout.record_bytes else data
        stream_bytes = layout.records_at // STRIP_PANELS
        strides = stream_bytes, stream_bytes // layout.strips, layout.record_bytes, data.stride(0)
        sizes = layout.strips, spec.inputs, *strides
        fields = *starts, TYPES[layout.dtype], *sizes, integer_inputs, format.hadamard, *_coding(spec, layout)
        count = len(data if places is None else places)
        outputs = spec.outputs // (2 if spec.gated else 1)
        return Panels(count, outputs, spec.inputs, spec.gated, fields, spec, data, places, layout.row_scaled)

    def _layout(self, spec: MatrixSpec) -> _PanelLayout:
        format = spec.format
        inputs = spec.inputs
        strip = STRIP_PANELS * self._library.lanes
        dtype = format.values_dtype
        size = inputs * format.bits // 8
        tensors = format.tensors(spec.outputs, inputs)
        row_bytes = {name: shape[1] * kind.itemsize for name, (shape, kind) in tensors.items()}
        parts = {name: strip * row_bytes[name] for name in _RECORD if name in tensors}
        g_idx_bytes = 0
        if format.fp8:
            parts["scales"] *= 4 // format.dtype.itemsize  # as float32
        elif format.quantized:
            dtype = torch.uint8
        elif self.shortens and format.bits == 16 and not format.exact:
            dtype = torch.int16
            size = 2 * (inputs + -inputs % SHORT_PADDING)
            parts["scales"] = strip * 4 * math.ceil(inputs / SHORT_GROUP_SIZE)
        elif dtype == torch.bfloat16 and inputs % 2:  # it is read in pairs
            dtype = torch.float32
            size = 4 * inputs
        if format.scatter:
            parts["g_idx"] = 4 * STRIP_PANELS
            g_idx_bytes = _SORTED_FLAG_BYTES + spec.outputs // format.scatter.outputs * row_bytes["g_idx"]
        borders = list(accumulate(parts.values(), initial=0))
        strips = math.ceil(spec.outputs / strip)
        places = dict(zip(parts, map(slice, borders, borders[1:]), strict=True))
        records_at, records_end, end = accumulate([strips * strip * size, strips * borders[-1], g_idx_bytes])
        recodes_fp8 = format.fp8 and self.shortens
        row_scaled = format in _ROW_SCALED and inputs % (2 * GROUP_SIZE) == 0
        return _PanelLayout(
            dtype=dtype,
            strips=strips,
            value_bytes=size,
            places=places,
            record_bytes=borders[-1],
            records_at=records_at,
            records_end=records_end,
            end=end,
            unit=torch.int32 if recodes_fp8 or dtype in (torch.bfloat16, torch.int16) else dtype,
            recodes_fp8=recodes_fp8,
            row_scaled=row_scaled,
            pairs_groups=row_scaled and not self._library.has_dots,
        )

    def _write_order(self, matrix: Matrix, out: Tensor) -> Matrix:
        """Writes what follows the records, and returns the matrix with its columns in the order to store them in."""
        assert matrix.g_idx is not None
        order = None if self._exact else sorted_columns.sorting_order(matrix)
        out[:_SORTED_FLAG_BYTES].view(torch.int64).fill_(order is not None)
        indices = out[_SORTED_FLAG_BYTES:].view(torch.int16).view(matrix.g_idx.shape)
        indices.copy_(matrix.g_idx if order is None else order)
        return matrix if order is None else sorted_columns.sort_columns(matrix, order)

    def _converted(self, matrix: Matrix, layout: _PanelLayout) -> dict[str, Tensor]:
        """The tensors with the numbers that the kernels read, still row by row."""
        if layout.dtype == torch.int16:
            return self._shorten(matrix, layout)
        if layout.recodes_fp8:
            return self._recode_fp8(matrix)
        tensors = matrix.tensors
        if matrix.format.fp8:
            tensors["scales"] = tensors["scales"].float() * 256  # see `load_256th`
        return tensors

    def _recode_fp8(self, matrix: Matrix) -> dict[str, Tensor]:
        assert matrix.scales is not None
        values = torch.empty(matrix.values.shape, dtype=matrix.values.dtype)
        doublings = torch.empty(matrix.scales.shape, dtype=torch.uint8)
        source = matrix.values.contiguous(), doublings.numel(), values.numel() // doublings.numel()
        # `read` returns scales in their own type, and a float16 would lose bits if it were halved often.
        most_doublings = 0 if matrix.scales.dtype == torch.float16 else fp8.MOST_DOUBLINGS
        self._call("recode_fp8", *source, fp8.recoding_tables(), most_doublings, values, doublings)
        return {"values": values, "scales": matrix.scales.float() / (fp8.SHORTS_PER_UNIT * 2.0**doublings)}

    def _shorten(self, matrix: Matrix, layout: _PanelLayout) -> dict[str, Tensor]:
        outputs, inputs = matrix.values.shape
        values = torch.empty((outputs, layout.value_bytes // 2), dtype=torch.int16)
        scales = torch.empty((outputs, math.ceil(inputs / SHORT_GROUP_SIZE)), dtype=torch.float32)
        self._call("shorten", matrix.values.contiguous(), TYPES[matrix.values.dtype], outputs, inputs, values, scales)
        return {"values": values, "scales": scales}

    def _g_idx_distances(self, spec: MatrixSpec, layout: _PanelLayout) -> Tensor:
        """`[strips, panels]`: the bytes from a strip's record to the `g_idx` of each of its panels."""
        assert spec.format.scatter
        panels = torch.arange(layout.strips * STRIP_PANELS).view(-1, STRIP_PANELS)
        lanes = self._library.lanes
        rows = panels // 2 * lanes + panels % 2 * (spec.outputs // 2) if spec.gated else panels * lanes
        runs = rows.clamp(max=spec.outputs - 1) // spec.format.scatter.outputs
        to_records_end = (layout.strips - panels // STRIP_PANELS) * layout.record_bytes
        return to_records_end + _SORTED_FLAG_BYTES + runs * 2 * spec.inputs

    def _interleave(self, source: Tensor, panels: Tensor, gated: bool, code_bits: int = 0, pairs: bool = False) -> None:
        """Copy `[outputs, units]` into `[strips, panels, runs, units, lanes]`. Gate and up panels alternate."""
        halves = source.contiguous().chunk(2 if gated else 1)
        for offset, half in enumerate(halves):
            target = panels[:, offset :: len(halves)]
            layout = target, target.shape[1], *target.stride()[:3], target.itemsize
            self._call("interleave", half, len(half), *target.shape[2:4], *layout, code_bits, pairs)


def _record_unit(name: str, dtype: torch.dtype, layout: _PanelLayout) -> torch.dtype:
    """A lane loads the int8 scales of a pair of groups together."""
    return torch.int16 if name == "scales" and layout.pairs_groups else dtype


def _rows(panels: Tensor, spec: MatrixSpec) -> Tensor:
    """`[outputs, bytes]` from `[strips, panels, runs, units, lanes, bytes]`."""
    count = 2 if spec.gated else 1
    halves = (panels[:, offset::count].movedim(4, 2).flatten(3).flatten(0, 2) for offset in range(count))
    return torch.cat([half[: spec.outputs // count] for half in halves])


def _codes(words: Tensor, bits: int) -> Tensor:
    """In the order of their inputs, from that which `codes.h` draws."""
    if bits == 8:
        return words ^ 128
    return pack_codes(unpack_codes(words, bits).unflatten(1, (-1, 4, 8 // bits)).transpose(2, 3).flatten(1), bits)


def _coding(spec: MatrixSpec, layout: _PanelLayout) -> tuple[Field, ...]:
    """`Coding` in weight.h."""
    format = spec.format
    step = spec.format.level_step
    assert (not format.table or format.bits in (3, 4)) and format.nibble_scales == (format.dtype == torch.uint8)
    table = struct.unpack("2q", bytes(int(level / step) + 128 for level in format.table or ()).ljust(16, b"\0"))
    levels = format.bits, *table, step, 128 if format.table else 2 ** (format.bits - 1)
    kinds = (None, "zero", "minimum").index(format.offsets), TYPES[format.dtype], TYPES[format.super_dtype]
    groups = format.tensors(spec.outputs, spec.inputs)["scales"][0][1] if format.quantized else 0
    group_size = SHORT_GROUP_SIZE if layout.dtype == torch.int16 else format.group_size
    shifts = (size.bit_length() - 1 if size else 30 for size in (group_size, format.super_size))
    starts = (layout.places.get(name, slice(0, 0)).start for name in (*_RECORD[1:], "g_idx"))
    return *levels, *kinds, groups, *shifts, *starts, layout.row_scaled
