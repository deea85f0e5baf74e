"""Every op on a tiny input against the reference.

A CPU's kernels pass it before they are trusted. A GPU's are checked at the model's own shapes instead (`gpu/checks`),
and meet this test in `moonlet doctor`, which needs no model for it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.formats import (
    E2M1,
    GROUP_SIZE,
    INT4,
    INT5,
    INT8,
    ROW,
    Scatter,
    WeightFormat,
    for_rounded_activations,
)
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import CPU_DEFAULT, EXACT, Heads, Ops, Paging, Routing
from moonlet.kernels.matrix import Matrix
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.reference import Reference
from moonlet.kernels.situ import Situ
from moonlet.kernels.state_batch import StateBatch

Random = Callable[..., Tensor]


class Verdict(NamedTuple):
    check: str
    op: str
    fault: str | None


def self_test(ops: Ops) -> Iterator[Verdict]:
    """A check uses only its own op and those checked before it, so the first that fails names the cause."""
    gpu_kernels = ops.platform.gpu_kernels
    reference = Reference(ops.precision, ops.device)
    rounds_otherwise = ops.cache_dtype.itemsize == 1 and not gpu_kernels  # to int8, and the reference to E4M3
    for name, (op, check) in (_CHECKS | (_GPU_CHECKS if gpu_kernels else _CPU_CHECKS)).items():
        try:
            got, wanted = (check(backend, _random(ops.device)).float() for backend in (ops, reference))
            # Loose enough for int8 activations. A wrong instruction is off by far more.
            limit = 0.1 if rounds_otherwise and op in ("store", "paged_attention", "sparse_attention") else 0.03
            fault = None if (got - wanted).norm() < limit * wanted.norm() else "it disagrees with the reference"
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
    weight = ops.pack([matrix], 1)
    many = 41 if stored == INT4 else 11  # enough for a CPU to spread int4
    return torch.cat([ops.linear(random(tokens, 64), weight, random(70), "gelu") for tokens in (1, many)])


def _own_linear(format: WeightFormat, ops: Ops, random: Random) -> Tensor:
    """In the format that a CPU quantizes to."""
    own = format if ops.precision == EXACT else for_rounded_activations(format)
    weight = ops.pack([ops.quantize(random(70, 320), own)], 1)
    return torch.cat([ops.linear(random(tokens, 320), weight) for tokens in (1, 11)])


def _large_linear(format: WeightFormat, ops: Ops, random: Random) -> Tensor:
    """On a card, every tile goes round its loop many times. A race for the tensor cores' registers shows only so."""
    outputs, inputs, counts = (2048, 2048, (1, 60, 1200, 4096)) if ops.platform.is_gpu else (40, 1024, (1,))
    weights = random(outputs, inputs)
    weight = ops.pack([ops.quantize(weights, format) if format.quantized else Matrix.of(weights.to(ops.dtype))], 1)
    products = [ops.linear(random(tokens, inputs), weight) for tokens in counts]
    return torch.cat([product / len(product) ** 0.5 for product in products])  # so that each size counts alike


def _stored_linear(format: WeightFormat, ops: Ops, random: Random, inputs: int = 64) -> Tensor:
    tensors = format.tensors(48, inputs)
    parts = {name: (random(*shape).abs() * 4).clamp(max=15) for name, (shape, _) in tensors.items()}
    del parts["values"]
    parts.pop("high", None)
    if format.scatter and format.scatter.groups * GROUP_SIZE == inputs:  # A CPU sorts groups that are whole.
        parts["g_idx"] = random(inputs).argsort() // GROUP_SIZE
    numbers = random(48, inputs)
    codes = numbers.to(format.values_dtype) if format.fp8 else (numbers * 999 % 2**format.bits).byte()
    weight = ops.pack([Matrix.from_codes(format, codes, **parts)], 1)
    return torch.cat([ops.linear(random(tokens, inputs), weight) for tokens in (1, 11)])


