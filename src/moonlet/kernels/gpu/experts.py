"""A mixture of experts, with no word to the host: routing, sorting, two grouped products and their sum.

A choice is one (token, expert) pair, numbered token * top_k + k. Intermediate rows lie in that order, so
each is written once, nothing is padded, and a token's sum always has the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks, power_of_two
from moonlet.kernels.gpu.matmul import multiply, tiling
from moonlet.kernels.interface import Routing
from moonlet.kernels.reference import Stack

# Up to this many choices rarely share an expert, so each reads its own and nothing is sorted.
UNSORTED_CHOICES = 32


@triton.jit
def _route(
    logits: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Ties go to the lowest index, and NaN scores still yield valid, distinct indices."""
    token, experts, never = tl.program_id(0), tl.arange(0, BLOCK), float("-inf")
    real = experts < EXPERTS
    x = tl.load(logits + token * stride + experts, real, never).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranks = tl.where(scores == scores, scores, 0.0)
    if bias is not None:
        ranks += tl.load(bias + experts, real)
    ranks = tl.where(real, ranks, never)

    if TOP_GROUPS < GROUPS:
        groups, merits = experts // (EXPERTS // GROUPS), tl.full((BLOCK,), never, tl.float32)
        for group in range(GROUPS):
            members = tl.where(groups == group, ranks, never)
            merit, best = tl.max(members, 0, return_indices=True)
            if EXPERTS > GROUPS:
                merit += tl.max(tl.where(experts == best, never, members))
            merits = tl.where(groups == group, merit, merits)
        for _ in range(TOP_GROUPS):
            merits = tl.where(groups == tl.argmax(merits, 0) // (EXPERTS // GROUPS), never, merits)
        ranks = tl.where(merits == never, ranks, never)

    places = tl.full((BLOCK,), -1, tl.int32)
    for place in range(TOP_K):
        taken = experts == tl.argmax(ranks, 0)
        places, ranks = tl.where(taken, place, places), tl.where(taken, never, ranks)
    if NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    tl.store(chosen + token * TOP_K + places, experts, places >= 0)
    tl.store(weights + token * TOP_K + places, scores * scale, places >= 0)


def route(card: Card, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    chosen, weights = (logits.new_empty((tokens, routing.top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    card.launch(
        _route,
        (tokens,),
        *(logits, logits.stride(0), bias, chosen, weights, float(routing.scale)),
        EXPERTS=count,
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        BLOCK=power_of_two(count),
        num_warps=1,  # whose reductions need no shared memory
    )
    return chosen, weights


@triton.jit(do_not_specialize=["choices", "first"])
def _sort(
    chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, choices: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program for each expert lists its choices in its own row of `order`, so none waits for another."""
    expert, found = tl.program_id(0), 0
    for start in range(0, choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        own = (tl.load(chosen + choice, choice < choices, -1) == first + expert).to(tl.int32)
        tl.store(order + expert * choices + found + tl.cumsum(own, 0) - 1, choice, own != 0)
        found += tl.sum(own)
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["choices", "first"])
def _grouped(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    first: tl.tensor,
    SHARING: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[choice] = x[choice / SHARING] times the matrix of the choice's expert."""
    block, tile = tl.program_id(0), tl.program_id(1)
    if TOKENS == 1:
        expert = tl.load(chosen + tile) - first
        choice = tile + tl.arange(0, 1)
        live = choice < choices
    else:
        experts = tl.arange(0, EXPERT_BLOCK)
        sizes = tl.load(counts + experts, experts < EXPERTS, 0)
        tiles = tl.cdiv(sizes, TOKENS)
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32))
        places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        live = places < tl.sum(tl.where(experts == expert, sizes, 0))
        choice = tl.load(order + expert * choices + places, live, 0)
    if (expert < 0) | (expert >= EXPERTS):  # another rank's expert, or a tile that the routing did not need
        return

    choice = choice.to(tl.int64)
    inputs = x + choice // SHARING * x_stride
    y, columns = multiply(inputs, values, scales, expert, block, OUTPUTS, INPUTS, BITS, GATED, TOKENS, ROWS, DEPTH)
    tl.store(out + choice[:, None] * OUTPUTS + columns[None, :], y, live[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["first"])
def _combine(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = out + token * out_stride + columns, columns < WIDTH
    total = tl.load(at, inside).to(tl.float32)
    for k in tl.static_range(TOP_K):
        choice = token * TOP_K + k
        expert = tl.load(chosen + choice) - first
        result = tl.load(results + choice * WIDTH + columns, inside & (expert >= 0) & (expert < EXPERTS), 0)
        total += result.to(tl.float32) * tl.load(weights + choice)
    tl.store(at, total, inside)


def experts(
    card: Card, x: Tensor, gate_up: Stack, down: Stack, chosen: Tensor, weights: Tensor, out: Tensor, first: int
) -> None:
    count, choices, top_k = len(down.values), chosen.numel(), chosen.shape[1]
    order = counts = None
    if choices > UNSORTED_CHOICES:
        order, counts = chosen.new_empty((count, choices)), chosen.new_empty(count)
        card.launch(_sort, (count,), chosen, order, counts, choices, first, BLOCK=1024)

    def product(rows: Tensor, weight: Stack, sharing: int) -> Tensor:
        each = 1 if order is None else max(2, blocks(choices, count))
        tile = tiling(card, rows, weight, each, min(count, choices))
        tiles = min(choices, choices // tile["TOKENS"] + count)  # the most that any routing needs
        result = rows.new_empty((choices, weight.outputs))
        card.launch(
            _grouped,
            (blocks(weight.values.shape[1], tile["ROWS"]), tiles),
            *(rows, rows.stride(0), result, weight.values, weight.scales, chosen, order, counts, choices, first),
            SHARING=sharing,
            EXPERTS=count,
            EXPERT_BLOCK=power_of_two(count),
            **tile,
        )
        return result

    results, width = product(product(x, gate_up, top_k), down, 1), down.outputs
    operands = results, chosen, weights, out, out.stride(0), first
    card.launch(_combine, (len(x), blocks(width, 512)), *operands, EXPERTS=count, TOP_K=top_k, WIDTH=width, BLOCK=512)
