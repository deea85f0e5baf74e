"""The part of the GPU benchmark that needs no model: the card's limits, and single ops at the real models' shapes."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Card
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.interface import CPU, PAGE_SIZE, Heads, Paging, Precision, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference

Rows = Iterator[tuple[str, ...]]


class Bench:
    def __init__(self, rehearsal: bool) -> None:
        self.rehearsal = rehearsal
        self.device = CPU if rehearsal else torch.device("cuda", 0)
        self.dtype = torch.float16 if rehearsal else torch.bfloat16
        # Its checks are never started, so nothing that is timed as Triton's has given way to the floor.
        self.ops = Triton(Precision(self.dtype, self.dtype), self.device)
        self.floor = Floor(self.ops.precision, self.device)

    @property
    def card(self) -> Card:
        return self.ops.stream.card

    @property
    def backends(self) -> tuple[Floor, ...]:
        """The floor comes first, so that its rows are there even if a kernel ends the part."""
        return self.floor, self.ops

    def size(self, real: int, toy: int = 32) -> int:
        return min(real, toy) if self.rehearsal else real

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def indices(self, values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def seconds(self, work: Callable[[], object], repeats: int = 10) -> float:
        """After one run to warm up."""
        for count in [1] if self.rehearsal else [1, repeats]:
            torch.get_device_module(self.device).synchronize()
            start = time.perf_counter()
            for _ in range(count):
                work()
            torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / count

    def limits(self) -> Rows:
        source, square = self.random(self.size(2**30)), self.random(self.size(8192), self.size(8192))
        self.bandwidth = 2 * source.nbytes / self.seconds(partial(torch.empty_like(source).copy_, source))
        self.flops = 2 * len(square) ** 3 / self.seconds(lambda: square @ square.T, 50)
        yield "Copy bandwidth, read and written", f"{self.bandwidth / 1e9:,.0f} GB/s", "torch"
        yield "Matmul rate", f"{self.flops / 1e12:,.0f} TFLOP/s", "torch"

    def stack(self, count: int, rows: int, inputs: int, bits: int, gated: bool = False) -> object:
        """Four different matrices in turn, which is quick to make and as slow to read."""
        weights = [self.random(rows, inputs) / inputs**0.5 for _ in range(min(count, 4))]
        matrices = [Matrix.of(each) if bits == 16 else self.ops.quantize(each, WeightFormat(bits)) for each in weights]
        return self.ops.pack((matrices[n % 4] for n in range(count)), count, gated)

    def paged(self, ops: Reference, shape: PagedSpec, heads: int, queries: list[int], length: int) -> Callable:
        """Attention over sequences of `length` tokens, each with pages of its own."""
        pages = length // PAGE_SIZE
        cache, slots = ops.new_cache(shape, len(queries) * pages), self.indices(range(len(queries) * length))
        keys = self.random(len(slots), shape.heads, shape.key_width)
        ops.store(cache, Heads(keys, None if shape.latent else torch.randn_like(keys)), slots)
        lengths = self.indices([seen + 1 for count in queries for seen in range(length - count, length)])
        starts = self.indices([sum(queries[:n]) for n in range(len(queries) + 1)])
        paging = Paging(
            slots, lengths, starts, self.indices(range(len(queries) * pages)).view(-1, pages), queries.count(1)
        )
        return partial(ops.paged_attention, self.random(sum(queries), heads, shape.key_width), cache, paging, 0.05)


def timings(bench: Bench) -> Rows:
    yield from _experts(bench)
    yield from _attention(bench)


def _experts(bench: Bench) -> Rows:
    """Times one layer of Kimi-K2.5, routing included."""
    hidden = bench.size(7168)
    width = bench.size(2048)
    count = bench.size(384, 8)
    stacks = bench.stack(count, 2 * width, hidden, 4, gated=True), bench.stack(count, hidden, width, 4)

    def layer(ops: Floor, x: torch.Tensor, routings: list[torch.Tensor], out: torch.Tensor) -> None:
        for logits in routings:
            ops.experts(x, *stacks, *ops.route(logits, Routing(8, sigmoid=True)), out)

    for tokens in [1, 5] if bench.rehearsal else [1, 4, 16, 64, 8192]:
        x = bench.random(tokens, hidden)
        # There are several routings, so that no expert is still in the L2 cache at its next use.
        routings = [bench.random(tokens, count).float() for _ in range(bench.size(8, 1))]
        experts_read = sum(len(logits.topk(8).indices.unique()) for logits in routings) / len(routings)
        reading = experts_read * 3 * hidden * width * 4.5 / 8 / bench.bandwidth
        multiplying = tokens * 8 * 6 * hidden * width / bench.flops
        limit = "bandwidth" if reading > multiplying else "matmul"
        for ops in bench.backends:
            seconds = bench.seconds(ops.capture(partial(layer, ops, x, routings, x.float())), 3) / len(routings)
            share = f"{max(reading, multiplying) / seconds:.0%} of {limit}"
            yield f"K2.5 expert layer, W4A16, {tokens} tokens", f"{seconds * 1e3:.3f} ms", ops.name, share


def _attention(bench: Bench) -> Rows:
    """Times Qwen3-Omni's heads, and torch's attention on a cache without pages."""
    heads = bench.size(32, 4)
    length = bench.size(8192, 16)
    steps = [("prefill", 1, length, length), ("decode", bench.size(64, 2), 1, length)]
    steps.append(("a turn of 20", 1, bench.size(20, 2), bench.size(100_000, 16)))
    for kind, sequences, queries, keys in steps:
        name = f"Attention, {kind}, {sequences} × {keys:,} tokens"
        q = bench.random(sequences, heads, queries, 128)
        kv = bench.random(2, sequences, 4, keys, 128)
        is_prefill = kind == "prefill"
        least = 2 * q.numel() * keys / bench.flops if is_prefill else kv.nbytes / bench.bandwidth
        work = {
            ops.name: ops.capture(bench.paged(ops, PagedSpec(4, 128, 128), heads, [queries] * sequences, keys))
            for ops in bench.backends
        }
        work["SDPA without pages"] = partial(
            F.scaled_dot_product_attention, q, *kv, is_causal=is_prefill, enable_gqa=True
        )
        for implementation, run in work.items():
            seconds = bench.seconds(run)
            share = f"{least / seconds:.0%} of {'matmul' if is_prefill else 'bandwidth'}"
            yield name, f"{seconds * 1e3:.3f} ms", implementation, share
