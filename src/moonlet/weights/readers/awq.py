"""AutoAWQ's GEMM layout, which AutoRound writes too. weight = (code - zero point) * scale

qweight  [inputs, words]  4 bits, packed along the outputs in a shuffled order
qzeros   [groups, words]  likewise
scales   [groups, outputs]
"""

import torch
from torch import Tensor

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.readers.gptq import count_groups, offsets
from moonlet.weights.readers.words import unpack
from moonlet.weights.source import FileSource, Shape, StoredMatrix

_NIBBLE_OF_OUTPUT = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # where each of a word's eight outputs is


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    if not source.shape(f"{module}.qweight"):
        return None
    outputs, inputs = shape[0], shape[-1]
    groups = count_groups(source, module)
    words = source.tensor(f"{module}.qweight", (inputs, outputs // 8), [torch.int32])
    zeros = source.tensor(f"{module}.qzeros", (groups, outputs // 8), [torch.int32])
    scales = source.tensor(f"{module}.scales", (groups, outputs))
    group_size = scheme.group_size(module, inputs, groups)
    format = WeightFormat(4, scales.dtype, group_size, offsets=None if scheme.symmetric else "zero")

    def read_rows(rows: slice) -> Matrix:
        others = offsets(module, format, _codes(zeros.read(), rows))
        return Matrix.from_codes(format, _codes(words.read(), rows), scales.read()[:, rows].T, **others)

    return StoredMatrix(format, read_rows)


def _codes(words: Tensor, rows: slice) -> Tensor:
    """Unpacks these outputs from `[n, words]`, and returns `[outputs, n]`."""
    first_word = rows.start // 8
    words = words[:, first_word : -(-rows.stop // 8)]
    nibbles = unpack(words, 4, 8 * words.shape[1]).T.contiguous()
    outputs = torch.arange(rows.start, rows.stop)
    return nibbles[8 * (outputs // 8 - first_word) + _NIBBLE_OF_OUTPUT[outputs % 8]]
