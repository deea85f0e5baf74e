"""Tries other tiles for decoding, and leaves the best for later starts on this card."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton

from benchmarks.gpu.ops import Bench, Rows
from moonlet.cache.spec import PagedSpec
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.card import Tuning
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.interface import Routing

CHOICES = {
    "decode_rows": (64, 128),
    "decode_depth": (128, 256, 512),
    "decode_stages": (3, 4, 6),
    "product_waves": (1, 2, 4),
    "attention_waves": (2, 4, 8),
}
_WORTHWHILE = 0.98  # a smaller gain may be noise


def _layers(bench: Bench, ops: Triton) -> Callable[[], list[torch.Tensor]]:
    """What one of 8 ranks does for Kimi-K2.5, with 1 and 16 streams. Several layers, or the L2 cache would hold all."""
    torch.manual_seed(0)
    hidden, width, count, layers = bench.size(7168), bench.size(256), bench.size(384, 8), bench.size(8, 1)
    dense = [bench.stack(1, bench.size(2112), hidden, 16) for _ in range(layers)]
    stacks = bench.stack(count, 2 * width, hidden, 4, gated=True), bench.stack(count, hidden, width, 4)
    shape, work = PagedSpec(1, bench.size(576), bench.size(512, 16), latent=True), []
    for tokens in [1] if bench.rehearsal else [1, 16]:
        attend = bench.paged(ops, shape, 8, [1] * tokens, bench.size(8192, 16))
        work += [(bench.random(tokens, hidden), bench.random(tokens, count).float(), each, attend) for each in dense]

    def run() -> list[torch.Tensor]:
        results = []
        for x, logits, weight, attend in work:
            ops.experts(x, *stacks, *ops.route(logits, Routing(8)), out := torch.zeros_like(x))
            results += [out, ops.linear(x, weight), attend()]
        return results

    return run


def tune(bench: Bench) -> Rows:
    """One value at a time. A choice that changes the results is passed over."""
    card = bench.ops.stream.card

    def backend(tuning: Tuning) -> Triton:
        return Triton(bench.ops.precision, bench.device, Stream(replace(card, tuning=tuning), bench.device))

    def trial(tuning: Tuning) -> tuple[float, torch.Tensor]:
        run = _layers(bench, ops := backend(tuning))
        results = torch.cat([each.float().flatten() for each in run()])
        return bench.seconds(run if bench.rehearsal else ops.record(run), 50), results

    best = Tuning()
    untuned, wanted = least, _ = trial(best)
    for name, values in CHOICES.items():
        for value in [value for value in values if value != getattr(best, name)][: 1 if bench.rehearsal else None]:
            try:
                seconds, got = trial(tuning := replace(best, **{name: value}))
            except triton.OutOfResources:
                continue
            if not (got - wanted).norm() < 0.01 * wanted.norm():
                yield f"Check: {name} of {value}", "FAILED", "triton"
            elif seconds < _WORTHWHILE * least:
                best, least = tuning, seconds
    bench.ops = backend(best)
    if not bench.rehearsal:
        bench.ops.stream.card.save_tuning()
    yield (
        "Tuned",
        ", ".join(f"{name} {getattr(best, name)}" for name in CHOICES),
        "triton",
        f"{untuned / least:.2f} times as fast",
    )
