"""Every op on a tiny input against the reference, run before a backend is trusted."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.formats import INT4, INT8, WeightFormat
from moonlet.kernels.interface import CPU_DEFAULT, CacheShape, Heads, Ops, Paging, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference

Random = Callable[..., Tensor]


class Verdict(NamedTuple):
    check: str
    op: str
    fault: str | None


def self_test(ops: Ops) -> Iterator[Verdict]:
    """A check uses only its own op and those checked before it, so a caller can replace each that fails as it goes."""
    reference = Reference(ops.precision, ops.device)
    for name, (op, check) in _CHECKS.items():
        try:
            got, wanted = (check(backend, _random(ops.device)).float() for backend in (ops, reference))
            # Loose enough for int8 activations. A wrong instruction is off by far more.
            fault = None if (got - wanted).norm() < 0.03 * wanted.norm() else "it disagrees with the reference"
        except Exception as error:  # compilers raise all kinds, and end their message with the cause
            fault = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
        yield Verdict(name, op, fault)


def _random(device: torch.device) -> Random:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def _indices(ops: Ops, values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(ops.device)


def _linear(stored: torch.dtype | WeightFormat, ops: Ops, random: Random) -> Tensor:
    weights = random(70, 64)
    if isinstance(stored, torch.dtype):
        matrix = Matrix.of(weights.to(stored))
    else:
        matrix = ops.quantize(weights, replace(stored, hadamard=stored == INT8 and ops.precision == CPU_DEFAULT))
    weight, many = ops.pack([matrix], 1), 41 if stored == INT4 else 11  # enough for a CPU to spread int4
    return torch.cat([ops.linear(random(tokens, 64), weight, random(70), "gelu") for tokens in (1, many)])


def _refine(ops: Ops, random: Random) -> Tensor:
    ops.refine(random(2, 32), ops.pack([ops.quantize(random(200, 32), INT8)], 1), out := random(2, 200), 2, 0.2)
    return out


def _route(ops: Ops, random: Random) -> Tensor:
    return torch.cat(ops.route(random(5, 6), Routing(2, sigmoid=True, groups=3, top_groups=2), random(6)))


def _experts(ops: Ops, random: Random) -> Tensor:
    gate_up = ops.pack([Matrix.of(random(64, 24).half()) for _ in range(3)], 3, gated=True)
    down = ops.pack([ops.quantize(random(24, 32), INT4) for _ in range(3)], 3)
    out = random(22, 24)
    for some in out[:2], out[2:]:
        ops.experts(random(len(some), 24), gate_up, down, *ops.route(random(len(some), 3), Routing(top_k=2)), some)
    return out


def _embed(ops: Ops, random: Random) -> Tensor:
    ops.embed(random(5, 20).half(), _indices(ops, [6, 1, 2]), 1.5, out := random(3, 20), first=2)
    return out


def _rope(ops: Ops, random: Random) -> Tensor:
    cos_sin = ops.cos_sin(random(3, 2), random(20), _indices(ops, [0, 1] * 10), 1.5)
    ops.rope(x := random(3, 2, 40), cos_sin, adjacent=False)
    return x


def _store(ops: Ops, random: Random) -> Tensor:
    cache, q = ops.new_cache(CacheShape(1, 24, 24), 1), random(3, 2, 24)
    heads = Heads(random(3, 1, 24), random(3, 1, 24), q, random(24), random(24), 1e-5)
    ops.store(cache, heads, _indices(ops, [2, 0, 1]), random(3, 24))
    return torch.cat((q, ops.cached_keys(cache, _indices(ops, [0]), 3)), dim=1)


def _attention(ops: Ops, random: Random) -> Tensor:
    begins, ends = _indices(ops, [0] * 9 + [9] * 11), _indices(ops, [9] * 9 + [20] * 11)
    q, k, v = random(3, 20, 2, 72)
    return ops.attention(q, k, v, begins, ends, 0.1)


def _paged_attention(latent: bool, ops: Ops, random: Random) -> Tensor:
    """A decoding sequence and a prompt, which share their pages."""
    slots, cache = _indices(ops, range(70)), ops.new_cache(CacheShape(1, 88, 64, latent), 5)
    ops.store(cache, Heads(random(70, 1, 88), None if latent else random(70, 1, 64)), slots)
    paging = Paging(
        slots, _indices(ops, [70, *range(50, 70)]), _indices(ops, [0, 1, 21]), _indices(ops, [range(5)] * 2), 1
    )
    return ops.paged_attention(random(21, 2, 88), cache, paging, 0.1)


_CHECKS: dict[str, tuple[str, Callable[[Ops, Random], Tensor]]] = {
    "float32 matmul": ("linear", partial(_linear, torch.float32)),
    "float16 matmul": ("linear", partial(_linear, torch.float16)),
    "bfloat16 matmul": ("linear", partial(_linear, torch.bfloat16)),
    "int8 matmul": ("linear", partial(_linear, INT8)),
    "int4 matmul": ("linear", partial(_linear, INT4)),
    "refinement": ("refine", _refine),
    "routing": ("route", _route),
    "experts": ("experts", _experts),
    "embedding": ("embed", _embed),
    "norm": ("norm", lambda ops, random: ops.norm(random(3, 2, 40), random(40), random(40), 1e-5)),
    "rope": ("rope", _rope),
    "cache write": ("store", _store),
    "tower attention": ("attention", _attention),
    "paged attention": ("paged_attention", partial(_paged_attention, False)),
    "latent attention": ("paged_attention", partial(_paged_attention, True)),
}
