"""The share of a model that one process holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import GROUP_SIZE


class Peers(Protocol):
    """The collectives among the ranks that split the same layers."""

    def sum(self, tensor: Tensor, compressible: bool = False) -> None: ...

    def room(self, shape: tuple[int, ...]) -> Tensor | None:
        """Where a tensor of activations is summed fastest, if that matters."""

    def gather(self, piece: Tensor) -> Tensor:
        """Every rank's piece, stacked."""


class Engines(Protocol):
    """The data-parallel ranks that share their MLPs."""

    rows: Sequence[int] | None

    def __call__(self, mlp: Callable[[Tensor, Tensor], None], x: Tensor, residual: Tensor) -> None:
        """Like `mlp(x, residual)` with the parts that all of them hold. Each must call it, with or without rows."""


@dataclass(frozen=True)
class Rank:
    """One of `tp_size` processes that split each layer, in one of `pp_size` runs of consecutive layers.

    The first run also holds both ends of the model, so that only hidden states cross a slow link, never logits.
    Where `dp_size` engines share their MLPs, those are split over the ranks of them all, and the rest as before.
    """

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    expert_parallel: bool = False  # each rank has some experts whole, and not a slice of every one
    peers: Peers | None = None  # None for a single rank, and while planning
    dp_rank: int = 0
    dp_size: int = 1
    engines: Engines | None = None  # likewise

    @property
    def leads(self) -> bool:
        return self.tp_rank == self.pp_rank == 0

    def layers(self, total: int) -> range:
        if self.pp_size > total:
            raise LoadError(f"--pipeline-parallel-size is {self.pp_size}, and this model has only {total} layers.")
        return range(total * self.pp_rank // self.pp_size, total * (self.pp_rank + 1) // self.pp_size)

    def heads(self, total: int, width: int = 1) -> slice:
        """This rank's rows of `total` query heads."""
        if total % self.tp_size:
            sizes = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
            raise LoadError(f"--tensor-parallel-size {self.tp_size} does not divide {total} heads; these do: {sizes}.")
        return _part(total, width, self.tp_rank, self.tp_size)

    def cached_heads(self, queries: int, cached: int) -> list[int]:
        """The key heads of this rank's queries. Some repeat, on other ranks or here, so that all serve equally many."""
        own, sharing = range(queries)[self.heads(queries)], queries // cached
        return [query // sharing for query in own[:: math.gcd(sharing, len(own))]]

    def share(self, width: int) -> slice:
        """This rank's part of an MLP's width, cut on quantization groups. So it may be uneven, or even empty."""
        unit = GROUP_SIZE if width % GROUP_SIZE == 0 else 1
        return self._mlp_part(width // unit, unit)

    def experts(self, total: int) -> range:
        return range(total)[self._mlp_part(total)] if self.expert_parallel else range(total)

    def vocabulary(self, total: int) -> slice:
        """All parts are as large as the first, except that the last is cut short."""
        size = -(-total // self.tp_size)
        return slice(self.tp_rank * size, min(total, (self.tp_rank + 1) * size))

    def _mlp_part(self, units: int, size: int = 1) -> slice:
        return _part(units, size, self.dp_rank * self.tp_size + self.tp_rank, self.dp_size * self.tp_size)


def _part(units: int, size: int, index: int, count: int) -> slice:
    return slice(units * index // count * size, units * (index + 1) // count * size)
