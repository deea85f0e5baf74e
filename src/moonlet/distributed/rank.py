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
        """Returns a buffer for activations that `sum` handles fastest, or None if any tensor does as well."""

    def gather(self, piece: Tensor) -> Tensor:
        """Returns every rank's piece, stacked."""


class Engines(Protocol):
    """The data-parallel ranks that share their MLPs."""

    rows: Sequence[int] | None

    def __call__(self, mlp: Callable[[Tensor, Tensor], None], x: Tensor, residual: Tensor) -> None:
        """Runs `mlp(x, residual)` with the shards of all engines. Each must call this, even if it has no rows."""

    def sum(self, tensor: Tensor) -> None:
        """Sums in place over one rank of each engine. It is for that `mlp`, where all of them have the same rows."""


@dataclass(frozen=True)
class Rank:
    """One of `tp_size` processes that split each layer, in one of `pp_size` pipeline stages.

    The first stage also holds the embedding and the head, so that only hidden states cross a slow link, never logits.
    If `dp_size` engines share their MLPs, those are split over the ranks of all engines.
    """

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    expert_parallel: bool = False  # each rank has some experts whole, and not a slice of every one
    peers: Peers | None = None  # None for a single rank, and while planning
    dp_rank: int = 0
    dp_size: int = 1
    engines: Engines | None = None  # None unless MLPs are shared, and while planning
    all_stages_have_tokens: bool = False  # In a served pipeline, only the first stage is sure to know the token ids.

    @property
    def leads(self) -> bool:
        """Whether this is the first rank of its engine."""
        return self.tp_rank == self.pp_rank == 0

    def layers(self, total: int) -> range:
        if self.pp_size > total:
            raise LoadError(f"--pipeline-parallel-size is {self.pp_size}, and this model has only {total} layers.")
        return range(total)[_shard(total, 1, self.pp_rank, self.pp_size)]

    def heads(self, total: int, width: int = 1) -> slice:
        """Returns this rank's rows of a matrix that has `total` query heads of this width."""
        if total % self.tp_size:
            sizes = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
            raise LoadError(f"--tensor-parallel-size {self.tp_size} does not divide {total} heads; these do: {sizes}.")
        return _shard(total, width, self.tp_rank, self.tp_size)

    def cached_heads(self, queries: int, cached: int) -> list[int]:
        """Returns the KV heads that this rank's query heads use.

        A KV head may be repeated, on other ranks or on this one, so that each serves equally many query heads.
        """
        own_queries = range(queries)[self.heads(queries)]
        queries_per_kv_head = queries // cached
        step = math.gcd(queries_per_kv_head, len(own_queries))
        return [query // queries_per_kv_head for query in own_queries[::step]]

    def share(self, width: int) -> slice:
        """Returns this rank's part of an MLP's width. It is cut on quantization groups, so it may even be empty."""
        unit = GROUP_SIZE if width % GROUP_SIZE == 0 else 1
        return self._mlp_shard(width // unit, unit)

    def experts(self, total: int) -> range:
        return range(total)[self._mlp_shard(total)] if self.expert_parallel else range(total)

    def vocabulary(self, total: int) -> slice:
        """All ranks get equally many tokens, except that the last may get fewer."""
        size = -(-total // self.tp_size)
        return slice(self.tp_rank * size, min(total, (self.tp_rank + 1) * size))

    def _mlp_shard(self, units: int, unit_size: int = 1) -> slice:
        return _shard(units, unit_size, self.dp_rank * self.tp_size + self.tp_rank, self.dp_size * self.tp_size)


def _shard(units: int, unit_size: int, index: int, count: int) -> slice:
    return slice(units * index // count * unit_size, units * (index + 1) // count * unit_size)
