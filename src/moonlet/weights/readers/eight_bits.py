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
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.source import E8M0, FLOATS, FileSource, Shape, StoredMatrix

log = logging.getLogger(__name__)

_BYTES = torch.float8_e4m3fn, torch.int8
_LARGEST_FACTOR = 16  # FP8 reaches 448, so one above this would stand for weights in the thousands


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    if source.dtype(f"{module}.weight") not in _BYTES:
        return None
    *stack, outputs, inputs = shape
    values = source.tensor(f"{module}.weight", shape, _BYTES)
    named_inverse = source.dtype(f"{module}.weight_scale_inv") is not None
    scale_name = f"{module}.weight_scale_inv" if named_inverse else f"{module}.weight_scale"
    scales = source.tensor(scale_name, source.shape(scale_name), (*FLOATS, *E8M0))

    blocks, groups = _scale_grid(scales.shape, len(stack))
    block_rows = next((rows for rows in (1, outputs, scheme.block_rows) if -(-outputs // rows) == blocks), None)
    if not block_rows or math.prod(scales.shape) != math.prod(stack) * blocks * groups:
        raise LoadError(f"{scale_name} has shape {list(scales.shape)}, which config.json does not explain.")

    fp8 = values.dtype == torch.float8_e4m3fn
    zeros = None if fp8 else source.optional(f"{module}.weight_zero_point", scales.shape, [torch.int8])
    if scales.dtype in E8M0:
        scale_dtype = torch.float8_e8m0fnu
    elif named_inverse:
        scale_dtype = torch.float32  # these may have to be inverted, which a narrower type would round
    else:
        scale_dtype = scales.dtype
    group_size = scheme.group_size(module, inputs, groups)
    format = WeightFormat(8, scale_dtype, group_size, fp8=fp8, offsets="zero" if zeros else None)

    def for_each_row(per_block: Tensor, rows: slice) -> Tensor:
        numbers = torch.arange(rows.start, rows.stop)
        matrix, row = numbers // outputs, numbers % outputs
        return per_block.reshape(-1, groups)[matrix * blocks + row // block_rows]

    def read_rows(rows: slice) -> Matrix:
        if scales.dtype in E8M0:
            factors = for_each_row(scales.read().view(torch.uint8), rows).view(scale_dtype)
        elif named_inverse:
            factors = for_each_row(_as_factors(scales.read().float()), rows)
        else:
            factors = for_each_row(scales.read(), rows)
        # A `Matrix` has unsigned zero points, and flipping the top bit adds 128.
        offsets = for_each_row(zeros.read(), rows).view(torch.uint8) ^ 128 if zeros else None
        return Matrix(format, rows_of(values.read(), rows), factors, offsets=offsets)

    return StoredMatrix(format, read_rows)


def _scale_grid(shape: Shape, stack_dimensions: int) -> tuple[int, int]:
    """Returns how many scales one matrix has along its outputs and along its inputs."""
    if len(shape) == 4:  # ModelOpt saves [blocks, 1, groups, 1]
        return shape[0], shape[2]
    blocks, groups, *_ = (*shape[stack_dimensions:], 1, 1)
    return blocks, groups


def _as_factors(scales: Tensor) -> Tensor:
    """Some checkpoints really store inverses as `weight_scale_inv`. Only the size of the numbers gives them away."""
    if scales.median() <= _LARGEST_FACTOR:
        return scales
    _warn_of_inverses()
    return torch.where(scales > 0, 1 / scales, 0)


@cache
def _warn_of_inverses() -> None:
    log.warning("This checkpoint's FP8 scales are far too large to be factors, so they are read as divisors.")
