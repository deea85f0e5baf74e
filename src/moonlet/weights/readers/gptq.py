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
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.readers.words import bits_of, checked_groups, matrix_of, unpack, word_count
from moonlet.weights.source import FileSource, Shape, StoredMatrix


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    packed_shape = source.shape(f"{module}.qweight")
    # AWQ uses the same names, but its second dimension is packed.
    if not scheme.gptq_version or packed_shape[1:] != shape[:1]:
        return None
    outputs, inputs = shape[0], shape[-1]
    bits = bits_of(module, packed_shape[0], inputs)
    groups = count_groups(source, module)
    words = source.tensor(f"{module}.qweight", (word_count(inputs, bits), outputs), [torch.int32])
    zeros = source.tensor(f"{module}.qzeros", (groups, word_count(outputs, bits)), [torch.int32])
    scales = source.tensor(f"{module}.scales", (groups, outputs))
    g_idx = source.optional(f"{module}.g_idx", (inputs,), [torch.int32, torch.int64])
    source.ignore(f"{module}.bias")  # AutoGPTQ gave every module a bias of zeros

    group_size = scheme.group_size(module, inputs, groups)
    scattered = bool(g_idx and scheme.desc_act and groups > 1)
    format = WeightFormat(bits, scales.dtype, group_size, offsets=None if scheme.symmetric else "zero")

    def format_of(num_rows: int) -> WeightFormat:
        return replace(format, scatter=Scatter(groups, num_rows)) if scattered else format

    def read_rows(rows: slice) -> Matrix:
        zero_points = unpack(zeros.read(), bits, outputs)[:, rows].T
        if scheme.gptq_version == 1:
            # No quantizer makes a zero point past the last code, so the highest number is a 0 that wrapped around.
            zero_points = (zero_points + 1) & (2**bits - 1)
        others = offsets(module, format, zero_points)
        if g_idx and scattered:
            others["g_idx"] = checked_groups(module, g_idx.read(), groups)
        elif g_idx and (g_idx.read() != torch.arange(inputs) // (group_size or inputs)).any():
            raise LoadError(f"The groups of {module} are scattered, but its quantization config denies desc_act.")
        row_words = words.read()[:, rows].T
        return matrix_of(format_of(len(row_words)), row_words, inputs, scales.read()[:, rows].T, **others)

    return StoredMatrix(format_of(outputs), read_rows)


def count_groups(source: FileSource, module: str) -> int:
    """Returns 1 if the scales are missing, so that asking for them reports that."""
    shape = source.shape(f"{module}.scales")
    return shape[0] if shape else 1


def offsets(module: str, format: WeightFormat, zero_points: Tensor) -> dict[str, Tensor]:
    """Returns the zero points as an argument for `Matrix`. A symmetric format needs none, and has faster kernels."""
    if format.offsets:
        return {"offsets": zero_points}
    if (zero_points != 2 ** (format.bits - 1)).any():
        raise LoadError(
            f"The zero points of {module} are not symmetric; its quantization config has sym or the format wrong."
        )
    return {}
