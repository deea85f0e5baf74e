"""The GPU backend: Triton kernels on the reference's own layouts, so that either can stand in for the other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.gpu import experts, matmul, rowwise
from moonlet.kernels.gpu.attention import Attention
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.interface import Activation, Heads, Paging, Precision, Routing
from moonlet.kernels.reference import Reference, Slots, Stack

_SYNCHRONIZING = ("experts", "paged_attention")  # in the reference, these read tensors on the host


class Triton(Reference):
    name = "triton"
    asynchronous = True
    scratch_bytes = 2**30
    graphs = True

    def __init__(self, precision: Precision, device: torch.device, card: Card | None = None) -> None:
        super().__init__(precision, device)
        self.card = card or Card.of(device)
        self._pool: Any = None

    def fall_back(self, op: str) -> None:
        """Use the reference for one op from now on."""
        setattr(self, op, partial(getattr(Reference, op), self))
        self.graphs &= op not in _SYNCHRONIZING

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
    ) -> Tensor:
        if out is None:
            out = x.new_empty((*x.shape[:-1], weight.outputs))
        narrow = x if weight.values.dtype == torch.float32 else x.to(self.dtype)
        matmul.linear(self.card, _by_head(narrow), weight, bias, activation, scale, _by_head(out), accumulate, first)
        return out

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return experts.route(self.card, logits, routing, bias)

    def experts(
        self, x: Tensor, gate_up: Stack, down: Stack, chosen: Tensor, weights: Tensor, out: Tensor, first: int = 0
    ) -> None:
        experts.experts(self.card, x.to(self.dtype), gate_up, down, chosen, weights, out, first)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.empty(x.shape)
        rowwise.norm(self.card, _by_head(x), weight, bias, eps, _by_head(out))
        return out

    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        rowwise.rope(self.card, x, cos_sin, adjacent, x if out is None else out)

    def store(
        self, cache: Slots, heads: Heads, slots: Tensor, cos_sin: Tensor | None = None, adjacent: bool = False
    ) -> None:
        rowwise.store(self.card, cache, heads, slots, cos_sin, adjacent)

    def paged_attention(self, q: Tensor, cache: Slots, paging: Paging, scale: float) -> Tensor:
        return Attention(self.card, q.to(self.dtype), cache.keys, cache.values, scale, cache.latent).paged(paging)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        return Attention(self.card, q.to(self.dtype), k, v, scale).over(begins, ends)

    def batch_sizes(self, most: int) -> list[int]:
        """A graph costs memory and start-up time, and rows of padding cost little."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most, 32)]
        return [size for size in sizes if size < most] + [most]

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        step()  # compiles the kernels and connects the ranks, neither of which a graph can record
        return self.record(step) if self.graphs and self.device.type != "cpu" else step

    def record(self, step: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at the same time, so they share memory. NCCL's watchdog is another thread, and may go on.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            step()
        self._pool = graph.pool()
        return graph.replay


def _by_head(rows: Tensor) -> Tensor:
    assert rows.stride(-1) == 1 or rows.shape[-1] == 1
    return rows[:, None] if rows.ndim == 2 else rows
