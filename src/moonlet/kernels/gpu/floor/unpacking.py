"""Turns a tile of quantized weights into floats, with torch's own kernels."""

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.gpu.arrangement import Arranged
from moonlet.kernels.transfer import upload

Selection = slice | Tensor  # consecutive indices, or int64 ones on the device


class Unpacker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A graph cannot copy from the host, so a table is uploaded once, by the run that comes before any recording.
        self._tables: dict[tuple[float, ...], Tensor] = {}

    def tile(self, weight: Arranged, matrices: Selection, rows: Selection, dtype: torch.dtype) -> Tensor:
        """Returns `[matrices, rows, inputs]`. Each weight is worked out in float32 and rounded once, as it is written.

        Floats that already have the type are returned as a view, if both selections are slices.
        """
        format = weight.format
        parts = {
            name: _select(_select(tensor, 1, rows), 0, matrices)
            for name, tensor in weight.tensors.items()
            if name != "g_idx"
        }
        if not format.quantized:
            return parts["values"].to(dtype)

        levels = self._levels(weight, parts, dtype)
        scales, shifts = _scales_and_shifts(weight, parts)
        tile = levels.new_empty(levels.shape, dtype=dtype)
        if format.scatter:
            runs = _select(torch.arange(weight.values.shape[1], device=self._device), 0, rows) // format.scatter.outputs
            groups = _select(weight.tensors["g_idx"], 0, matrices).index_select(1, runs).long()
            return torch.addcmul(shifts.gather(2, groups), levels, scales.gather(2, groups), out=tile)
        by_group = scales.shape[2], -1
        torch.addcmul(
            shifts[..., None], levels.unflatten(2, by_group), scales[..., None], out=tile.unflatten(2, by_group)
        )
        return tile

    def _levels(self, weight: Arranged, parts: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        """Integer codes are returned as they are stored, and small floats and entries of tables as their values."""
        format = weight.format
        codes = weight.codes(parts["values"], format.low_bits)
        if format.high_bits:
            codes = codes | weight.codes(parts["high"], format.high_bits) << format.low_bits
        if format.fp8:
            return codes.view(format.values_dtype).to(dtype)
        if format.table:
            if format.table not in self._tables:
                self._tables[format.table] = upload(np.array(format.table, np.float16), self._device)
            return self._tables[format.table].index_select(0, codes.flatten().int()).view(codes.shape)
        return codes.view(torch.int8)


def _select(tensor: Tensor, dim: int, selection: Selection) -> Tensor:
    if isinstance(selection, slice):
        return tensor[:, selection] if dim else tensor[selection]
    if tensor.itemsize == 1:  # Not every device can index 8-bit floats.
        return tensor.view(torch.uint8).index_select(dim, selection).view(tensor.dtype)
    return tensor.index_select(dim, selection)


def _scales_and_shifts(weight: Arranged, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns float32 `[matrices, rows, groups]`, such that a weight is level * scale + shift."""
    format = weight.format
    scales = parts["scales"]
    offsets = parts.get("offsets")
    if format.nibble_scales:
        offsets = scales >> 4 & 15
        scales = scales & 15
    scales = _times_super(scales, parts.get("super_scales"))

    if offsets is None:
        is_centred = format.bits == 8 or format.table
        return scales, scales * (0 if is_centred else -(2 ** (format.bits - 1)))
    stored_less = 128 if format.bits == 8 else 0
    if format.offsets == "zero":
        return scales, (stored_less - offsets.float()) * scales
    return scales, stored_less * scales - _times_super(offsets, parts.get("super_minimums"))


def _times_super(groups: Tensor, factors: Tensor | None) -> Tensor:
    if factors is None:
        return groups.float()
    return (groups.float().unflatten(2, (factors.shape[2], -1)) * factors.float()[..., None]).flatten(2)
