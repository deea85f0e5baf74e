"""NVFP4 and MXFP4: E2M1 floats, two to a byte with the even input in the low half.

NVFP4  an E4M3 scale for 16 inputs, times ModelOpt's `weight_scale_2` or over compressed-tensors' `weight_global_scale`
MXFP4  a power of two for 32 inputs
"""

import torch

from moonlet.kernels.formats import E2M1, ROW, WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import rows_of
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.source import E8M0, FileSource, Shape, StoredMatrix

NVFP4 = WeightFormat(4, torch.float8_e4m3fn, 16, table=E2M1, super_size=ROW, super_dtype=torch.float32)
MXFP4 = WeightFormat(4, torch.float8_e8m0fnu, 32, table=E2M1)


def read(scheme: Scheme, stored: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    names = [name for name in (f"{module}.weight", f"{module}.weight_packed") if stored.dtype(name) == torch.uint8]
    if not names:
        return None
    *outputs, inputs = shape
    values = stored.tensor(names[0], (*outputs, inputs // 2), [torch.uint8])
    if stored.dtype(f"{module}.weight_scale") in E8M0:
        powers = stored.tensor(f"{module}.weight_scale", (*outputs, -(-inputs // 32)), E8M0)
        return StoredMatrix(
            MXFP4,
            lambda rows: Matrix(MXFP4, rows_of(values.read(), rows), rows_of(powers.read(), rows).view(MXFP4.dtype)),
        )

    scales = stored.tensor(f"{module}.weight_scale", (*outputs, -(-inputs // 16)), [NVFP4.dtype])
    divides = stored.dtype(f"{module}.weight_global_scale") is not None
    name = f"{module}.weight_global_scale" if divides else f"{module}.weight_scale_2"
    overall = stored.tensor(name, (1,) * len(stored.shape(name)))

    def read(rows: slice) -> Matrix:
        codes, factor = rows_of(values.read(), rows), overall.read().float().view(1, 1)
        factors = (1 / factor if divides else factor).repeat(len(codes), 1)
        return Matrix(NVFP4, codes, rows_of(scales.read(), rows), super_scales=factors)

    return StoredMatrix(NVFP4, read)
