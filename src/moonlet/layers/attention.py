"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from moonlet.kernels.interface import CacheShape, Paging
from moonlet.layers.basic import Linear, Norm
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
        head_norm_eps: float | None = None,
    ) -> None:
        self.ops, self.width = load.ops, heads.width
        self.scale = scale or heads.width**-0.5
        self.residual_scale = residual_scale

        q_rows, kv_rows = load.rank.heads(heads.queries, heads.width), load.rank.heads(heads.cached, heads.width)
        q = Part("q_proj", (heads.queries * heads.width, hidden), rows=q_rows)
        k, v = (Part(name, (heads.cached * heads.width, hidden), rows=kv_rows) for name in ("k_proj", "v_proj"))
        self.qk = Linear.fuse(load, q, k, bias=bias)
        # The values are about 3% of a layer's active weights, but on Granite a third of what int4 loses.
        self.values = Linear.fuse(load.finer(), v, bias=bias)
        self.output = Linear.fuse(load, Part("o_proj", q.shape[::-1], inputs=q_rows), bias=bias)
        self.head_counts = [part.size[0] // heads.width for part in (q, k)]
        self.cache_shape = CacheShape(self.head_counts[1], heads.width, heads.width)
        names = ("q_norm", "k_norm") if head_norm_eps else ()
        self.head_norms = [Norm.rms(load, name, heads.width, head_norm_eps or 0) for name in names]

    def __call__(self, x: Tensor, batch: Batch, cache: Any, residual: Tensor) -> None:
        qk, v = (project(x).unflatten(1, (-1, self.width)) for project in (self.qk, self.values))
        q, k = qk.split(self.head_counts, dim=1)
        for norm, heads in zip(self.head_norms, (q, k), strict=False):
            norm(heads, out=heads)
        self.ops.rope(qk, batch.turns, adjacent=False)
        self.ops.store(cache, k, v, batch.paging.slots)
        attended = self.ops.paged_attention(q, cache, batch.paging, self.scale)
        self.output.add_to(residual, attended.flatten(1), self.residual_scale)
