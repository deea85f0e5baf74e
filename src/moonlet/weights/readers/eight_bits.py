"""A byte for each weight, FP8 or int8, times a scale for the matrix, or for each output, group or block.

The scale is `weight_scale`, or DeepSeek-V3's `weight_scale_inv`, which multiplies in spite of its name.
"""

import logging
import math
from functools import cache

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import rows_of
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.source import E8M0, FLOATS, FileSource, Shape, StoredMatrix

log = logging.getLogger(__name__)

_BYTES = torch.float8_e4m3fn, torch.int8
_LARGEST_FACTOR = 16  # FP8 reaches 448, so one above this would stand for weights in the thousands


def read(scheme: Scheme, stored: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    if stored.dtype(f"{module}.weight") not in _BYTES:
        return None
    *stack, outputs, inputs = shape
    values = stored.tensor(f"{module}.weight", shape, _BYTES)
    inverse = stored.dtype(f"{module}.weight_scale_inv") is not None
    name = f"{module}.weight_scale{'_inv' * inverse}"
    scales = stored.tensor(name, given := stored.shape(name), (*FLOATS, *E8M0))

    # ModelOpt's blocks are [blocks, 1, groups, 1].
    blocks, groups = (*(given[::2] if len(given) == 4 else given[len(stack) :]), 1, 1)[:2]
    height = next((n for n in (1, outputs, scheme.block_rows) if -(-outputs // n) == blocks), None)
    if not height or math.prod(given) != math.prod(stack) * blocks * groups:
        raise LoadError(f"{name} has shape {list(given)}, which config.json does not explain.")
    fp8 = values.dtype == torch.float8_e4m3fn
    zeros = None if fp8 else stored.optional(f"{module}.weight_zero_point", given, [torch.int8])
    dtype = torch.float8_e8m0fnu if scales.dtype in E8M0 else torch.float32 if inverse else scales.dtype
    size = scheme.group_size(module, inputs, groups)
    format = WeightFormat(8, dtype, size, fp8=fp8, offsets="zero" if zeros else None)

    def spread(tensor: Tensor, rows: slice) -> Tensor:
        numbers = torch.arange(rows.start, rows.stop)
        return tensor.reshape(-1, groups)[numbers // outputs * blocks + numbers % outputs // height]

    def read(rows: slice) -> Matrix:
        if scales.dtype in E8M0:
            factors = spread(scales.read().view(torch.uint8), rows).view(dtype)
        else:
            factors = spread(_as_factors(scales.read().float()) if inverse else scales.read(), rows)
        offsets = spread(zeros.read(), rows).view(torch.uint8) ^ 128 if zeros else None
        return Matrix(format, rows_of(values.read(), rows), factors, offsets=offsets)

    return StoredMatrix(format, read)


def _as_factors(scales: Tensor) -> Tensor:
    """Some copies take the name `weight_scale_inv` at its word. Only the size of their scales gives them away."""
    if scales.median() <= _LARGEST_FACTOR:
        return scales
    _say_inverted()
    return torch.where(scales > 0, 1 / scales, 0)


@cache
def _say_inverted() -> None:
    log.warning("This checkpoint's FP8 scales are far too large to be factors, so they are read as divisors.")
