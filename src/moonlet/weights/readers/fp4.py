"""NVFP4 and MXFP4: E2M1 floats, two to a byte with the even input in the low half.

NVFP4  an E4M3 scale for 16 inputs, times ModelOpt's `weight_scale_2` or over compressed-tensors' `weight_global_scale`
MXFP4  a power of two for 32 inputs
"""

import torch

from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import rows_of
from moonlet.weights.quantization.scheme import MXFP4, NVFP4, Scheme
from moonlet.weights.source import E8M0, FileSource, Shape, StoredMatrix, StoredTensor


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    names = [name for name in (f"{module}.weight", f"{module}.weight_packed") if source.dtype(name) == torch.uint8]
    if not names:
        return None
    *outputs, inputs = shape
    codes = source.tensor(names[0], (*outputs, inputs // 2), [torch.uint8])
    if source.dtype(f"{module}.weight_scale") in E8M0:
        return _mxfp4(source, module, shape, codes)
    return _nvfp4(source, module, shape, codes)


def _mxfp4(source: FileSource, module: str, shape: Shape, codes: StoredTensor) -> StoredMatrix:
    *outputs, inputs = shape
    scales = source.tensor(f"{module}.weight_scale", (*outputs, -(-inputs // 32)), E8M0)

    def read_rows(rows: slice) -> Matrix:
        return Matrix(MXFP4, rows_of(codes.read(), rows), rows_of(scales.read(), rows).view(MXFP4.dtype))

    return StoredMatrix(MXFP4, read_rows)


def _nvfp4(source: FileSource, module: str, shape: Shape, codes: StoredTensor) -> StoredMatrix:
    *outputs, inputs = shape
    scales = source.tensor(f"{module}.weight_scale", (*outputs, -(-inputs // 16)), [NVFP4.dtype])
    is_divisor = source.dtype(f"{module}.weight_global_scale") is not None
    name = f"{module}.weight_global_scale" if is_divisor else f"{module}.weight_scale_2"
    global_scale = source.tensor(name, (1,) * len(source.shape(name)))  # one number, in a shape of any rank

    def read_rows(rows: slice) -> Matrix:
        row_codes = rows_of(codes.read(), rows)
        factor = global_scale.read().float().view(1, 1)
        if is_divisor:
            factor = 1 / factor
        return Matrix(NVFP4, row_codes, rows_of(scales.read(), rows), super_scales=factor.repeat(len(row_codes), 1))

    return StoredMatrix(NVFP4, read_rows)
