"""A mixture of experts, with no word to the host: two grouped products and their weighted sum.

A choice is one (token, expert) pair, numbered token * top_k + k. Intermediate rows lie in that order, so
each is written once, nothing is padded, and a token's sum always has the same order.
"""

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.matmul import (
    add_up,
    addend_of,
    count_splits,
    multiply,
    outputs_of,
    product_task,
    room_for_splits,
    steps_of,
    tiles_of,
)
from moonlet.kernels.gpu.packing import Packed
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task

# Up to this many choices rarely share an expert, so each reads its own and nothing is sorted.
UNSORTED_CHOICES = 32


@triton.jit(do_not_specialize=["first", "splits"])
def _by_choice(
    base: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    w: tl.tuple,
    chosen: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor,
    room: tl.tuple,
    first: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Without `weights`, out[choice] = x[token] times the choice's matrix.

    With them, a token's choices are the splits of one product: out[token] += weight * x[choice] times its matrix.
    """
    T: tl.constexpr = C.T
    place = (tl.program_id(0) - base) // splits
    split = (tl.program_id(0) - base) % splits
    row = place // T.BLOCKS
    block = place % T.BLOCKS
    live = tl.arange(0, T.TOKENS) == 0
    if weights is None:
        choice = row
        source = row // C.TOP_K
        first_step, last_step = steps_of(split, splits, T)
    else:
        choice = row * C.TOP_K + split
        source = row * C.TOP_K + split
        first_step = 0
        last_step = T.STEPS
    expert = tl.load(chosen + choice) - first
    last_step = tl.where((expert >= 0) & (expert < C.EXPERTS), last_step, 0)  # it may be another rank's
    inputs = x + source * x_stride + tl.full((T.TOKENS,), 0, tl.int32)
    sums = multiply(inputs, live, w, expert, block, first_step, last_step, T)
    if weights is not None:
        sums *= tl.load(weights + choice)

    sums, last = add_up(sums, live, room, place, split, splits)
    if last:
        if addend is not None:
            sums += addend_of(addend, choice + tl.arange(0, T.TOKENS), live, block, T)
        y, columns = outputs_of(sums, block, T)
        at = out + (row + tl.arange(0, T.TOKENS))[:, None] * out_stride + columns[None, :]
        inside = live[:, None] & (columns < T.OUTPUTS)[None, :]
        if weights is not None:
            y += tl.load(at, inside).to(tl.float32)
        tl.store(at, y, inside)


@triton.jit(do_not_specialize=["choices", "first"])
def _sort(
    base: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A program for each expert lists its choices in its own row of `order`, so none waits for another."""
    expert = tl.program_id(0) - base
    found = 0
    for start in range(0, choices, C.BLOCK):
        choice = start + tl.arange(0, C.BLOCK)
        own = (tl.load(chosen + choice, choice < choices, -1) == first + expert).to(tl.int32)
        tl.store(order + expert * choices + found + tl.cumsum(own, 0) - 1, choice, own != 0)
        found += tl.sum(own)
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["choices"])
def _by_expert(
    base: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    w: tl.tuple,
    order: tl.tensor,
    counts: tl.tensor,
    addend: tl.tensor,
    choices: tl.tensor,
    C: tl.constexpr,
) -> None:
    """out[choice] = x[choice / SHARING] times the matrix of the choice's expert."""
    T: tl.constexpr = C.T
    tile = (tl.program_id(0) - base) // T.BLOCKS
    block = (tl.program_id(0) - base) % T.BLOCKS
    experts = tl.arange(0, C.EXPERT_BLOCK)
    sizes = tl.load(counts + experts, experts < C.EXPERTS, 0)
    tiles = tl.cdiv(sizes, T.TOKENS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert < C.EXPERTS:  # else the routing did not need this tile
        places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * T.TOKENS + tl.arange(0, T.TOKENS)
        live = places < tl.load(counts + expert)
        choice = tl.load(order + expert * choices + places, live, 0).to(tl.int64)
        sums = multiply(x + choice // C.SHARING * x_stride, live, w, expert, block, 0, T.STEPS, T)
        if addend is not None:
            sums += addend_of(addend, choice, live, block, T)
        y, columns = outputs_of(sums, block, T)
        tl.store(
            out + choice[:, None] * T.OUTPUTS + columns[None, :], y, live[:, None] & (columns < T.OUTPUTS)[None, :]
        )


@triton.jit(do_not_specialize=["first"])
def _combine(
    base: tl.tensor,
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = tl.program_id(0) - base
    token = (program // C.BLOCKS).to(tl.int64)
    columns = program % C.BLOCKS * C.BLOCK + tl.arange(0, C.BLOCK)
    at = out + token * out_stride + columns
    inside = columns < C.WIDTH
    total = tl.load(at, inside).to(tl.float32)
    for k in tl.static_range(tl.constexpr(C.TOP_K)):
        choice = token * C.TOP_K + k
        expert = tl.load(chosen + choice) - first
        result = tl.load(results + choice * C.WIDTH + columns, inside & (expert >= 0) & (expert < C.EXPERTS), 0)
        total += result.to(tl.float32) * tl.load(weights + choice)
    tl.store(at, total, inside)


def experts(
    stream: Stream,
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    chosen: Tensor,
    weights: Tensor,
    out: Tensor,
    first: int,
    addend: Tensor | None = None,
    neurons: Tensor | None = None,
) -> None:
    for way in stream.variants((_unsorted, _sorted), _unsorted if chosen.numel() <= UNSORTED_CHOICES else _sorted):
        way(stream, x, gate_up, down, chosen, weights, out, first, addend, neurons)


def _unsorted(
    stream: Stream,
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    chosen: Tensor,
    weights: Tensor,
    out: Tensor,
    first: int,
    addend: Tensor | None = None,
    neurons: Tensor | None = None,
) -> None:
    chosen = chosen[:UNSORTED_CHOICES]  # a warm-up may bring more, and there are only so many counters
    top_k = chosen.shape[1]

    def product(x: Tensor, weight: Packed, out: Tensor, rows: int, weights: Tensor | None) -> None:
        tile = tiles_of(stream.card, weight, x)[0]
        programs = rows * tile.BLOCKS
        splits = count_splits(stream.card, tile, programs) if weights is None else top_k
        operands = (
            x,
            x.stride(0),
            out,
            out.stride(0),
            weight.planes,
            chosen,
            weights,
            addend if weights is None else None,
        )
        layout = room_for_splits(stream, tile, programs, splits), first, splits
        sizes = {"TOP_K": top_k, "EXPERTS": len(weight.values)}
        stream.launch(product_task(_by_choice, programs * splits, *operands, *layout, out=out, tile=tile, **sizes))

    inner = x.new_empty((chosen.numel(), gate_up.outputs)) if neurons is None else neurons.flatten(0, 1)
    product(x, gate_up, inner, chosen.numel(), None)
    product(inner, down, out, len(chosen), weights)


def _sorted(
    stream: Stream,
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    chosen: Tensor,
    weights: Tensor,
    out: Tensor,
    first: int,
    addend: Tensor | None = None,
    neurons: Tensor | None = None,
) -> None:
    count = len(down.values)
    choices = chosen.numel()
    top_k = chosen.shape[1]
    order = chosen.new_empty((count, choices))
    counts = chosen.new_empty(count)
    stream.launch(Task(_sort, count, (chosen, order, counts, choices, first), Constants(BLOCK=1024), (order, counts)))

    def product(x: Tensor, weight: Packed, sharing: int, result: Tensor, addend: Tensor | None = None) -> Tensor:
        tiles = tiles_of(stream.card, weight, x)[:3]
        # A second tile reads its expert again, so the first has room for somewhat more than the average.
        best = next((tile for tile in tiles if tile.TOKENS * count >= 1.25 * choices), tiles[-1])
        for tile in stream.variants(tiles, best):
            programs = min(choices, choices // tile.TOKENS + count) * tile.BLOCKS  # the most that any routing needs
            operands = x, x.stride(0), result, weight.planes, order, counts, addend, choices
            sizes = {"SHARING": sharing, "EXPERTS": count, "EXPERT_BLOCK": power_of_two(count)}
            task = product_task(_by_expert, programs, *operands, out=result, tile=tile, **sizes)
            stream.launch(task._replace(joins=None))  # it fills the card by itself
        return result

    inner = x.new_empty((choices, gate_up.outputs)) if neurons is None else neurons.flatten(0, 1)
    product(x, gate_up, top_k, inner, addend)
    results = product(inner, down, 1, x.new_empty((choices, down.outputs)))
    across = blocks(down.outputs, 512)
    constants = Constants(EXPERTS=count, TOP_K=top_k, WIDTH=down.outputs, BLOCK=512, BLOCKS=across)
    stream.launch(
        Task(_combine, len(x) * across, (results, chosen, weights, out, out.stride(0), first), constants, (out,))
    )
