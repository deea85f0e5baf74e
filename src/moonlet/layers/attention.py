"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import Heads
from moonlet.layers.basic import Linear, Projections
from moonlet.layers.batch import ForwardBatch
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role


@dataclass(frozen=True)
class HeadCounts:
    queries: int
    cached: int
    width: int


class GQA:
    def __init__(
        self,
        load: Loader,
        hidden: int,
        heads: HeadCounts,
        *,
        inputs: int | None = None,
        bias: bool = False,
        scale: float | None = None,
        residual_scale: float = 1.0,
        head_norm_eps: float | None = None,
    ) -> None:
        self.ops = load.ops
        self.width = heads.width
        self.scale = scale or heads.width**-0.5
        self.residual_scale = residual_scale

        query_rows = load.rank.heads(heads.queries, heads.width)
        kv_heads = load.rank.cached_heads(heads.queries, heads.cached)
        kv_rows = [slice(head * heads.width, (head + 1) * heads.width) for head in kv_heads]
        query_shape = heads.queries * heads.width, inputs or hidden
        kv_shape = heads.cached * heads.width, inputs or hidden
        q = [Part("q_proj", query_shape, outputs=query_rows)]
        k = [Part("k_proj", kv_shape, outputs=rows) for rows in kv_rows]
        v = [Part("v_proj", kv_shape, outputs=rows) for rows in kv_rows]
        value_load = load.with_role(Role.VALUES) if load.policy.quantization else load
        self.project = Projections((load, q), (load, k), (value_load, v), bias=bias)
        self.output = Linear.fuse(load, Part("o_proj", (hidden, query_shape[0]), inputs=query_rows), bias=bias)
        self.cache_spec = PagedSpec(len(kv_heads), heads.width, heads.width)

        self.eps = head_norm_eps or 0.0
        self.k_gain = load.tensor("k_norm.weight", heads.width) if self.eps else None
        self.q_gain = load.tensor("q_norm.weight", heads.width) if self.eps else None

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor) -> None:
        q, k, v = (rows.unflatten(1, (-1, self.width)) for rows in self.project(x))
        self.ops.store(cache, Heads(k, v, q, self.k_gain, self.q_gain, self.eps), batch.paging.slots, batch.cos_sin)
        attended = self.ops.paged_attention(q, cache, batch.paging, self.scale)
        self.output.add_to(residual, attended.flatten(1), self.residual_scale)
