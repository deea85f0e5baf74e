"""The GPU backend. The reference can read its weights and its cache, and so can stand in for any op."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.codec import Codec
from moonlet.kernels.gpu import experts, matmul, packing, recurrent, rotary, rowwise
from moonlet.kernels.gpu.attention import AttentionCall
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.codec import TritonCodec
from moonlet.kernels.gpu.decode import decode
from moonlet.kernels.gpu.delta_rule import delta_rule
from moonlet.kernels.gpu.low_rank import low_rank
from moonlet.kernels.gpu.routing import route
from moonlet.kernels.gpu.sample import sample
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.interface import Activation, ClampedSwiglu, GateActivation, Heads, Paging, Precision, Routing
from moonlet.kernels.low_rank import LowRankTable
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.platform import Platform
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.reference import Reference, SlotCache
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import borrowed

# In the reference, the first three read tensors on the host.
_UNRECORDABLE = ("experts", "low_rank", "paged_attention", "capture")
_WATCHDOG_SECONDS = 0.3  # three of its rounds


class Triton(Reference):
    name = "triton"
    scratch_bytes = 2**30
    compiles = True
    graphs = True
    fuses = True

    def __init__(self, precision: Precision, device: torch.device, stream: Stream | None = None) -> None:
        super().__init__(precision, device)
        self.platform = Platform(device, gpu_kernels=True)
        self.stream = stream or Stream(Card.of(device), device)
        self._first_graph: Any = None  # it keeps the memory pool alive, which torch cannot revive
        self._open_graph = ExitStack()
        self._segments: list[Callable[[], object]] | None = None  # while recording: graphs, and the pauses between

    def fall_back(self, op: str) -> None:
        """Use the reference for one op from now on."""
        setattr(self, op, getattr(Reference(self.precision, self.device), op))
        self.graphs &= op not in _UNRECORDABLE
        self.fuses = False  # torch's own kernels would overtake those that are held back

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> packing.Packed:
        return packing.pack(self.stream.card, self.device, matrices, count, gated)

    def linear(
        self,
        x: Tensor,
        weight: Any,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        scale: float = 1.0,
        out: Tensor | None = None,
        accumulate: bool = False,
        first: int = 0,
        addend: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = x.new_empty((*x.shape[:-1], weight.outputs))
        x = x if weight.values.dtype == torch.float32 else self._narrow(x)
        matmul.linear(
            self.stream, _by_head(x), weight, bias, activation, scale, _by_head(out), accumulate, first, addend
        )
        return out

    def low_rank(
        self,
        x: Tensor,
        table: LowRankTable,
        slots: Tensor,
        out: Tensor,
        *,
        scale: float = 1.0,
        accumulate: bool = True,
        first: int = 0,
        chosen: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        low_rank(self.stream, x, table, slots, _by_head(out), scale, accumulate, first, chosen, weights)

    def embed(self, table: Any, tokens: Tensor, scale: float, out: Tensor, first: int = 0) -> None:
        rowwise.embed(self.stream, table, tokens, scale, out, first)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return route(self.stream, logits, routing, bias)

    def experts(
        self,
        x: Tensor,
        gate_up: Any,
        down: Any,
        chosen: Tensor,
        weights: Tensor,
        out: Tensor,
        first: int = 0,
        swiglu: ClampedSwiglu | None = None,
        *,
        addend: Tensor | None = None,
        neurons: Tensor | None = None,
    ) -> None:
        assert swiglu is None
        experts.experts(self.stream, self._narrow(x), gate_up, down, chosen, weights, out, first, addend, neurons)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.empty(x.shape)
        rowwise.norm(self.stream, _by_head(x), None, weight, bias, eps, _by_head(out))
        return out

    def add_norm(self, x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty(x.shape)
        rowwise.norm(self.stream, _by_head(x), branch, weight, None, eps, _by_head(out))
        return out

    def cos_sin(self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float) -> Tensor:
        return rotary.cos_sin(self.stream, positions, frequencies, axes, amplitude)

    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor | None = None) -> None:
        rotary.rope(self.stream, x, cos_sin, adjacent, x if out is None else out)

    def store(
        self, cache: SlotCache, heads: Heads, slots: Tensor, cos_sin: Tensor | None = None, adjacent: bool = False
    ) -> None:
        rotary.store(self.stream, cache, heads, slots, cos_sin, adjacent)

    def paged_attention(self, q: Tensor, cache: SlotCache, paging: Paging, scale: float) -> Tensor:
        attention = AttentionCall(self.stream, self._narrow(q), cache.keys, cache.values, scale, cache.latent)
        if paging.decoding:
            decode(attention, paging)
        if paging.decoding < len(paging.page_table):
            attention.prompts(paging)
        return attention.out

    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        attention = AttentionCall(self.stream, self._narrow(q), k, v, scale)
        attention.over(begins, ends)
        return attention.out

    def sample(self, scores: Tensor, settings: Tensor) -> Tensor:
        return sample(self.stream, scores, settings)

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        out = x.new_empty(x.shape)
        recurrent.causal_conv(self.stream, x, weight, history, batch, out)
        return out

    def delta_rule(self, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
        out = self.empty(inputs.v.shape)
        delta_rule(self.stream, inputs, decay, states, batch, out)
        return out

    def gate(
        self, x: Tensor, gates: Tensor, activation: GateActivation, gain: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        out = self.empty(x.shape)
        recurrent.gate(self.stream, x, gates, activation, gain, eps, out)
        return out

    def codec(self, bits: int) -> Codec:
        return TritonCodec(self.stream, bits)

    def batch_sizes(self, most: int) -> list[int]:
        """A graph costs memory and start-up time, and rows of padding cost little."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most, 32)]
        return [size for size in sizes if size < most] + [most]

    def host(self, work: Callable[[], object]) -> None:
        self.stream.flush()
        work()

    def pause(self, work: Callable[..., object], *tensors: Tensor) -> None:
        with self.stream.fusing(on=False):
            if self._segments is None:
                work(*tensors)
            else:
                self._open_graph.close()
                self._segments += [partial(work, *map(borrowed, tensors)), self._open_graph.enter_context(self.graph())]

    @property
    def warming_up(self) -> bool:
        return self.stream.warming_up

    def warm_up(self) -> AbstractContextManager[None]:
        return self.stream.warm_up()

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        def fused() -> None:
            with self.stream.fusing() if self.fuses else nullcontext():
                step()

        fused()  # compiles the kernels and connects the ranks, neither of which a graph can record
        return self.record(fused) if self.graphs and self.platform.is_gpu else fused

    def record(self, step: Callable[[], object]) -> Callable[[], object]:
        if torch.version.hip and torch.__version__ < "2.13":
            # Asking after an earlier collective breaks a capture there, so RCCL's watchdog must have seen them all end.
            torch.cuda.synchronize(self.device)
            time.sleep(_WATCHDOG_SECONDS)
        try:
            with self._open_graph:
                segments = self._segments = [self._open_graph.enter_context(self.graph())]
                step()
        finally:
            self._segments = None
        return lambda: [segment() for segment in segments]

    @contextmanager
    def graph(self) -> Iterator[Callable[[], object]]:
        """Gives the way to replay what is queued in the block."""
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at the same time, so they share memory. NCCL's watchdog is another thread, and may go on.
        with torch.cuda.graph(graph, self._first_graph and self._first_graph.pool(), capture_error_mode="thread_local"):
            yield graph.replay
        self._first_graph = self._first_graph or graph

    def _narrow(self, x: Tensor) -> Tensor:
        if x.dtype != self.dtype:
            self.stream.flush()
        return x.to(self.dtype)


def _by_head(rows: Tensor) -> Tensor:
    assert rows.stride(-1) == 1 or rows.shape[-1] == 1
    return rows[:, None] if rows.ndim == 2 else rows
