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
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.readers.words import bits_of, checked_groups, matrix_of, unpack, word_count
from moonlet.weights.source import FileSource, Shape, StoredMatrix


def read(scheme: Scheme, stored: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    if not (packed := stored.shape(f"{module}.weight_packed")):
        return None
    *stack, outputs, inputs = shape
    bits, given = bits_of(module, packed[-1], inputs), stored.shape(f"{module}.weight_scale")
    groups = given[-1] if len(given) > 1 else 1
    words = stored.tensor(f"{module}.weight_packed", (*stack, outputs, word_count(inputs, bits)), [torch.int32])
    scales = stored.tensor(f"{module}.weight_scale", (1,) if given == (1,) else (*stack, outputs, groups))
    zeros = stored.optional(f"{module}.weight_zero_point", (word_count(outputs, bits), groups), [torch.int32])
    g_idx = stored.optional(f"{module}.weight_g_idx", (inputs,), [torch.int32])
    stored.ignore(f"{module}.weight_shape")
    size = scheme.group_size(module, inputs, groups)
    format = WeightFormat(bits, scales.dtype, size, offsets="zero" if zeros else None)

    def with_rows(count: int) -> WeightFormat:
        return replace(format, scatter=Scatter(groups, count)) if g_idx else format

    def read(rows: slice) -> Matrix:
        others: dict[str, Tensor] = {}
        if zeros:
            others["offsets"] = unpack(zeros.read().T, bits, outputs)[:, rows].T
        if g_idx:
            others["g_idx"] = checked_groups(module, g_idx.read(), groups)
        factors = rows_of(scales.read().expand(*stack, outputs, groups), rows)
        return matrix_of(with_rows(len(factors)), rows_of(words.read(), rows), inputs, factors, **others)

    return StoredMatrix(with_rows(outputs), read)
