"""Every op in plain torch: the definition that the fast backends are tested against."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE, Activation, Backend, CacheShape, Paging, Routing
from moonlet.kernels.matrix import GROUP_SIZE, PEAK_LEVELS, Matrix

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_SCORES_AT_ONCE = 2**24  # bounds attention's memory


@dataclass(frozen=True)
class Stack:
    matrices: list[Matrix]
    gated: bool

    def apply(self, index: int, x: Tensor) -> Tensor:
        y = x @ self.matrices[index].float().T
        if not self.gated:
            return y
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up


@dataclass(frozen=True)
class Slots:
    keys: Tensor  # [slots, heads, width]
    values: Tensor  # a view of `keys` in a latent cache


class Reference(Backend[Stack, Slots]):
    name = "reference"

    def quantize(self, weights: Tensor, bits: int) -> Matrix:
        """Round each group at several trial steps, fit a scale to each by least squares, keep the best."""
        w = weights.float().unflatten(1, (-1, GROUP_SIZE))

        def nearest(scale: Tensor) -> Tensor:
            return (w / scale).nan_to_num(0, 0, 0).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

        peak = w.gather(-1, w.abs().argmax(-1, keepdim=True))
        best, best_fit = torch.zeros_like(peak), torch.zeros_like(peak)
        for level in PEAK_LEVELS[bits]:
            q = nearest(peak / level)
            overlap = (w * q).sum(-1, keepdim=True)
            scale = overlap / (q * q).sum(-1, keepdim=True).clamp(min=1)
            fit = scale * overlap  # the squared error is sum(w^2) - fit
            best, best_fit = torch.where(fit > best_fit, scale, best), torch.maximum(fit, best_fit)

        scales = best.bfloat16()
        values = nearest(scales.float()).flatten(1).to(torch.int8)
        if bits == 4:
            halves = (values + 8).to(torch.uint8)
            values = halves[:, 0::2] | halves[:, 1::2] << 4
        return Matrix(values, scales[..., 0])

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> Stack:
        # Copies, because a view would keep its checkpoint file mapped and open.
        return Stack(
            [Matrix(m.values.clone(), None if m.scales is None else m.scales.clone()) for m in matrices], gated
        )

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
    ) -> Tensor:
        if x.ndim == 2:
            y = weight.apply(0, x)
        else:
            y = torch.stack([weight.apply(head, x[:, head]) for head in range(x.shape[1])], dim=1)
        if bias is not None:
            y = y + bias
        if activation:
            y = _ACTIVATIONS[activation](y)
        y = y * scale
        if out is None:
            return y
        return out.add_(y) if accumulate else out.copy_(y)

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

    def experts(self, x: Tensor, gate_up: Stack, down: Stack, chosen: Tensor, weights: Tensor, out: Tensor) -> None:
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            y = down.apply(expert, gate_up.apply(expert, x[tokens]))
            out.index_add_(0, tokens, y * weights[tokens, places, None])

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        shape = x.shape[-1:]
        y = F.rms_norm(x, list(shape), weight, eps) if bias is None else F.layer_norm(x, shape, weight, bias, eps)
        return y if out is None else out.copy_(y)

    def rope(self, x: Tensor, turns: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        x = x if out is None else out.copy_(x)
        cos, sin = turns[:, None].chunk(2, dim=-1)
        a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos

    def new_cache(self, shape: CacheShape, pages: int) -> Slots:
        def rows(width: int) -> Tensor:
            return torch.empty(pages * PAGE_SIZE, shape.heads, width, dtype=self.cache_dtype)

        keys = rows(shape.key_width)
        return Slots(keys, keys[..., : shape.value_width] if shape.latent else rows(shape.value_width))

    def store(self, cache: Slots, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        limit = torch.finfo(self.cache_dtype).max
        cache.keys[slots] = keys.clamp(-limit, limit).to(self.cache_dtype)
        if values is not None:
            cache.values[slots] = values.clamp(-limit, limit).to(self.cache_dtype)

    def cached_keys(self, cache: Slots, pages: Tensor, length: int) -> Tensor:
        return cache.keys[_slots(pages, length)].float()

    def paged_attention(self, q: Tensor, cache: Slots, paging: Paging, scale: float) -> Tensor:
        results = []
        for pages, (start, stop) in zip(paging.page_table, pairwise(paging.query_starts.tolist()), strict=True):
            ends = paging.lengths[start:stop]
            slots = _slots(pages, int(ends[-1]))
            k, v = cache.keys[slots].float(), cache.values[slots].float()
            results.append(self.attention(q[start:stop], k, v, torch.zeros_like(ends), ends, scale))
        return torch.cat(results)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        results = []
        size = max(1, _SCORES_AT_ONCE // (q.shape[1] * len(k)))
        for queries, begin, end in zip(q.split(size), begins.split(size), ends.split(size), strict=True):
            seen = torch.arange(int(begin.min()), int(end.max()))
            hidden = (seen < begin[:, None]) | (seen >= end[:, None])
            # t: query, s: key, h: cached head, g: query head within it, d: width
            scores = torch.einsum("thgd,shd->hgts", queries.unflatten(1, (k.shape[1], -1)), k[seen]) * scale
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            results.append(torch.einsum("hgts,shd->thgd", weights, v[seen]).flatten(1, 2))
        return torch.cat(results).contiguous()


def _slots(pages: Tensor, length: int) -> Tensor:
    positions = torch.arange(length)
    return pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
