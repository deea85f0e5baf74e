"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import Heads
from moonlet.layers.basic import Linear, Norm, Projections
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
        output_bias: bool | None = None,
        scale: float | None = None,
        residual_scale: float = 1.0,
        head_norm_eps: float | None = None,
        norm_offset: float = 0.0,
        window: int | None = None,
        sinks: bool = False,
        output_gate: bool = False,
    ) -> None:
        """The output projection has a bias if the others do, unless `output_bias` says otherwise.

        With an `output_gate`, each head's rows of `q_proj` are its query and then the logits of a gate on its result.
        """
        self.ops = load.ops
        self.width = heads.width
        self.scale = scale or heads.width**-0.5
        self.residual_scale = residual_scale
        self.output_gate = output_gate

        head_rows = 2 * heads.width if output_gate else heads.width
        query_rows = load.rank.heads(heads.queries, head_rows)
        kv_heads = load.rank.cached_heads(heads.queries, heads.cached)
        kv_rows = [slice(head * heads.width, (head + 1) * heads.width) for head in kv_heads]
        query_shape = heads.queries * head_rows, inputs or hidden
        kv_shape = heads.cached * heads.width, inputs or hidden
        q = [Part("q_proj", query_shape, outputs=query_rows)]
        k = [Part("k_proj", kv_shape, outputs=rows) for rows in kv_rows]
        v = [Part("v_proj", kv_shape, outputs=rows) for rows in kv_rows]
        value_load = load.with_role(Role.VALUES) if load.policy.quantization else load
        self.project = Projections((load, q), (load, k), (value_load, v), bias=bias)
        own_inputs = load.rank.heads(heads.queries, heads.width)
        output = Part("o_proj", (hidden, heads.queries * heads.width), inputs=own_inputs)
        self.output = Linear.fuse(load, output, bias=bias if output_bias is None else output_bias)
        self.cache_spec = PagedSpec(len(kv_heads), heads.width, heads.width, window=window)
        self.sinks = load.tensor("sinks", heads.queries)[load.rank.heads(heads.queries)].clone() if sinks else None

        self.eps = head_norm_eps or 0.0
        self.k_gain = Norm.rms(load, "k_norm", heads.width, self.eps, norm_offset).weight if self.eps else None
        self.q_gain = Norm.rms(load, "q_norm", heads.width, self.eps, norm_offset).weight if self.eps else None

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor) -> None:
        q, gates = self.store(x, batch, cache)
        paging = batch.paging
        if batch.key_ends is not None:
            paging = replace(paging, ends=batch.key_ends)
        attended = self.ops.paged_attention(q, cache, paging, self.scale, self.cache_spec.window, self.sinks)
        self.add_output(attended, gates, residual)

    def store(self, x: Tensor, batch: ForwardBatch, cache: Any) -> tuple[Tensor, Tensor | None]:
        """Caches the rows' keys and values. Returns their queries, and the logits of their output gates."""
        q, k, v = (rows.unflatten(1, (-1, self.width)) for rows in self.project(x))
        gates = None
        if self.output_gate:
            q, gates = q[:, 0::2], q[:, 1::2]
        heads = Heads(k, v, q, self.k_gain, self.q_gain, self.eps, rotates_start=True)
        self.ops.store(cache, heads, batch.paging.slots, batch.cos_sin)
        return q, gates

    def add_output(self, attended: Tensor, gates: Tensor | None, residual: Tensor) -> None:
        if gates is not None:
            attended = self.ops.gate(attended, gates, "sigmoid")
        self.output.add_to(residual, attended.flatten(1), self.residual_scale)
