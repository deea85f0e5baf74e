"""The quantized formats that checkpoints come in, and how each becomes a `Matrix`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moonlet.errors import LoadError
from moonlet.kernels.matrix import GROUP_SIZE, Matrix

_SUPPORTED = "moonlet reads symmetric int4 and int8 compressed-tensors (pack-quantized) and block-scaled fp8"


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, wherever it is nested. A format that we lack is refused by name."""
    found = _find(config)
    method = found.get("quant_method")
    if method == "compressed-tensors":
        for group in found.get("config_groups", {}).values():
            if fault := _fault_in(group.get("format") or found.get("format"), group.get("weights") or {}):
                raise LoadError(f"This checkpoint is compressed-tensors with {fault}; {_SUPPORTED}.")
    elif found and not (method == "fp8" and found.get("weight_block_size")):
        name = "fp8 without blocks" if method == "fp8" else method or found.get("quant_algo") or "an unnamed format"
        raise LoadError(f"This checkpoint is quantized as {name}; {_SUPPORTED}.")
    return found


def _find(config: Mapping[str, Any]) -> dict[str, Any]:
    nested = (_find(value) for value in config.values() if isinstance(value, dict))
    return config.get("quantization_config") or next(filter(None, nested), {})


def _fault_in(format: str | None, weights: Mapping[str, Any]) -> str | None:
    if format != "pack-quantized":
        return f"the format {format}"
    if weights.get("type", "int") != "int" or weights.get("num_bits") not in (4, 8):
        return f"{weights.get('type')}{weights.get('num_bits')} weights"
    if not weights.get("symmetric", True):
        return "asymmetric weights"
    if weights.get("actorder") in (True, "group", "dynamic"):
        return "reordered columns (actorder)"
    if (size := weights.get("group_size") or -1) > 0 and size % GROUP_SIZE:
        return f"groups of {size}"
    return None


def from_packed(words: Tensor, scales: Tensor, inputs: int) -> Matrix:
    """compressed-tensors keeps values in int32 words, lowest bits first, offset by half their range.

    For int4 that is already our layout. A larger group becomes several of 32 with the same scale.
    """
    values = words.view(torch.uint8)
    if values.shape[1] == inputs:
        values = (values ^ 128).view(torch.int8)
    repeats = inputs // GROUP_SIZE // scales.shape[1]
    return Matrix(values, scales.repeat_interleave(repeats, dim=1) if repeats > 1 else scales)


def from_fp8(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Matrix:
    """Despite its name, `weight_scale_inv` is what a block's values are multiplied by."""
    factors = scales.float().repeat_interleave(block[0], dim=0).repeat_interleave(block[1], dim=1)
    return Matrix(values.float() * factors[: values.shape[0], : values.shape[1]])
