"""GPTQ, which AutoRound writes too. weight = (code - zero point) * scale

qweight  [words, outputs]  packed along the inputs
qzeros   [groups, words]   packed along the outputs; version 1 stores each less 1
scales   [groups, outputs]
g_idx    [inputs]          the group of each, if it is there
"""

from dataclasses import replace

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import Scatter, WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.readers.words import bits_of, checked_groups, matrix_of, unpack, word_count
from moonlet.weights.source import FileSource, Shape, StoredMatrix


def read(scheme: Scheme, stored: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    if not scheme.gptq_version or (packed := stored.shape(f"{module}.qweight"))[1:] != shape[:1]:
        return None
    outputs, inputs = shape[0], shape[-1]
    bits, groups = bits_of(module, packed[0], inputs), (stored.shape(f"{module}.scales") or (1,))[0]
    words = stored.tensor(f"{module}.qweight", (word_count(inputs, bits), outputs), [torch.int32])
    zeros = stored.tensor(f"{module}.qzeros", (groups, word_count(outputs, bits)), [torch.int32])
    scales = stored.tensor(f"{module}.scales", (groups, outputs))
    g_idx = stored.optional(f"{module}.g_idx", (inputs,), [torch.int32, torch.int64])
    stored.ignore(f"{module}.bias")  # AutoGPTQ gave every module one, of zeros

    size, scattered = scheme.group_size(module, inputs, groups), bool(g_idx and scheme.desc_act and groups > 1)
    format = WeightFormat(bits, scales.dtype, size, offsets=None if scheme.symmetric else "zero")

    def with_rows(count: int) -> WeightFormat:
        return replace(format, scatter=Scatter(groups, count)) if scattered else format

    def read(rows: slice) -> Matrix:
        # No quantizer makes a zero point past the last code, so version 1's highest number is a 0 that wrapped.
        points = unpack(zeros.read(), bits, outputs)[:, rows].T + (scheme.gptq_version == 1) & 2**bits - 1
        others = offsets(module, format, points)
        if g_idx and scattered:
            others["g_idx"] = checked_groups(module, g_idx.read(), groups)
        elif g_idx and (g_idx.read() != torch.arange(inputs) // (size or inputs)).any():
            raise LoadError(f"The groups of {module} are scattered, but its quantization config denies desc_act.")
        return matrix_of(with_rows(len(points)), words.read()[:, rows].T, inputs, scales.read()[:, rows].T, **others)

    return StoredMatrix(with_rows(outputs), read)


def offsets(module: str, format: WeightFormat, zero_points: Tensor) -> dict[str, Tensor]:
    """For a `Matrix`. A symmetric one needs none, and has the faster kernels."""
    if format.offsets:
        return {"offsets": zero_points}
    if (zero_points != 2 ** (format.bits - 1)).any():
        raise LoadError(
            f"The zero points of {module} are not symmetric; its quantization config has sym or the format wrong."
        )
    return {}
