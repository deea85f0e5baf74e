"""The part of the GPU benchmark that needs no model: the card's limits, and single ops at the real models' shapes."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from fixtures.formats import FORMATS, random_matrix
from moonlet.cache.spec import PagedSpec
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.interface import CPU, PAGE_SIZE, Heads, Paging, Precision, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference
from moonlet.kernels.selftest import self_test

Rows = Iterator[tuple[str, ...]]


class Bench:
    def __init__(self, rehearsal: bool) -> None:
        self.rehearsal, self.device = rehearsal, CPU if rehearsal else torch.device("cuda", 0)
        self.dtype = torch.float16 if rehearsal else torch.bfloat16
        self.ops = Triton(Precision(self.dtype, self.dtype), self.device)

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
        yield "Copy bandwidth, read and written", f"{self.bandwidth / 1e9:,.0f} GB/s"
        yield "Matmul rate", f"{self.flops / 1e12:,.0f} TFLOP/s"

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


def checks(bench: Bench) -> Rows:
    size = bench.size

    def linear(bits: int, tokens: int, ops: Reference) -> torch.Tensor:
        return ops.linear(bench.random(tokens, size(2048)), bench.stack(1, size(5632), size(2048), bits, gated=True))

    def stored(name: str, tokens: int, ops: Reference) -> torch.Tensor:
        weight = ops.pack([random_matrix(FORMATS[name], size(2048), size(1024, 256))], 1)
        return ops.linear(bench.random(tokens, weight.inputs), weight)

    def mixture(bits: int, tokens: int, ops: Reference) -> torch.Tensor:
        hidden, width, count = size(2048), size(1408), size(64, 6)
        stacks = bench.stack(count, 2 * width, hidden, bits, gated=True), bench.stack(count, hidden, width, bits)
        choice = ops.route(torch.randn(tokens, count, device=bench.device), Routing(6))
        out = torch.zeros(tokens, hidden, device=bench.device)
        ops.experts(bench.random(tokens, hidden), *stacks, *choice, out)
        return out

    def paged(shape: PagedSpec, heads: int, cache: torch.dtype, ops: Reference) -> torch.Tensor:
        ops = type(ops)(Precision(bench.dtype, cache), bench.device)
        return bench.paged(ops, shape, size(heads, 4), [1, 1, size(300, 3)], size(4096, 16))()

    def tower(ops: Reference) -> torch.Tensor:
        q, k, v = bench.random(count := size(3000), 3, size(16, 1), 72).unbind(1)
        return ops.attention(q, k, v, bench.indices([0] * count), bench.indices([count] * count), 0.1)

    cases: dict[str, Callable] = {"attention at head size 72": tower}
    for bits, tokens in [(4, 1), (8, 6)] if bench.rehearsal else [(b, t) for b in (16, 8, 4) for t in (1, 64, 2100)]:
        cases |= {f"{op.__name__}, {bits}-bit, {tokens} tokens": partial(op, bits, tokens) for op in (linear, mixture)}
    for name, tokens in [("q4_k", 1)] if bench.rehearsal else [(name, t) for name in FORMATS for t in (1, 2100)]:
        cases[f"{name}, {tokens} tokens"] = partial(stored, name, tokens)
    has_fp8 = not bench.rehearsal and bench.ops.stream.card.architecture not in ("sm_80", "sm_86", "sm_87")
    for cache in [bench.dtype] + [torch.float8_e4m3fn] * has_fp8:
        cases[f"grouped attention, {cache}"] = partial(paged, PagedSpec(4, 128, 128), 32, cache)
        cases[f"latent attention, {cache}"] = partial(paged, PagedSpec(1, 576, 512, latent=True), 16, cache)

    faults = [f"{verdict.check} ({verdict.fault})" for verdict in self_test(bench.ops) if verdict.fault]
    yield "Start-up self-test", f"FAILED: {', '.join(faults)}" if faults else "passed"
    for name, case in cases.items():
        got, wanted = (
            torch.manual_seed(0) and case(ops).float()
            for ops in (bench.ops, Reference(bench.ops.precision, bench.device))
        )
        error = float((got - wanted).norm() / wanted.norm())  # bfloat16 rounds by up to 0.4%, a few times over
        yield f"Check: {name}", f"{'passed' if error < 0.015 else 'FAILED'}, error {error:.2%}"


def experts(bench: Bench) -> Rows:
    """One layer of Kimi-K2.5, routing included, beside torch's grouped matmul on 16-bit weights."""
    ops, hidden, width, count = bench.ops, bench.size(7168), bench.size(2048), bench.size(384, 8)
    shapes = (count, 2 * width, hidden), (count, hidden, width)
    gate_up, down = bench.stack(*shapes[0], 4, gated=True), bench.stack(*shapes[1], 4)
    roomy = bench.rehearsal or torch.cuda.mem_get_info()[0] > 48 * 2**30
    plain = [bench.random(*shape).transpose(1, 2) for shape in shapes if roomy]
    routing = Routing(8, sigmoid=True)

    def ours(x: torch.Tensor, routings: list[torch.Tensor], out: torch.Tensor) -> None:
        for logits in routings:
            ops.experts(x, gate_up, down, *ops.route(logits, routing), out)

    def torchs(rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        gate, up = F.grouped_mm(rows, plain[0], offs=ends).chunk(2, dim=1)
        return F.grouped_mm(F.silu(gate) * up, plain[1], offs=ends)

    for tokens in [1, 5] if bench.rehearsal else [1, 4, 16, 64, 8192]:
        # Several routings, so that no expert is still in the L2 cache at its next use.
        x, routings = (
            bench.random(tokens, hidden),
            [bench.random(tokens, count).float() for _ in range(bench.size(8, 1))],
        )
        seconds = bench.seconds(ops.capture(partial(ours, x, routings, x.float()))) / len(routings)
        chosen = [logits.topk(8).indices for logits in routings]
        read = sum(len(each.unique()) for each in chosen) / len(chosen) * 3 * hidden * width * 4.5 / 8
        share, limit = max(
            (read / bench.bandwidth, "bandwidth"), (tokens * 8 * 6 * hidden * width / bench.flops, "matmul")
        )
        ends = chosen[0].flatten().bincount(minlength=count).cumsum(0).int()
        theirs = roomy and bench.seconds(partial(torchs, x.repeat(8, 1), ends))
        yield (
            f"K2.5 expert layer, W4A16, {tokens} tokens",
            f"{seconds * 1e3:.3f} ms",
            f"{share / seconds:.0%} of {limit}",
            f"torch, 16-bit: {theirs * 1e3:.3f} ms" if roomy else "",
        )


def attention(bench: Bench) -> Rows:
    """Qwen3-Omni's heads, beside torch's attention on a cache without pages."""
    heads, length = bench.size(32, 4), bench.size(8192, 16)
    for name, sequences, queries in ("prefill", 1, length), ("decode", bench.size(64, 2), 1):
        seconds = bench.seconds(
            bench.ops.capture(bench.paged(bench.ops, PagedSpec(4, 128, 128), heads, [queries] * sequences, length))
        )
        q, kv = bench.random(sequences, heads, queries, 128), bench.random(2, sequences, 4, length, 128)
        theirs = bench.seconds(partial(F.scaled_dot_product_attention, q, *kv, is_causal=queries > 1, enable_gqa=True))
        share = (
            f"{2 * math.prod(q.shape) * length / bench.flops / seconds:.0%} of matmul"
            if queries > 1
            else f"{kv.nbytes / bench.bandwidth / seconds:.0%} of bandwidth"
        )
        yield (
            f"Attention, {name}, {sequences} × {length:,} tokens",
            f"{seconds * 1e3:.3f} ms",
            share,
            f"torch: {theirs * 1e3:.3f} ms",
        )
