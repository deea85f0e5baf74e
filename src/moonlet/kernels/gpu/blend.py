"""Attention residuals: a token attends over the parts of its own residual, and the blend is normed."""

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task


@triton.jit
def _score(part: tl.tensor, query: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.sum(part * query) * tl.rsqrt(tl.sum(part * part) / C.WIDTH + eps)


@triton.jit(do_not_specialize=["num_parts"])
def _blend_norm(
    base: tl.tensor,
    parts: tl.tensor,
    stride: tl.tensor,
    num_parts: tl.tensor,
    branch: tl.tensor,
    query: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A program takes one token. Its softmax is kept as it goes, so that each part is read once."""
    token = (tl.program_id(0) - base).to(tl.int64)
    columns = tl.arange(0, C.BLOCK)
    inside = columns < C.WIDTH
    at = parts + token * stride + columns
    blend = tl.load(at, inside, 0.0)
    if branch is not None:
        blend += tl.load(branch + token * C.WIDTH + columns, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may have read one value, and another writes it
        tl.store(at, blend, inside)
        tl.store(branch + token * C.WIDTH + columns, 0.0, inside)

    own_query = tl.load(query + columns, inside, 0.0)
    peak = _score(blend, own_query, eps, C)
    total = tl.full((), 1.0, tl.float32)
    for index in range(1, num_parts):
        part = tl.load(at + index * C.WIDTH, inside, 0.0)
        score = _score(part, own_query, eps, C)
        new_peak = tl.maximum(peak, score)
        kept = tl.exp(peak - new_peak)
        share = tl.exp(score - new_peak)
        blend = blend * kept + part * share
        total = total * kept + share
        peak = new_peak

    blend /= total
    blend *= tl.rsqrt(tl.sum(blend * blend) / C.WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(out + token * C.WIDTH + columns, blend, inside)


def blend_norm(
    stream: Stream, parts: Tensor, branch: Tensor | None, query: Tensor, weight: Tensor, eps: float, out: Tensor
) -> None:
    tokens, num_parts, width = parts.shape
    assert (num_parts == 1 or parts.stride(1) == width) and (branch is None or branch.is_contiguous())
    block = power_of_two(width)
    operands = parts, parts.stride(0), num_parts, branch, query, weight, out, float(eps)
    writes = (out,) if branch is None else (out, parts, branch)
    task = Task.light(_blend_norm, tokens, *operands, writes=writes, WIDTH=width, BLOCK=block)
    # A thread holds its share of three rows, for which the four warps of a joined launch have too few registers.
    stream.launch(task._replace(warps=16, joins=None) if block > 2048 else task)
