"""The part of the GPU benchmark that holds Triton's kernels and the floor against the reference, in bfloat16."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu.ops import Bench, Rows
from fixtures.formats import FORMATS, random_matrix
from moonlet.cache.spec import PagedSpec
from moonlet.kernels.gpu.checks.faults import cause_of
from moonlet.kernels.interface import Precision, Routing
from moonlet.kernels.reference import Reference
from moonlet.kernels.selftest import self_test

Case = Callable[[Reference], torch.Tensor]

_TOLERANCE = 0.015  # bfloat16 rounds by up to 0.4%, a few times over.


def kernels(bench: Bench) -> Rows:
    size = bench.size

    def linear(bits: int, tokens: int, ops: Reference) -> torch.Tensor:
        return ops.linear(bench.random(tokens, size(2048)), bench.stack(1, size(5632), size(2048), bits, gated=True))

    def mixture(bits: int, tokens: int, ops: Reference) -> torch.Tensor:
        hidden = size(2048)
        width = size(1408)
        count = size(64, 6)
        stacks = bench.stack(count, 2 * width, hidden, bits, gated=True), bench.stack(count, hidden, width, bits)
        choice = ops.route(torch.randn(tokens, count, device=bench.device), Routing(6))
        out = torch.zeros(tokens, hidden, device=bench.device)
        ops.experts(bench.random(tokens, hidden), *stacks, *choice, out)
        return out

    def paged(shape: PagedSpec, heads: int, cache: torch.dtype, ops: Reference) -> torch.Tensor:
        ops = type(ops)(Precision(bench.dtype, cache), bench.device)
        return bench.paged(ops, shape, size(heads, 4), [1, 1, size(300, 3)], size(4096, 16))()

    def encoder(ops: Reference) -> torch.Tensor:
        count = size(3000)
        q, k, v = bench.random(count, 3, size(16, 1), 72).unbind(1)
        return ops.attention(q, k, v, bench.indices([0] * count), bench.indices([count] * count), 0.1)

    for ops in bench.backends:
        faults = [f"{verdict.check} ({verdict.fault})" for verdict in self_test(ops) if verdict.fault]
        yield "Self-test", f"FAILED: {', '.join(faults)}" if faults else "passed", ops.name
    yield from _check(bench, "attention at head size 72", encoder)
    products = [(bits, tokens) for bits in (16, 8, 4) for tokens in (1, 64, 2100)]
    for bits, tokens in [(4, 1), (8, 6)] if bench.rehearsal else products:
        for op in linear, mixture:
            yield from _check(bench, f"{op.__name__}, {bits}-bit, {tokens} tokens", partial(op, bits, tokens))
    has_fp8 = not bench.rehearsal and bench.card.architecture not in ("sm_80", "sm_86", "sm_87")
    for cache in [bench.dtype, torch.float8_e4m3fn] if has_fp8 else [bench.dtype]:
        latent = PagedSpec(1, 576, 512, latent=True)
        yield from _check(bench, f"grouped attention, {cache}", partial(paged, PagedSpec(4, 128, 128), 32, cache))
        yield from _check(bench, f"latent attention, {cache}", partial(paged, latent, 16, cache))


def formats(bench: Bench) -> Rows:
    def linear(name: str, tokens: int, ops: Reference) -> torch.Tensor:
        weight = ops.pack([random_matrix(FORMATS[name], bench.size(2048), bench.size(1024, 256))], 1)
        return ops.linear(bench.random(tokens, weight.inputs), weight)

    for name, tokens in [("q4_k", 1)] if bench.rehearsal else [(name, n) for name in FORMATS for n in (1, 2100)]:
        yield from _check(bench, f"{name}, {tokens} tokens", partial(linear, name, tokens))


def _check(bench: Bench, name: str, case: Case) -> Rows:
    def result(ops: Reference) -> torch.Tensor:
        torch.manual_seed(0)
        return case(ops).float()

    wanted = result(Reference(bench.ops.precision, bench.device))
    for ops in bench.backends:
        try:
            error = float((result(ops) - wanted).norm() / wanted.norm())
            outcome = f"{'passed' if error < _TOLERANCE else 'FAILED'}, error {error:.2%}"
        except Exception as failure:  # One kernel that does not compile says nothing of the others.
            outcome = f"FAILED: {cause_of(failure)}"
        yield f"Check: {name}", outcome, ops.name
