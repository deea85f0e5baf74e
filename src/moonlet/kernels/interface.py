"""The ops that every backend provides. Models call these and never branch on format or device.

Activations are float32. An argument described as rows is `[tokens, width]` or
`[tokens, heads, width]`, and may be any view whose last dimension is contiguous.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from moonlet.kernels.matrix import Matrix

PAGE_SIZE = 16  # tokens in a page of the cache

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class CacheShape:
    """What one attention layer keeps for each token."""

    heads: int
    key_width: int
    value_width: int
    latent: bool = False  # the values are the first `value_width` of the keys, and take no room

    @property
    def elements(self) -> int:
        return self.heads * (self.key_width + (0 if self.latent else self.value_width))


@dataclass(frozen=True)
class Paging:
    """Where a step's tokens lie in the cache. The tokens of a sequence are consecutive. All int32."""

    slots: Tensor  # [tokens]: page * PAGE_SIZE + place in the page
    lengths: Tensor  # [tokens]: how many keys each token sees, itself included
    query_starts: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences, at least as many pages as the longest has]

    def of(self, sequences: slice, tokens: slice) -> "Paging":
        """The paging of some consecutive sequences, whose tokens these are."""
        if sequences == slice(None):
            return self
        starts = self.query_starts[sequences.start : sequences.stop + 1] - tokens.start
        return Paging(self.slots[tokens], self.lengths[tokens], starts, self.page_table[sequences])


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a choice of experts."""

    top_k: int
    sigmoid: bool = False  # else softmax
    normalize: bool = True  # the chosen scores are made to sum to 1
    scale: float = 1.0
    groups: int = 1  # consecutive experts form groups, ranked by the sum of their two best
    top_groups: int = 1


Weight = TypeVar("Weight")
Cache = TypeVar("Cache")


class Backend(ABC, Generic[Weight, Cache]):
    """A backend owns the layout of its weights and its cache; callers only hand them back."""

    name: str
    invariant = False  # layers must not pick a form of their arithmetic by the size of the batch

    def __init__(self, exact: bool) -> None:
        self.exact = exact  # no lossy shortcut: float32 in every product and in the cache
        self.cache_dtype = torch.float32 if exact else torch.float16

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Room for an intermediate result. Unlike `torch.empty`, this may be used in a captured step."""
        return torch.empty(shape, dtype=dtype)

    @abstractmethod
    def quantize(self, weights: Tensor, bits: int) -> Matrix:
        """Round `[rows, inputs]` floats to 8 or 4 bits, with a bfloat16 scale for each group."""

    @abstractmethod
    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> Weight:
        """Lay out a stack of `count` matrices of one shape and format, holding one at a time.

        A gated matrix has the gate's rows and then the up projection's, and gives silu(gate) * up.
        """

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        scale: float = 1.0,
        out: Tensor | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """scale * activation(x W^T + bias), written or added to `out`. Head h meets matrix h."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32) and their weights, `[tokens, top_k]`. `bias` sways only the choice."""

    @abstractmethod
    def experts(self, x: Tensor, gate_up: Weight, down: Weight, chosen: Tensor, weights: Tensor, out: Tensor) -> None:
        """Add the weighted outputs of each token's chosen experts to `out`."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        """Layer norm of each row, or RMS norm when there is no bias. `out` may be `x`."""

    @abstractmethod
    def rope(self, x: Tensor, turns: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        """Rotate each head, in place or into `out`. `turns` is `[tokens, width]`: cosines, then sines.

        Pairs are (2i, 2i + 1) if `adjacent`, else (i, i + width / 2).
        """

    @abstractmethod
    def new_cache(self, shape: CacheShape, pages: int) -> Cache:
        """One layer's cache, with undefined contents."""

    @abstractmethod
    def store(self, cache: Cache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        """Write `[tokens, heads, width]` keys and values. A latent cache takes no values."""

    @abstractmethod
    def cached_keys(self, cache: Cache, pages: Tensor, length: int) -> Tensor:
        """The first `length` keys of the sequence that has these pages, as `[length, heads, width]`."""

    @abstractmethod
    def paged_attention(self, q: Tensor, cache: Cache, paging: Paging, scale: float) -> Tensor:
        """Causal attention over the cache. Consecutive query heads share a cached head."""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        """Attention without a cache, in memory linear in the tokens. Query i sees keys [begins[i], ends[i])."""

    def shelved(self, path: Path, key: str, size: int) -> AbstractContextManager[None]:
        """Within this, `pack` may take its results from a file that an earlier start wrote under the same key."""
        return nullcontext()

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """A faster way to repeat `step`, which must consist of ops and views on fixed buffers."""
        return step


Ops = Backend[Any, Any]
