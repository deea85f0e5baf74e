"""A few milliseconds of every op against the reference, run before a backend is trusted."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moonlet.kernels.interface import CacheShape, Ops, Paging, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.reference import Reference

Random = Callable[..., Tensor]


def failing_ops(ops: Ops) -> list[str]:
    """The names of the checks on which `ops` disagrees with the reference."""

    def agrees(check: Callable[[Ops, Random], Tensor]) -> bool:
        got, wanted = (
            check(backend, partial(torch.randn, generator=torch.Generator().manual_seed(0)))
            for backend in (ops, Reference(ops.exact))
        )
        # Loose enough for int8 activations. A wrong instruction is off by far more.
        return bool((got - wanted).norm() < 0.03 * wanted.norm())

    return [name for name, check in _CHECKS.items() if not agrees(check)]


def _linear(stored: torch.dtype | int, ops: Ops, random: Random) -> Tensor:
    weights = random(70, 64)
    matrix = ops.quantize(weights, stored) if isinstance(stored, int) else Matrix(weights.to(stored))
    weight = ops.pack([matrix], 1)
    return torch.cat([ops.linear(random(tokens, 64), weight, random(70), "gelu") for tokens in (1, 11)])


def _experts(ops: Ops, random: Random) -> Tensor:
    gate_up = ops.pack([Matrix(random(80, 24)) for _ in range(4)], 4, gated=True)
    down = ops.pack([Matrix(random(24, 40)) for _ in range(4)], 4)
    out = random(5, 24)
    ops.experts(random(5, 24), gate_up, down, *ops.route(random(5, 4), Routing(top_k=2)), out)
    return out


def _norm_and_rope(ops: Ops, random: Random) -> Tensor:
    x = ops.norm(random(3, 2, 40), random(40), random(40), 1e-5)
    ops.rope(x, random(3, 40), adjacent=False)
    return x


def _attention(latent: bool, ops: Ops, random: Random) -> Tensor:
    indices = partial(torch.tensor, dtype=torch.int32)
    slots = indices(range(70))
    cache = ops.new_cache(CacheShape(1, 88, 72, latent), 5)
    ops.store(cache, random(70, 1, 88), None if latent else random(70, 1, 72), slots)
    paging = Paging(slots, slots + 1, indices([0, 70]), indices([range(5)]))
    return ops.paged_attention(random(70, 2, 88), cache, paging, 0.1)


_CHECKS: dict[str, Callable[[Ops, Random], Tensor]] = {
    "float32 matmul": partial(_linear, torch.float32),
    "float16 matmul": partial(_linear, torch.float16),
    "bfloat16 matmul": partial(_linear, torch.bfloat16),
    "int8 matmul": partial(_linear, 8),
    "int4 matmul": partial(_linear, 4),
    "experts": _experts,
    "norm and rope": _norm_and_rope,
    "attention": partial(_attention, False),
    "latent attention": partial(_attention, True),
}
