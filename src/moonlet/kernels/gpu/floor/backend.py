"""The floor: every op from what torch itself ships, in 16 bits, with no wait for the device, and fit for a graph.

It replaces any of Triton's kernels that is wrong, fails or is slower, and by itself it is `--kernels torch`. It keeps
the reference's version of the ops that already meet those terms, such as norms, routing and the cache write.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from moonlet.kernels.gpu.arrangement import Arranged, arrange
from moonlet.kernels.gpu.floor import recurrent, sparse
from moonlet.kernels.gpu.floor.attention import PagedCall, attention
from moonlet.kernels.gpu.floor.bounds import BoundsReader, StepBounds
from moonlet.kernels.gpu.floor.low_rank import low_rank_updates
from moonlet.kernels.gpu.floor.products import Products
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import Activation, Paging, Precision, SwigluVariant
from moonlet.kernels.low_rank import LowRankTable, matrices_met, write_updates
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.platform import Platform
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.reference import Reference, SlotCache
from moonlet.kernels.sparse import as_paging
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import borrowed

Replay = Callable[[], object]

_WATCHDOG_SECONDS = 0.3  # three of its rounds
_SCORES_SAMPLED_AT_ONCE = 2**23  # Sorting them takes some 60 bytes for each.


class Floor(Reference):
    name = "torch"
    scratch_bytes = 2**30

    def __init__(self, precision: Precision, device: torch.device, within: "Floor | None" = None) -> None:
        """A floor that stands in for another backend's kernels is `within` it, and becomes part of its graphs."""
        super().__init__(precision, device)
        self.platform = Platform(device, gpu_kernels=True)
        self.products = Products(device, self.dtype)
        self.bounds: BoundsReader = within.bounds if within else BoundsReader()
        # They share a memory pool, which is freed with the last of them and which torch cannot revive.
        self._live_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._open_graph = ExitStack()
        self._segments: list[Replay] | None = None  # While recording, it has the graphs and the pauses between them.

    def pack(self, matrices: Iterable[Matrix], count: int, gated: bool = False) -> Arranged:
        return arrange(self.device, matrices, count, gated, adjacent_pairs=1)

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
        dtype = x.dtype if out is None else out.dtype
        y = self.products.linear(x[:, None] if x.ndim == 2 else x, weight, bias, activation, first, addend, dtype)
        if x.ndim == 2:
            y = y[:, 0]
        if out is not None and accumulate:
            return out.add_(y, alpha=scale)
        if scale != 1:
            y.mul_(scale)
        return y.contiguous() if out is None else out.copy_(y)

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
        self.bounds.depend_on(table)
        matrices = matrices_met(x, first, chosen)
        updates = low_rank_updates(self.products, x, table, slots, matrices, first, by_choice=chosen is not None)
        write_updates(scale * updates, weights, out, accumulate)

    def embed(self, table: Any, tokens: Tensor, scale: float, out: Tensor, first: int = 0) -> None:
        if isinstance(table, Tensor):
            super().embed(table, tokens, scale, out, first)
            return
        rows = tokens.long() - first
        nearest = rows.clamp(0, table.outputs - 1)
        found = self.products.unpacker.tile(table, slice(0, 1), nearest, torch.float32)[0]
        out.copy_(found * torch.where(rows == nearest, scale, 0.0)[:, None])

    def experts(
        self,
        x: Tensor,
        gate_up: Any,
        down: Any,
        chosen: Tensor,
        weights: Tensor,
        out: Tensor,
        first: int = 0,
        swiglu: SwigluVariant | None = None,
        *,
        addend: Tensor | None = None,
        neurons: Tensor | None = None,
    ) -> None:
        results = self.products.experts(x.to(self.dtype), gate_up, down, chosen - first, swiglu, addend, neurons)
        total = out.float()
        for place in range(chosen.shape[1]):  # Atomic additions would be quicker, but their order varies.
            total.addcmul_(results[:, place], weights[:, place, None])
        if out.dtype != total.dtype:
            out.copy_(total)

    def paged_attention(
        self,
        q: Tensor,
        cache: SlotCache,
        paging: Paging,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        call = PagedCall(self.products, q.to(self.dtype), cache, paging, scale, window, sinks)
        return call.run(self.bounds.read(paging))

    def select_groups(self, q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
        return sparse.select_groups(q, cache, paging, count, self.bounds.read(paging))

    def sparse_attention(
        self, q: Tensor, cache: SlotCache, selection: Selection, group_size: int, scale: float
    ) -> Tensor:
        call = PagedCall(self.products, q.to(self.dtype), cache, as_paging(selection), scale, None, None, group_size)
        return call.run(StepBounds(len(q), selection.groups.shape[1] * group_size))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, begins: Tensor, ends: Tensor, scale: float) -> Tensor:
        return attention(q.to(self.dtype), k.to(self.dtype), v.to(self.dtype), begins, ends, scale)

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        return recurrent.causal_conv(x, weight, history, batch)

    def delta_rule(self, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch) -> Tensor:
        return recurrent.delta_rule(inputs, decay, states, batch).to(self.dtype)

    def sample(self, scores: Tensor, settings: Tensor) -> Tensor:
        at_once = max(1, _SCORES_SAMPLED_AT_ONCE // scores.shape[1])
        return torch.cat(list(map(super().sample, scores.split(at_once), settings.split(at_once))))

    def batch_sizes(self, most: int) -> list[int]:
        """A graph costs memory and start-up time, and rows of padding cost little."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most, 32)]
        return [size for size in sizes if size < most] + [most]

    def pause(self, work: Callable[..., object], *tensors: Tensor) -> None:
        if self._segments is None:
            work(*tensors)
        else:
            self._open_graph.close()
            self._segments += [partial(work, *map(borrowed, tensors)), self._open_graph.enter_context(self.graph())]

    def capture(self, step: Callable[[], object]) -> Replay:
        step()  # This loads the kernels and connects the ranks, neither of which a graph can record.
        return self.record(step) if self.platform.is_gpu else step

    def record(self, step: Callable[[], object]) -> Replay:
        """It does not run the step. See `bounds` for why the replay may record it again."""
        with self.bounds.recording() as dependencies:
            first_replay = self._record_once(step)
        if not (dependencies.sources or dependencies.tables):
            return first_replay
        replays = {dependencies.size(): first_replay}
        adapters_version = dependencies.adapters_version()

        def replay() -> None:
            nonlocal adapters_version
            if adapters_version != dependencies.adapters_version():
                adapters_version = dependencies.adapters_version()
                replays.clear()
            size = dependencies.size()
            if size not in replays:
                with self.bounds.recording():
                    replays[size] = self._record_once(step)
            replays[size]()

        return replay

    @contextmanager
    def graph(self) -> Iterator[Replay]:
        """Gives the way to replay what is queued in the block."""
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at the same time, so they share memory. NCCL's watchdog is another thread, and may go on.
        earlier = next(iter(self._live_graphs), None)
        with torch.cuda.graph(graph, earlier.pool() if earlier else None, capture_error_mode="thread_local"):
            yield graph.replay
        self._live_graphs.add(graph)

    def _record_once(self, step: Callable[[], object]) -> Replay:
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
