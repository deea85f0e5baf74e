"""The matrices that `moonlet quantize` has rounded: the tensors of a `Matrix`, after the Hadamard transform.

They are in no backend's layout, so any machine and any number of ranks can read them.
"""

import torch
from torch import Tensor

from moonlet.kernels.formats import INT4, INT5, INT8, for_rounded_activations
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import rows_of
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.source import FileSource, Shape, StoredMatrix

# What each field of a `Matrix` is called within its module. A change here, or in these formats, needs a new version.
_NAMES = {
    "values": "weight",
    "high": "weight_high_bits",
    "scales": "weight_hadamard_scale",
    "super_scales": "weight_row_scale",
}


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    names = {field: f"{module}.{name}" for field, name in _NAMES.items()}
    values_dtype = source.dtype(names["values"])
    if not source.dtype(names["scales"]) or values_dtype not in (torch.int8, torch.uint8):
        return None
    if values_dtype == torch.int8:
        format = for_rounded_activations(INT8)
    else:
        format = for_rounded_activations(INT5 if source.dtype(names["high"]) else INT4)

    *outputs, inputs = shape
    tensors = {
        field: source.tensor(names[field], (*outputs, width), [dtype])
        for field, ((_, width), dtype) in format.tensors(1, inputs).items()
    }

    def read_rows(rows: slice) -> Matrix:
        return Matrix(format, **{field: rows_of(tensor.read(), rows) for field, tensor in tensors.items()})

    return StoredMatrix(format, read_rows)


def stored_tensors(module: str, shape: Shape, matrix: Matrix) -> dict[str, Tensor]:
    """Returns what `read` takes for a module of this shape. `matrix` has all its rows."""
    return {f"{module}.{_NAMES[field]}": tensor.reshape(*shape[:-1], -1) for field, tensor in matrix.tensors.items()}
