"""What a network asks for of a stored matrix."""

import math
from dataclasses import dataclass, field

from torch import Tensor

Shape = tuple[int, ...]

ALL = slice(None)


@dataclass(frozen=True)
class Part:
    """Some outputs and inputs of a stored matrix."""

    module: str
    shape: Shape
    outputs: slice = field(default_factory=lambda: ALL)
    inputs: slice = field(default_factory=lambda: ALL)
    index: int | None = None  # which matrix, when the tensor stacks one per expert
    transposed: bool = False

    @property
    def size(self) -> tuple[int, int]:
        outputs, *inputs = self.shape if self.index is None else self.shape[1:]
        size = len(range(outputs)[self.outputs]), len(range(math.prod(inputs))[self.inputs])
        return size[::-1] if self.transposed else size

    @property
    def border(self) -> int:
        """Its inputs start and end at multiples of this in the stored rows."""
        return 1 if self.transposed else math.gcd(self.inputs.start or 0, self.size[1])

    @property
    def rows(self) -> slice:
        """Its outputs, counted through all matrices of the tensor."""
        count = self.shape[0 if self.index is None else 1]
        first, (start, stop, _) = (self.index or 0) * count, self.outputs.indices(count)
        return slice(first + start, first + stop)


def flattened(shape: Shape) -> tuple[int, int]:
    """As rows and inputs. Three dimensions are a stack of matrices, and more are a patch embedding's kernel."""
    return (shape[0] * shape[1], shape[2]) if len(shape) == 3 else (shape[0], math.prod(shape[1:]))


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """A view of some of its flattened rows, all of one matrix."""
    if tensor.ndim != 3:
        return tensor.flatten(1)[rows]
    index, start = divmod(rows.start, tensor.shape[1])
    return tensor[index, start : start + rows.stop - rows.start]