def _refine(ops: Ops, random: Random) -> Tensor:
    x = random(2, 32)
    weight = ops.pack([ops.quantize(random(200, 32), INT8)], 1)
    out = random(2, 200)
    ops.refine(x, weight, out, 2, 0.2)
    return out


def _convolve(ops: Ops, random: Random) -> Tensor:
    return ops.convolve(random(2, 9, 20), ops.pack_filter(random(12, 20, 3)), random(12), "gelu", 1, 2)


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
    table = random(5, 20).half()
    out = random(3, 20)
    ops.embed(table, _indices(ops, [6, 1, 2]), 1.5, out, first=2)
    return out


def _rope(ops: Ops, random: Random) -> Tensor:
    x = random(3, 2, 40)
    ops.rope(x, random(3, 40), adjacent=False)
    return x


def _cos_sin(ops: Ops, random: Random) -> Tensor:
    return ops.cos_sin(random(3, 2) * 1e5, random(20), _indices(ops, [0, 1] * 10), 1.5)


def _store(ops: Ops, random: Random) -> Tensor:
    cache = ops.new_cache(PagedSpec(1, 24, 24), 1)
    q = random(3, 2, 24)
    heads = Heads(random(3, 1, 24), random(3, 1, 24), q, random(24), random(24), 1e-5)
    ops.store(cache, heads, _indices(ops, [2, 0, 1]), random(3, 24))
    return torch.cat((q, ops.cached_keys(cache, _indices(ops, [0]), 3)), dim=1)


def _attention(ops: Ops, random: Random) -> Tensor:
    begins = _indices(ops, [0] * 9 + [9] * 11)
    ends = _indices(ops, [9] * 9 + [20] * 11)
    q, k, v = random(3, 20, 2, 72)
    return ops.attention(q, k, v, begins, ends, 0.1)


def _packed_attention(ops: Ops, random: Random) -> Tensor:
    q, k, v = random(3, 50, 2, 20)
    return ops.packed_attention(q, k, v, _indices(ops, [0, 1, 10, 50]), 0.2)


def _paged_attention(latent: bool, ops: Ops, random: Random) -> Tensor:
    """A decoding sequence and a prompt, which share their pages."""
    slots = _indices(ops, range(70))
    cache = ops.new_cache(PagedSpec(1, 88, 64, latent), 5)
    ops.store(cache, Heads(random(70, 1, 88), None if latent else random(70, 1, 64)), slots)
    paging = Paging(
        slots, _indices(ops, [70, *range(50, 70)]), _indices(ops, [0, 1, 21]), _indices(ops, [range(5)] * 2), 1
    )
    return ops.paged_attention(random(21, 2, 88), cache, paging, 0.1)


def _index_cache(random: Random) -> IndexCache:
    """It has three pages, with groups of four."""
    return IndexCache.within(random(3, 16 * IndexCache.token_width(4, 24, 8)), 16, 4, 24, 8)


def _store_index_keys(ops: Ops, random: Random) -> Tensor:
    cache = _index_cache(random)
    ops.store_index_keys(cache, random(40, 24), _indices(ops, range(2, 42)), random(40, 8), random(24), 1e-5)
    return cache.keys


def _select_groups(ops: Ops, random: Random) -> Tensor:
    lengths = _indices(ops, [48, 3, 46])
    paging = Paging(lengths, lengths, _indices(ops, [0, 1, 2, 3]), _indices(ops, [[2, 0, 1]] * 3), 3)
    groups, selected_lengths = ops.select_groups(random(3, 4, 24), _index_cache(random), paging, 3)
    return torch.cat((groups.flatten(), selected_lengths)).sin()


