"""The share of a model that one process holds."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from moonlet.kernels.matrix import GROUP_SIZE


@dataclass(frozen=True)
class Rank:
    """One of `count` processes that split each layer, in one of `stages` runs of consecutive layers."""

    index: int = 0
    count: int = 1
    stage: int = 0
    stages: int = 1
    all_reduce: Callable[[Tensor], object] | None = None  # sums in place over the `count` ranks

    def layers(self, total: int) -> range:
        return range(total * self.stage // self.stages, total * (self.stage + 1) // self.stages)

    def heads(self, total: int, width: int = 1) -> slice:
        """This rank's rows of `total` heads. A head is repeated when there are fewer than ranks."""
        first = total * self.index // self.count
        return slice(first * width, max(first + 1, total * (self.index + 1) // self.count) * width)

    def share(self, width: int) -> slice:
        """This rank's part of an MLP's width, cut on quantization groups and so not always evenly."""
        unit = GROUP_SIZE if width % GROUP_SIZE == 0 else 1
        units = width // unit
        return slice(units * self.index // self.count * unit, units * (self.index + 1) // self.count * unit)

    def add_up(self, branch: Callable[[Tensor], object], residual: Tensor) -> None:
        """Let every rank's `branch` add its partial result to the residual, which all then hold."""
        if self.index:
            residual.zero_()  # counted once, by rank 0
        branch(residual)
        if self.all_reduce:
            self.all_reduce(residual)
