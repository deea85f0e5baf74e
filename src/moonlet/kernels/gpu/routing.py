"""From a router's logits to each token's experts and their weights, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task
from moonlet.kernels.interface import Routing


@triton.jit
def _route(
    base: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Ties go to the lowest index, and NaN scores still yield valid, distinct indices."""
    token = tl.program_id(0) - base
    experts = tl.arange(0, C.BLOCK)
    never = float("-inf")
    real = experts < C.EXPERTS
    x = tl.load(logits + token * stride + experts, real, never).to(tl.float32)
    if C.SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranks = tl.where(scores == scores, scores, 0.0)
    if bias is not None:
        ranks += tl.load(bias + experts, real)
    ranks = tl.where(real, ranks, never)

    if C.TOP_GROUPS < C.GROUPS:
        groups = experts // (C.EXPERTS // C.GROUPS)
        merits = tl.full((C.BLOCK,), never, tl.float32)
        for group in range(C.GROUPS):
            members = tl.where(groups == group, ranks, never)
            merit, best = tl.max(members, 0, return_indices=True)
            if C.EXPERTS > C.GROUPS:
                merit += tl.max(tl.where(experts == best, never, members))
            merits = tl.where(groups == group, merit, merits)
        for _ in range(C.TOP_GROUPS):
            merits = tl.where(groups == tl.argmax(merits, 0) // (C.EXPERTS // C.GROUPS), never, merits)
        ranks = tl.where(merits == never, ranks, never)

    places = tl.full((C.BLOCK,), -1, tl.int32)
    for place in range(C.TOP_K):
        taken = experts == tl.argmax(ranks, 0)
        places = tl.where(taken, place, places)
        ranks = tl.where(taken, never, ranks)
    if C.NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    tl.store(chosen + token * C.TOP_K + places, experts, places >= 0)
    tl.store(weights + token * C.TOP_K + places, scores * scale, places >= 0)


def route(stream: Stream, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    chosen, weights = (logits.new_empty((tokens, routing.top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    task = Task.light(
        _route,
        tokens,
        *(logits, logits.stride(0), bias, chosen, weights, float(routing.scale)),
        writes=(chosen, weights),
        EXPERTS=count,
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        BLOCK=power_of_two(count),
    )
    stream.launch(task._replace(warps=1))  # whose reductions need no shared memory
    return chosen, weights
