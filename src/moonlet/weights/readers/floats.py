"""Plain 16- and 32-bit weights."""

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import rows_of
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.source import FileSource, Shape, StoredMatrix


def read(scheme: Scheme, source: FileSource, module: str, shape: Shape) -> StoredMatrix:
    weight = source.tensor(f"{module}.weight", shape)
    return StoredMatrix(WeightFormat.floats(weight.dtype), lambda rows: Matrix.of(rows_of(weight.read(), rows)))
