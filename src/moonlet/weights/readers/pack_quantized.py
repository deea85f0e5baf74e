"""compressed-tensors' packed integers. weight = (code - zero point) * scale

weight_packed      [outputs, words]   packed along the inputs
weight_scale       [outputs, groups]
weight_zero_point  [words, groups]    packed along the outputs; without it, the middle code
weight_g_idx       [inputs]           the group of each, where `actorder` scatters them
"""

from dataclasses import replace

import torch
from torch import Tensor

from moonlet.kernels.formats import Scatter, WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import rows_of
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.readers.words import bits_of, checked_groups, matrix_of, unpack, word_count
from moonlet.weights.source import FileSource, Shape, StoredMatrix


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    packed_shape = source.shape(f"{module}.weight_packed")
    if not packed_shape:
        return None
    *stack, outputs, inputs = shape
    bits = bits_of(module, packed_shape[-1], inputs)
    scale_shape = source.shape(f"{module}.weight_scale")
    groups = scale_shape[-1] if len(scale_shape) > 1 else 1
    has_one_scale = scale_shape == (1,)

    words = source.tensor(f"{module}.weight_packed", (*stack, outputs, word_count(inputs, bits)), [torch.int32])
    scales = source.tensor(f"{module}.weight_scale", (1,) if has_one_scale else (*stack, outputs, groups))
    zeros = source.optional(f"{module}.weight_zero_point", (word_count(outputs, bits), groups), [torch.int32])
    g_idx = source.optional(f"{module}.weight_g_idx", (inputs,), [torch.int32])
    source.ignore(f"{module}.weight_shape")
    group_size = scheme.group_size(module, inputs, groups)
    format = WeightFormat(bits, scales.dtype, group_size, offsets="zero" if zeros else None)

    def format_of(num_rows: int) -> WeightFormat:
        return replace(format, scatter=Scatter(groups, num_rows)) if g_idx else format

    def read_rows(rows: slice) -> Matrix:
        others: dict[str, Tensor] = {}
        if zeros:
            others["offsets"] = unpack(zeros.read().T, bits, outputs)[:, rows].T
        if g_idx:
            others["g_idx"] = checked_groups(module, g_idx.read(), groups)
        row_scales = rows_of(scales.read().expand(*stack, outputs, groups), rows)
        return matrix_of(format_of(len(row_scales)), rows_of(words.read(), rows), inputs, row_scales, **others)

    return StoredMatrix(format_of(outputs), read_rows)