def _sparse_attention(ops: Ops, random: Random) -> Tensor:
    cache = ops.new_cache(PagedSpec(1, 32, 32), 2)
    ops.store(cache, Heads(random(32, 1, 32), random(32, 1, 32)), _indices(ops, range(32)))
    selection = Selection(_indices(ops, [[1, 6, 7], [4, 5, 5]]), _indices(ops, [11, 8]))
    return ops.sparse_attention(random(2, 2, 32), cache, selection, 4, 0.1)


def _gate_by_match(ops: Ops, random: Random) -> Tensor:
    return ops.gate_by_match(random(3, 4, 40), random(3, 4, 40), random(3, 40))


def _add_to_streams(ops: Ops, random: Random) -> Tensor:
    streams = random(3, 4, 40)
    branch = random(3, 40)
    ops.add_to_streams(streams, branch, random(3, 4))
    return torch.cat((streams, branch[:, None]), dim=1)


def _state_batch(ops: Ops) -> StateBatch:
    """A decoding sequence, and a prompt whose last two rows are tentative."""
    return StateBatch(_indices(ops, [0, 1, 41]), _indices(ops, [1, 0]), _indices(ops, [1, 38]), decoding=1)


def _causal_conv(ops: Ops, random: Random) -> Tensor:
    history = random(2, 3, 40)
    out = ops.causal_conv(random(41, 40), random(4, 40), history, _state_batch(ops))
    return torch.cat((out, history.flatten(0, 1)))


def _delta_rule(ops: Ops, random: Random) -> Tensor:
    states = random(2, 2, 16, 32)
    inputs = DeltaInputs(random(41, 1, 16), random(41, 1, 16), random(41, 2, 32), random(41, 2, 1), random(41, 2))
    out = ops.delta_rule(inputs, Decay(random(2) - 3, random(2, 1)), states, _state_batch(ops))
    return torch.cat((4 * out.flatten(), states.flatten()))  # The factor makes the two weigh alike.


def _gate(ops: Ops, random: Random) -> Tensor:
    return ops.gate(random(3, 2, 40), random(3, 2, 40), "silu", random(40), 1e-5)


def _add_norm(ops: Ops, random: Random) -> Tensor:
    x = random(3, 40)
    branch = random(3, 40).to(ops.dtype)
    return torch.cat((ops.add_norm(x, branch, random(40), 1e-5), x, branch))


def _sample(ops: Ops, random: Random) -> Tensor:
    rules = [[0, 0, 1, 1, 0], [1, 0, 9, 1, 0.5], [0.7, 0.01, torch.inf, 0.8, 0.5], [1, 0, torch.inf, 1, 0.5]]
    return ops.sample(random(4, 5000) * 4, torch.tensor(rules, dtype=torch.float64).to(ops.device)).sin()


def _codec(ops: Ops, random: Random) -> Tensor:
    codec = ops.codec(8)
    values = random(3000).to(ops.dtype)
    codec.expand(codec.add(codec.compress(values, 2))[None], values[:1536])
    return values[:1536]


def _replay(ops: Ops, random: Random) -> Tensor:
    """Products side by side, and a norm that follows them in the same launch."""
    weight = ops.pack([Matrix.of(random(128, 512).to(ops.dtype))], 1)
    x = random(1, 512).to(ops.dtype)
    gain = random(128)
    out = random(2, 128)

    def step() -> None:
        for product, row in [(ops.linear(x, weight), row) for row in out.split(1)]:
            ops.norm(product, gain, None, 1e-5, row)

    replay = ops.capture(step)
    x.neg_()
    replay()
    return out


