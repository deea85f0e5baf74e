"""The share of a model that one process holds."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moonlet.errors import LoadError
from moonlet.kernels.matrix import GROUP_SIZE


class Peers(Protocol):
    """The collectives among the ranks that split the same layers."""

    def sum(self, tensor: Tensor, compressible: bool = False) -> None: ...

    def gather(self, piece: Tensor) -> Tensor:
        """Every rank's piece, stacked."""


@dataclass(frozen=True)
class Rank:
    """One of `count` processes that split each layer, in one of `stages` runs of consecutive layers.

    The first stage also holds both ends of the model, so that only hidden states cross a slow link, never logits.
    """

    index: int = 0
    count: int = 1
    stage: int = 0
    stages: int = 1
    whole_experts: bool = False  # else every rank has a slice of every expert
    peers: Peers | None = None  # None for a single rank, and while planning

    @property
    def leads(self) -> bool:
        return self.index == self.stage == 0

    def layers(self, total: int) -> range:
        if self.stages > total:
            raise LoadError(f"--pipeline-parallel-size is {self.stages}, and this model has only {total} layers.")
        return range(total * self.stage // self.stages, total * (self.stage + 1) // self.stages)

    def heads(self, total: int, width: int = 1) -> slice:
        """This rank's rows of `total` query heads."""
        if total % self.count:
            sizes = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
            raise LoadError(f"--tensor-parallel-size {self.count} does not divide {total} heads; these do: {sizes}.")
        return self._part(total, width)

    def cached_heads(self, queries: int, cached: int) -> list[int]:
        """The key heads of this rank's queries. Some repeat, on other ranks or here, so that all serve equally many."""
        own, sharing = range(queries)[self.heads(queries)], queries // cached
        return [query // sharing for query in own[:: math.gcd(sharing, len(own))]]

    def share(self, width: int) -> slice:
        """This rank's part of an MLP's width, cut on quantization groups. So it may be uneven, or even empty."""
        unit = GROUP_SIZE if width % GROUP_SIZE == 0 else 1
        return self._part(width // unit, unit)

    def experts(self, total: int) -> range:
        return range(total)[self._part(total)] if self.whole_experts else range(total)

    def vocabulary(self, total: int) -> slice:
        """All parts are as large as the first, except that the last is cut short."""
        size = -(-total // self.count)
        return slice(self.index * size, min(total, (self.index + 1) * size))

    def _part(self, units: int, size: int = 1) -> slice:
        return slice(units * self.index // self.count * size, units * (self.index + 1) // self.count * size)
