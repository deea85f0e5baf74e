"""AutoAWQ's GEMM layout, which AutoRound writes too. weight = (code - zero point) * scale

qweight  [inputs, words]  4 bits, packed along the outputs in a shuffled order
qzeros   [groups, words]  likewise
scales   [groups, outputs]
"""

import torch
from torch import Tensor

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.readers.gptq import offsets
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.readers.words import unpack
from moonlet.weights.source import FileSource, Shape, StoredMatrix

_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # of a word's eight outputs


def read(scheme: Scheme, stored: FileSource, module: str, shape: Shape) -> StoredMatrix | None:
    if not stored.shape(f"{module}.qweight"):
        return None
    outputs, inputs, groups = shape[0], shape[-1], (stored.shape(f"{module}.scales") or (1,))[0]
    words = stored.tensor(f"{module}.qweight", (inputs, outputs // 8), [torch.int32])
    zeros = stored.tensor(f"{module}.qzeros", (groups, outputs // 8), [torch.int32])
    scales = stored.tensor(f"{module}.scales", (groups, outputs))
    size = scheme.group_size(module, inputs, groups)
    format = WeightFormat(4, scales.dtype, size, offsets=None if scheme.symmetric else "zero")

    def read(rows: slice) -> Matrix:
        others = offsets(module, format, _codes(zeros.read(), rows))
        return Matrix.from_codes(format, _codes(words.read(), rows), scales.read()[:, rows].T, **others)

    return StoredMatrix(format, read)


def _codes(words: Tensor, rows: slice) -> Tensor:
    """A row for each of these outputs."""
    first, outputs = rows.start // 8, torch.arange(rows.start, rows.stop)
    words = words[:, first : -(-rows.stop // 8)]
    nibbles = unpack(words, 4, 8 * words.shape[1]).T.contiguous()
    return nibbles[8 * (outputs // 8 - first) + _NIBBLES[outputs % 8]]