_STORED = {  # between them, every way to unpack a code or a scale
    "Q4_K": WeightFormat(4, torch.int8, offsets="minimum", super_size=64),
    "Q6_K": WeightFormat(6, torch.int8, 16, super_size=64),
    "GPTQ": WeightFormat(3, torch.float16, offsets="zero", scatter=Scatter(16, 48)),
    "NVFP4": WeightFormat(4, torch.float8_e4m3fn, 16, table=E2M1, super_size=ROW, super_dtype=torch.float32),
    "FP8": WeightFormat(8, torch.float32, ROW, fp8=True),
}
_WHOLE = {  # With whole groups and super groups, these take paths of their own on a CPU.
    "Q4_K": replace(_STORED["Q4_K"], super_size=256),
    "Q5_K": replace(_STORED["Q4_K"], bits=5, super_size=256),
    "Q6_K": replace(_STORED["Q6_K"], super_size=256),
    "GPTQ": replace(_STORED["GPTQ"], bits=4, scatter=Scatter(8, 48)),
}
_CHECKS: dict[str, tuple[str, Callable[[Ops, Random], Tensor]]] = {
    "float32 matmul": ("linear", partial(_linear, torch.float32)),
    "float16 matmul": ("linear", partial(_linear, torch.float16)),
    "bfloat16 matmul": ("linear", partial(_linear, torch.bfloat16)),
    "int8 matmul": ("linear", partial(_linear, INT8)),
    "int4 matmul": ("linear", partial(_linear, INT4)),
    **{f"{name} matmul": ("linear", partial(_stored_linear, format)) for name, format in _STORED.items()},
    "refinement": ("refine", _refine),
    "routing": ("route", _route),
    "experts": ("experts", _experts),
    "embedding": ("embed", _embed),
    "norm": ("norm", lambda ops, random: ops.norm(random(3, 2, 40), random(40), random(40), 1e-5)),
    "blend": ("blend_norm", lambda ops, random: ops.blend_norm(random(3, 4, 40), None, random(40), random(40), 1e-5)),
    "SiTU": ("situ", lambda ops, random: ops.situ(random(3, 80) * 9, Situ(4, 25))),
    "angles": ("cos_sin", _cos_sin),
    "rope": ("rope", _rope),
    "cache write": ("store", _store),
    "tower attention": ("attention", _attention),
    "packed attention": ("packed_attention", _packed_attention),
    "paged attention": ("paged_attention", partial(_paged_attention, False)),
    "latent attention": ("paged_attention", partial(_paged_attention, True)),
    "index write": ("store_index_keys", _store_index_keys),
    "group selection": ("select_groups", _select_groups),
    "sparse attention": ("sparse_attention", _sparse_attention),
    "stream norm": ("stream_norm", lambda ops, random: ops.stream_norm(random(3, 4, 40), random(4, 40), 1e-5)),
    "stream mix": ("mix_streams", lambda ops, random: ops.mix_streams(*random(2, 3, 4, 40))),
    "stream update": ("add_to_streams", _add_to_streams),
    "match gate": ("gate_by_match", _gate_by_match),
    "causal convolution": ("causal_conv", _causal_conv),
    "delta rule": ("delta_rule", _delta_rule),
    "gate": ("gate", _gate),
    "sampling": ("sample", _sample),
}
_CPU_CHECKS: dict[str, tuple[str, Callable[[Ops, Random], Tensor]]] = {  # a GPU has no such kernels
    "own int4 matmul": ("linear", partial(_own_linear, INT4)),
    "own int5 matmul": ("linear", partial(_own_linear, INT5)),
    **{f"wide {name} matmul": ("linear", partial(_stored_linear, each, inputs=256)) for name, each in _WHOLE.items()},
    "convolution": ("convolve", _convolve),
    "snake": ("snake", lambda ops, random: ops.snake(random(3, 20), random(20) * 9, random(20))),
}
_GPU_CHECKS: dict[str, tuple[str, Callable[[Ops, Random], Tensor]]] = {
    "large 16-bit matmul": ("linear", partial(_large_linear, WeightFormat.floats(torch.bfloat16))),
    "large int8 matmul": ("linear", partial(_large_linear, INT8)),
    "large int4 matmul": ("linear", partial(_large_linear, INT4)),
    "fused norm": ("add_norm", _add_norm),
    "compression": ("codec", _codec),
    "graph": ("capture", _replay),
}
