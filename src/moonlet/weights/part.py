"""The slice of a stored matrix that a network asks for."""

import math
from dataclasses import dataclass, field

from torch import Tensor

Shape = tuple[int, ...]

ALL = slice(None)


@dataclass(frozen=True)
class Part:
    """Some outputs and inputs of the matrix `module`, which is stored with this `shape`."""

    module: str
    shape: Shape
    outputs: slice = field(default_factory=lambda: ALL)
    inputs: slice = field(default_factory=lambda: ALL)
    index: int | None = None  # which matrix is meant, when the tensor stacks one for each expert
    transposed: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of outputs and inputs, after slicing and transposing."""
        rows, *columns = self.shape if self.index is None else self.shape[1:]
        outputs = len(range(rows)[self.outputs])
        inputs = len(range(math.prod(columns))[self.inputs])
        return (inputs, outputs) if self.transposed else (outputs, inputs)

    @property
    def input_step(self) -> int:
        """In the stored rows, this part's inputs start and end at multiples of this."""
        return 1 if self.transposed else math.gcd(self.inputs.start or 0, self.size[1])

    @property
    def rows(self) -> slice:
        """This part's outputs, counted through all matrices of the tensor."""
        rows_per_matrix = self.shape[0 if self.index is None else 1]
        first = (self.index or 0) * rows_per_matrix
        start, stop, _ = self.outputs.indices(rows_per_matrix)
        return slice(first + start, first + stop)


def flattened(shape: Shape) -> tuple[int, int]:
    """Returns rows and inputs. Three dimensions are a stack of matrices, and more are a patch embedding's kernel."""
    if len(shape) == 3:
        return shape[0] * shape[1], shape[2]
    return shape[0], math.prod(shape[1:])


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """Returns a view of some rows of the flattened tensor. They must all belong to one matrix."""
    if tensor.ndim != 3:
        return tensor.flatten(1)[rows]
    index, start = divmod(rows.start, tensor.shape[1])
    return tensor[index, start : start + rows.stop - rows.start]
