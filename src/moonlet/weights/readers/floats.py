"""Plain 16- and 32-bit weights."""

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import flattened
from moonlet.weights.source import Shape, Stored, StoredMatrix


def read(stored: Stored, module: str, shape: Shape) -> StoredMatrix:
    weight, flat = stored.tensor(f"{module}.weight", shape), flattened(shape)
    return StoredMatrix(WeightFormat.floats(weight.dtype), lambda rows: Matrix.of(weight.read().view(flat)[rows]))
