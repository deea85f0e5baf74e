"""A mixture of experts, with no word to the host: two grouped products and their weighted sum.

A choice is one (token, expert) pair, numbered token * top_k + k. Intermediate rows lie in that order, so
each is written once, nothing is padded, and a token's sum always has the same order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.matmul import (
    add_up,
    addend_of,
    columns_of,
    count_splits,
    gate_and_up,
    multiply,
    product_task,
    room_for_splits,
    steps_of,
    tiles_of,
)
from moonlet.kernels.gpu.packing import Packed
from moonlet.kernels.gpu.situ import situ_neurons
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import SwigluVariant
from moonlet.kernels.situ import Situ

# Up to this many choices rarely share an expert, so each reads its own and nothing is sorted.
UNSORTED_CHOICES = 32


class _Matrices(NamedTuple):
    """One of the two stacks, with a row of biases for each expert if it has them."""

    weight: Packed
    bias: Tensor | None = None
    alpha: float = 1.0  # This and `limit` are `ClampedSwiglu`'s, and count only for a gated stack with biases.
    limit: float = 0.0
    up_limit: float | None = None  # If it is set, `limit` and this are the bounds of a `Situ`.
    addend: Tensor | None = None  # It has a row for each choice.

    @property
    def operands(self) -> tuple[object, ...]:
        return self.weight.planes, self.bias, self.alpha, self.limit, self.up_limit, self.addend


@triton.jit
def _outputs(
    sums: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_limit: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """Returns `[TOKENS, columns]` of one expert, after its biases and its gate."""
    columns = columns_of(block, T)[None, :]
    if T.GATED:
        gate, up = gate_and_up(sums, T)
        if up_limit is not None:
            y = situ_neurons(gate, up, limit, up_limit)
        elif bias is None:
            y = gate * tl.sigmoid(gate) * up
        else:
            at = bias + expert * 2 * T.OUTPUTS + columns
            gate = tl.minimum(gate + tl.load(at, columns < T.OUTPUTS), limit)
            up = tl.clamp(up + tl.load(at + T.OUTPUTS, columns < T.OUTPUTS), -limit, limit)
            y = (up + 1) * gate * tl.sigmoid(alpha * gate)
    else:
        y = tl.trans(sums)
        if bias is not None:
            y += tl.load(bias + expert * T.OUTPUTS + columns, columns < T.OUTPUTS)
    return y


@triton.jit(do_not_specialize=["first", "splits"], do_not_specialize_on_alignment=["bias"])
def _by_choice(
    base: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_limit: tl.tensor,
    addend: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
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
    own = (expert >= 0) & (expert < C.EXPERTS)  # it may be another rank's
    last_step = tl.where(own, last_step, 0)
    inputs = x + source * x_stride + tl.full((T.TOKENS,), 0, tl.int32)
    sums = multiply(inputs, live, w, expert, block, first_step, last_step, T)
    if weights is not None:
        if bias is not None:
            outputs = columns_of(block, T)[:, None]
            sums += tl.load(bias + expert * T.OUTPUTS + outputs, own & (outputs < T.OUTPUTS), 0.0)
        sums *= tl.load(weights + choice)

    sums, last = add_up(sums, live, room, place, split, splits)
    if last:
        if addend is not None:
            sums += addend_of(addend, choice + tl.arange(0, T.TOKENS), live, block, T)
        columns = columns_of(block, T)
        at = out + (row + tl.arange(0, T.TOKENS))[:, None] * out_stride + columns[None, :]
        inside = live[:, None] & (columns < T.OUTPUTS)[None, :]
        if weights is None:
            y = _outputs(sums, bias, alpha, limit, up_limit, tl.where(own, expert, 0), block, T)
        else:
            y = tl.trans(sums) + tl.load(at, inside).to(tl.float32)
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


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["bias"])
def _by_expert(
    base: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_limit: tl.tensor,
    addend: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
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
        y = _outputs(sums, bias, alpha, limit, up_limit, expert, block, T)
        columns = columns_of(block, T)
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
    swiglu: SwigluVariant | None,
    addend: Tensor | None,
    neurons: Tensor | None,
) -> None:
    if swiglu is None:
        stacks = _Matrices(gate_up, addend=addend), _Matrices(down)
    elif isinstance(swiglu, Situ):
        gated = _Matrices(gate_up, limit=float(swiglu.gate_bound), up_limit=float(swiglu.up_bound), addend=addend)
        stacks = gated, _Matrices(down)
    else:
        gated = _Matrices(gate_up, swiglu.gate_up_bias, float(swiglu.alpha), float(swiglu.limit), addend=addend)
        stacks = gated, _Matrices(down, swiglu.down_bias)
    neurons = x.new_empty((chosen.numel(), gate_up.outputs)) if neurons is None else neurons.flatten(0, 1)
    for way in stream.variants((_unsorted, _sorted), _unsorted if chosen.numel() <= UNSORTED_CHOICES else _sorted):
        way(stream, x, *stacks, neurons, chosen, weights, out, first)


def _unsorted(
    stream: Stream,
    x: Tensor,
    gate_up: _Matrices,
    down: _Matrices,
    neurons: Tensor,
    chosen: Tensor,
    weights: Tensor,
    out: Tensor,
    first: int,
) -> None:
    chosen = chosen[:UNSORTED_CHOICES]  # a warm-up may bring more, and there are only so many counters
    top_k = chosen.shape[1]

    def product(x: Tensor, matrices: _Matrices, out: Tensor, rows: int, weights: Tensor | None) -> None:
        tile = tiles_of(stream.card, matrices.weight, x)[0]
        programs = rows * tile.BLOCKS
        splits = count_splits(stream.card, tile, programs) if weights is None else top_k
        operands = x, x.stride(0), out, out.stride(0), *matrices.operands, chosen, weights
        layout = room_for_splits(stream, tile, programs, splits), first, splits
        sizes = {"TOP_K": top_k, "EXPERTS": len(matrices.weight.values)}
        stream.launch(product_task(_by_choice, programs * splits, *operands, *layout, out=out, tile=tile, **sizes))

    product(x, gate_up, neurons, chosen.numel(), None)
    product(neurons, down, out, len(chosen), weights)


def _sorted(
    stream: Stream,
    x: Tensor,
    gate_up: _Matrices,
    down: _Matrices,
    neurons: Tensor,
    chosen: Tensor,
    weights: Tensor,
    out: Tensor,
    first: int,
) -> None:
    count = len(down.weight.values)
    choices = chosen.numel()
    top_k = chosen.shape[1]
    order = chosen.new_empty((count, choices))
    counts = chosen.new_empty(count)
    stream.launch(Task(_sort, count, (chosen, order, counts, choices, first), Constants(BLOCK=1024), (order, counts)))

    def product(x: Tensor, matrices: _Matrices, sharing: int, result: Tensor) -> None:
        tiles = tiles_of(stream.card, matrices.weight, x)[:3]
        # A second tile reads its expert again, so the first has room for somewhat more than the average.
        best = next((tile for tile in tiles if tile.TOKENS * count >= 1.25 * choices), tiles[-1])
        for tile in stream.variants(tiles, best):
            programs = min(choices, choices // tile.TOKENS + count) * tile.BLOCKS  # the most that any routing needs
            operands = x, x.stride(0), result, *matrices.operands, order, counts, choices
            sizes = {"SHARING": sharing, "EXPERTS": count, "EXPERT_BLOCK": power_of_two(count)}
            task = product_task(_by_expert, programs, *operands, out=result, tile=tile, **sizes)
            stream.launch(task._replace(joins=None))  # it fills the card by itself

    results = x.new_empty((choices, down.weight.outputs))
    product(x, gate_up, top_k, neurons)
    product(neurons, down, 1, results)
    across = blocks(down.weight.outputs, 512)
    constants = Constants(EXPERTS=count, TOP_K=top_k, WIDTH=down.weight.outputs, BLOCK=512, BLOCKS=across)
    stream.launch(
        Task(_combine, len(x) * across, (results, chosen, weights, out, out.stride(0), first), constants, (out,))
    )
