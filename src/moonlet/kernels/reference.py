"""Every op in plain torch: the definition that the fast backends are tested against."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels import recurrent, sparse
from moonlet.kernels import streams as stream_ops
from moonlet.kernels.formats import GROUP_SIZE, PEAK_LEVELS, WeightFormat
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import (
    ACTIVATIONS,
    PAGE_SIZE,
    Activation,
    Backend,
    ClampedSwiglu,
    GateActivation,
    Heads,
    Paging,
    Routing,
    SwigluVariant,
)
from moonlet.kernels.matrix import Matrix, hadamard_matrix
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.situ import Situ
from moonlet.kernels.state_batch import StateBatch

_SCORES_AT_ONCE = 2**24  # bounds attention's memory


@dataclass(frozen=True)
class Stack:
    """The tensors of several `Matrix`es, each with one more dimension in front."""

    format: WeightFormat
    tensors: dict[str, Tensor]
    gated: bool
    outputs: int
    inputs: int

    @property
    def values(self) -> Tensor:
        return self.tensors["values"]

    def matrix(self, index: int) -> Matrix:
        return Matrix(self.format, **{name: tensor[index] for name, tensor in self.tensors.items()})

    def product(self, index: int, x: Tensor, addend: Tensor | None = None) -> Tensor:
        y = x.float() @ self.matrix(index).float().T
        return y if addend is None else y + addend

    def apply(
        self, index: int, x: Tensor, gate_activation: Activation | None = None, addend: Tensor | None = None
    ) -> Tensor:
        y = self.product(index, x, addend)
        if not self.gated:
            return y
        gate, up = y.chunk(2, dim=-1)
        return ACTIVATIONS[gate_activation or "silu"](gate) * up


@dataclass(frozen=True)
class SlotCache:
    keys: Tensor  # [slots, heads, width]
    values: Tensor  # a view of `keys` in a latent cache
    latent: bool

    @property
    def page_views(self) -> list[Tensor]:
        tensors = [self.keys] if self.latent else [self.keys, self.values]
        return [tensor.view(len(tensor) // PAGE_SIZE, -1) for tensor in tensors]


class Reference(Backend[Stack, SlotCache]):
    name = "reference"

    def quantize(self, weights: Tensor, format: WeightFormat) -> Matrix:
        """Round each group at several trial steps, fit a scale to each by least squares, keep the best."""
        w = weights.to(self.device).float().unflatten(1, (-1, GROUP_SIZE))
        bits = format.bits
        if format.hadamard:
            w = w @ hadamard_matrix(self.device) / GROUP_SIZE

        def nearest(scale: Tensor) -> Tensor:
            return (w / scale).nan_to_num(0, 0, 0).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

        peak = w.gather(-1, w.abs().argmax(-1, keepdim=True))
        best = torch.zeros_like(peak)
        best_fit = torch.zeros_like(peak)
        for level in PEAK_LEVELS[bits]:
            q = nearest(peak / level)
            overlap = (w * q).sum(-1, keepdim=True)
            scale = overlap / (q * q).sum(-1, keepdim=True).clamp(min=1)
            fit = scale * overlap  # the squared error is sum(w^2) - fit
            best = torch.where(fit > best_fit, scale, best)
            best_fit = torch.maximum(fit, best_fit)

        if format.super_size is None:
            scales = best.bfloat16()
            return Matrix.from_codes(format, nearest(scales.float()).flatten(1).to(torch.int8), scales[..., 0])

        row_scales = (best.abs().amax(1, keepdim=True) / 127).bfloat16()
        scales = (best / row_scales).nan_to_num(0, 0, 0).round().clamp(-127, 127)
        levels = nearest(scales * row_scales).flatten(1).to(torch.int8)
        return Matrix.from_codes(format, levels, scales[..., 0], super_scales=row_scales[..., 0])

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> Stack:
        for index, matrix in zip(range(count), matrices, strict=True):
            if index == 0:
                tensors = {name: self.empty((count, *each.shape), each.dtype) for name, each in matrix.tensors.items()}
            for name, each in matrix.tensors.items():
                tensors[name][index].copy_(each)
        return Stack(matrix.format, tensors, gated, len(matrix.values) // (2 if gated else 1), matrix.inputs)

    def linear(
        self,
        x: Tensor,
        weight: Stack,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        scale: float = 1.0,
        out: Tensor | None = None,
        accumulate: bool = False,
        first: int = 0,
        addend: Tensor | None = None,
    ) -> Tensor:
        if x.ndim == 2:
            y = weight.apply(first, x, activation, addend)
        else:
            y = torch.stack([weight.apply(first + head, x[:, head], activation) for head in range(x.shape[1])], dim=1)
        if bias is not None:
            y = y + bias
        if activation and not weight.gated:
            y = ACTIVATIONS[activation](y)
        y = y * scale
        if out is None:
            return y.to(x.dtype)
        return out.add_(y) if accumulate else out.copy_(y)

    def embed(self, table: Tensor | Stack, tokens: Tensor, scale: float, out: Tensor, first: int = 0) -> None:
        matrix = Matrix.of(table) if isinstance(table, Tensor) else table.matrix(0)
        rows = tokens - first
        nearest = rows.clamp(0, len(matrix.values) - 1)
        found = matrix.map(lambda tensor: tensor.index_select(0, nearest)).float()
        out.copy_(found * torch.where(rows == nearest, scale, 0.0)[:, None])

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        ranks = scores if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            grouped = ranks.unflatten(1, (routing.groups, -1))
            merits = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
            closed = torch.ones_like(merits, dtype=torch.bool).scatter(
                1, merits.topk(routing.top_groups).indices, False
            )
            ranks = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        chosen = ranks.topk(routing.top_k).indices
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen.int(), weights * routing.scale

    def experts(
        self,
        x: Tensor,
        gate_up: Stack,
        down: Stack,
        chosen: Tensor,
        weights: Tensor,
        out: Tensor,
        first: int = 0,
        swiglu: SwigluVariant | None = None,
        *,
        addend: Tensor | None = None,
        neurons: Tensor | None = None,
    ) -> None:
        for expert in chosen.unique().tolist():
            index = expert - first
            if 0 <= index < len(down.values):
                tokens, places = torch.where(chosen == expert)
                own_addend = None if addend is None else addend[tokens, places]
                if swiglu is None:
                    inner = gate_up.apply(index, x[tokens], addend=own_addend)
                    y = down.apply(index, inner)
                elif isinstance(swiglu, Situ):
                    inner = swiglu.neurons(gate_up.product(index, x[tokens], own_addend))
                    y = down.apply(index, inner)
                else:
                    products = gate_up.product(index, x[tokens], own_addend)
                    inner = _clamped_swiglu(products + swiglu.gate_up_bias[index], swiglu)
                    y = down.apply(index, inner) + swiglu.down_bias[index]
                if neurons is not None:
                    neurons[tokens, places] = inner.to(neurons.dtype)
                out.index_add_(0, tokens, (y * weights[tokens, places, None]).to(out.dtype))

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        shape = x.shape[-1:]
        x = x.float()
        y = F.rms_norm(x, list(shape), weight, eps) if bias is None else F.layer_norm(x, shape, weight, bias, eps)
        return y.to(self.dtype) if out is None else out.copy_(y)

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        return recurrent.causal_conv(x, weight, history, batch)

    def delta_rule(self, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
        return recurrent.delta_rule(inputs, decay, states, batch)

    def gate(
        self, x: Tensor, gates: Tensor, activation: GateActivation, gain: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        y = x.float() if gain is None else F.rms_norm(x.float(), [len(gain)], gain, eps)
        factors = F.silu(gates.float()) if activation == "silu" else gates.float().sigmoid()
        return (y * factors).to(self.dtype).contiguous()

    def cos_sin(self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float) -> Tensor:
        angles = positions.index_select(1, axes) * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1) * amplitude

    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        x = x if out is None else out.copy_(x)
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos

    def new_cache(self, shape: PagedSpec, pages: int) -> SlotCache:
        def rows(width: int) -> Tensor:
            return self.empty((pages * PAGE_SIZE, shape.heads, width), self.cache_dtype)

        keys = rows(shape.key_width)
        return SlotCache(
            keys, keys[..., : shape.value_width] if shape.latent else rows(shape.value_width), shape.latent
        )

    def store(
        self, cache: SlotCache, heads: Heads, slots: Tensor, cos_sin: Tensor | None = None, adjacent: bool = False
    ) -> None:
        for x, gain in (heads.q, heads.q_gain), (heads.k, heads.k_gain):
            if x is not None and gain is not None:
                self.norm(x[..., : len(gain)], gain, None, heads.eps, x[..., : len(gain)])
            if x is not None and cos_sin is not None:
                width = cos_sin.shape[1]
                self.rope(x[..., :width] if heads.rotates_start else x[..., -width:], cos_sin, adjacent)
        limit = torch.finfo(self.cache_dtype).max
        for stored, x in (cache.keys, heads.k), (cache.values, heads.v):
            if x is not None:  # as bytes, since not every device can index fp8
                stored.view(torch.uint8)[slots] = x.float().clamp(-limit, limit).to(self.cache_dtype).view(torch.uint8)

    def cached_keys(self, cache: SlotCache, pages: Tensor, length: int) -> Tensor:
        return _sequence(cache.keys, pages, length).to(self.dtype)

    def paged_attention(
        self,
        q: Tensor,
        cache: SlotCache,
        paging: Paging,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        results = []
        for pages, (start, stop) in zip(paging.page_table, pairwise(paging.query_starts.tolist()), strict=True):
            lengths = paging.lengths[start:stop]
            if not len(lengths):
                continue
            ends = lengths if paging.ends is None else paging.ends[start:stop]
            k, v = (_sequence(stored, pages, int(ends[-1])) for stored in (cache.keys, cache.values))
            begins = torch.zeros_like(ends) if window is None else (lengths - window).clamp(min=0)
            results.append(self._attend(q[start:stop], k, v, begins, ends, scale, sinks))
        return torch.cat(results)

    def store_index_keys(
        self, cache: IndexCache, raw_keys: Tensor, slots: Tensor, cos_sin: Tensor, gain: Tensor, eps: float
    ) -> None:
        sparse.store_index_keys(cache, raw_keys, slots, cos_sin, gain, eps)

    def select_groups(self, q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
        return sparse.select_groups(q, cache, paging, count)

    def sparse_attention(
        self, q: Tensor, cache: SlotCache, selection: Selection, group_size: int, scale: float
    ) -> Tensor:
        return sparse.sparse_attention(q, cache.keys, cache.values, selection, group_size, scale).to(self.dtype)

    def stream_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return stream_ops.stream_norm(x, gain, eps).to(self.dtype)

    def mix_streams(self, x: Tensor, logits: Tensor) -> Tensor:
        return stream_ops.mix_streams(x, logits).to(self.dtype)

    def add_to_streams(self, streams: Tensor, branch: Tensor, logits: Tensor) -> None:
        stream_ops.add_to_streams(streams, branch, logits)

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        return stream_ops.gate_by_match(queries, keys, value).to(self.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        return self._attend(q, k, v, begins, ends, scale, None)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        results = []
        k = k.float()
        v = v.float()
        size = max(1, _SCORES_AT_ONCE // (q.shape[1] * len(k)))
        for queries, begin, end in zip(q.float().split(size), begins.split(size), ends.split(size), strict=True):
            seen = torch.arange(int(begin.min()), int(end.max()), device=q.device)
            hidden = (seen < begin[:, None]) | (seen >= end[:, None])
            # t: query, s: key, h: cached head, g: query head within it, d: width
            scores = torch.einsum("thgd,shd->hgts", queries.unflatten(1, (k.shape[1], -1)), k[seen]) * scale
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                sink_scores = sinks.view(k.shape[1], -1, 1, 1).expand(-1, -1, len(queries), 1)
                scores = torch.cat((scores, sink_scores), -1)
            weights = scores.softmax(-1)[..., : len(seen)]
            results.append(torch.einsum("hgts,shd->thgd", weights, v[seen]).flatten(1, 2))
        return torch.cat(results).to(self.dtype).contiguous()


def _clamped_swiglu(gate_up: Tensor, swiglu: ClampedSwiglu) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    gate = gate.clamp(max=swiglu.limit)
    return (up.clamp(-swiglu.limit, swiglu.limit) + 1) * gate * (swiglu.alpha * gate).sigmoid()


def _sequence(stored: Tensor, pages: Tensor, length: int) -> Tensor:
    used = stored.view(torch.uint8).unflatten(0, (-1, PAGE_SIZE)).index_select(0, pages[: -(-length // PAGE_SIZE)])
    return used.flatten(0, 1)[:length].view(stored.dtype)
