"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from moonlet.kernels.interface import CacheShape, Paging
from moonlet.layers.basic import Linear
from moonlet.weights.loader import Loader, Part


class Extent(NamedTuple):
    """A sequence's tokens in the step, and how many keys the last of them sees."""

    start: int
    stop: int
    keys: int


@dataclass(frozen=True)
class Batch:
    """What every attention layer needs to know about a step's tokens."""

    turns: Tensor  # [tokens, rotary width]
    paging: Paging
    extents: Sequence[Extent] = ()  # left out of captured steps, whose lengths change between replays


@dataclass(frozen=True)
class Heads:
    queries: int
    cached: int
    width: int


class GroupedAttention:
    def __init__(
        self,
        load: Loader,
        hidden: int,
        heads: Heads,
        *,
        bias: bool = False,
        scale: float | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        self.ops, self.width = load.ops, heads.width
        self.scale = scale or heads.width**-0.5
        self.residual_scale = residual_scale

        q_rows, kv_rows = load.rank.heads(heads.queries, heads.width), load.rank.heads(heads.cached, heads.width)
        q = Part("q_proj", (heads.queries * heads.width, hidden), rows=q_rows)
        k, v = (Part(name, (heads.cached * heads.width, hidden), rows=kv_rows) for name in ("k_proj", "v_proj"))
        self.qkv = Linear.fuse(load, q, k, v, bias=bias)
        self.output = Linear.fuse(load, Part("o_proj", q.shape[::-1], inputs=q_rows), bias=bias)
        self.head_counts = [part.size[0] // heads.width for part in (q, k, v)]
        self.cache_shape = CacheShape(self.head_counts[1], heads.width, heads.width)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, residual: Tensor) -> None:
        qkv = self.qkv(x).unflatten(1, (-1, self.width))  # [tokens, all heads, width]
        q, k, v = qkv.split(self.head_counts, dim=1)
        self.ops.rope(qkv[:, : -v.shape[1]], batch.turns, adjacent=False)
        self.ops.store(cache, k, v, batch.paging.slots)
        attended = self.ops.paged_attention(q, cache, batch.paging, self.scale)
        self.output.add_to(residual, attended.flatten(1), self.residual_scale)
