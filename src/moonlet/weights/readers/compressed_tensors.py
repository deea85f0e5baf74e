"""compressed-tensors' symmetric int4 and int8: int32 words, lowest bits first, offset by half their range."""

import torch

from moonlet.errors import LoadError
from moonlet.kernels.formats import GROUP_SIZE, WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.checkpoint import Config
from moonlet.weights.source import Reader, Shape, Stored, StoredMatrix


def reader(config: Config) -> Reader | str:
    for group in config.get("config_groups", {}).values():
        if fault := _fault_in(group.get("format") or config.get("format"), group.get("weights") or {}):
            return f"compressed-tensors with {fault}"
    return _read


def _fault_in(format: str | None, weights: Config) -> str | None:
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


def _read(stored: Stored, module: str, shape: Shape) -> StoredMatrix | None:
    if not (packed := stored.entries.get(f"{module}.weight_packed")):
        return None
    outputs, inputs, given = shape[0], shape[-1], stored.entries.get(f"{module}.weight_scale")
    groups, bits = given.shape[-1] if given and given.shape else 1, 8 if packed.shape[1:] == (inputs // 4,) else 4
    if inputs % (groups * GROUP_SIZE):
        raise LoadError(f"{module} has {groups} groups for {inputs} inputs; moonlet needs multiples of 32.")
    words = stored.tensor(f"{module}.weight_packed", (outputs, inputs * bits // 32), [torch.int32])
    scales = stored.tensor(f"{module}.weight_scale", (outputs, groups))
    stored.ignore(f"{module}.weight_shape")

    def read(rows: slice) -> Matrix:
        """For int4 that is already our layout. A larger group becomes several of 32 with the same scale."""
        values, factors = words.read()[rows].view(torch.uint8), scales.read()[rows]
        repeats = inputs // GROUP_SIZE // groups
        values = values if bits == 4 else (values ^ 128).view(torch.int8)
        return Matrix.of(values, factors.repeat_interleave(repeats, dim=1) if repeats > 1 else factors)

    return StoredMatrix(WeightFormat(bits, scales.dtype), read)
