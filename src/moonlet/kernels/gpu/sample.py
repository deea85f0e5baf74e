"""Samples a token from each row of scores, with no sort.

The few tokens that could be kept are copied out. Top-k and top-p then each find their least weight by bisection:
floats that are not negative order as their bits do, so 30 halvings give it exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import NOT_FINITE


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, count: tl.tensor, other: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    places = start + tl.arange(0, C.BLOCK)
    return tl.load(row + places, places < count, other)


@triton.jit
def _measure(weights: tl.tensor, count: tl.tensor, least: tl.tensor, MASS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The sum, or else the number, of the weights whose bits are at least `least`."""
    sums = tl.full((C.BLOCK,), 0, tl.float32)
    for start in range(0, count, C.BLOCK):
        some = _block(weights, start, count, 0.0, C)
        sums += tl.where(some.to(tl.int32, bitcast=True) >= least, some if MASS else 1.0, 0.0)
    return tl.sum(sums)


@triton.jit
def _least(weights: tl.tensor, count: tl.tensor, wanted: tl.tensor, MASS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The bits of the largest weight from which on the measure is as `wanted`, or 0."""
    low = 0
    high = 0x3F800001  # just above the best token's weight of 1
    while low + 1 < high:
        middle = low + (high - low) // 2
        enough = _measure(weights, count, middle, MASS, C) >= wanted
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle)
    return low


@triton.jit
def _keep_best(weights: tl.tensor, count: tl.tensor, wanted: tl.tensor, MASS: tl.constexpr, C: tl.constexpr) -> None:
    """Zero all but the fewest largest weights that measure as `wanted`. Of equal ones, the first are kept."""
    bits = _least(weights, count, wanted, MASS, C)
    least = bits.to(tl.float32, bitcast=True)
    passed = 0
    lacking = wanted - _measure(weights, count, bits + 1, MASS, C)
    for start in range(0, count, C.BLOCK):
        places = start + tl.arange(0, C.BLOCK)
        some = _block(weights, start, count, 0.0, C)
        ties = (some == least).to(tl.int32)
        before = passed + tl.cumsum(ties, 0) - 1
        needed = (before == 0) | (before * (least if MASS else 1.0) < lacking)
        tl.store(weights + places, 0.0, (places < count) & ((some < least) | (some == least) & ~needed))
        passed += tl.sum(ties)
    tl.debug_barrier()


@triton.jit
def _pick(weights: tl.tensor, count: tl.tensor, uniform: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Where the running sum passes this share of the total. However sums round, that is never at a weight of 0."""
    left = tl.zeros((), tl.float64)
    picked = 0
    for start in range(0, count, C.BLOCK):
        left += tl.sum(_block(weights, start, count, 0.0, C))
    left *= uniform
    for start in range(0, count, C.BLOCK):
        some = _block(weights, start, count, 0.0, C)
        mass = tl.sum(some)
        if (left >= 0) & (left < mass):
            places = start + tl.arange(0, C.BLOCK)
            past = (some > 0) & (tl.cumsum(some, 0) > left.to(tl.float32))
            picked = tl.min(tl.where(past, places, tl.max(tl.where(some > 0, places, 0))))
        left -= mass
    return picked


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["scores"])
def _sample(
    base: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    rules: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    C: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, C.BLOCK)
    never = float("-inf")
    scores = scores + row * stride
    rules = rules + row * 5
    weights = weights + row * C.ROOM
    tokens = tokens + row * C.ROOM
    tops = tl.full((C.BLOCK,), never, tl.float32)
    starts = tl.full((C.BLOCK,), 0, tl.int32)
    for start in range(0, C.VOCABULARY, C.BLOCK):
        some = _block(scores, start, C.VOCABULARY, float("-inf"), C)
        some = tl.where(some == some, some, -never)
        starts = tl.where(some > tops, start, starts)
        tops = tl.maximum(tops, some)
    peak = tl.max(tops)
    temperature = tl.load(rules).to(tl.float32)
    token = tl.min(tl.where(tops == peak, starts + lanes, C.VOCABULARY))

    if tl.abs(peak) == -never:
        token = C.NOT_FINITE
    elif temperature > 0:
        floor = tl.load(rules + 1).to(tl.float32)
        top_k = tl.load(rules + 2).to(tl.float32)
        top_p = tl.load(rules + 3).to(tl.float32)
        if top_k <= C.BLOCK:  # the best of each lane are that many tokens already
            tops = tl.exp((tops - peak) / temperature)
            tl.store(weights + lanes, tl.where(tops > 0, tops, 0.0))
            tl.debug_barrier()
            floor = tl.maximum(floor, _least(weights, C.BLOCK, top_k, False, C).to(tl.float32, bitcast=True))
            tl.debug_barrier()
        # The weights under this bound add up to less than top-p leaves out, so only their sum matters.
        bound = tl.where(top_k < C.VOCABULARY, 0.0, (1 - top_p) / C.VOCABULARY)
        count = 0
        dust = tl.full((C.BLOCK,), 0, tl.float32)
        for start in range(0, C.VOCABULARY, C.BLOCK):
            some = tl.exp((_block(scores, start, C.VOCABULARY, float("-inf"), C) - peak) / temperature)
            kept = (some >= floor) & (some > bound)
            dust += tl.where((some >= floor) & ~kept, some, 0.0)
            places = count + tl.cumsum(kept.to(tl.int32), 0) - 1
            tl.store(weights + places, some, kept)
            tl.store(tokens + places, start + lanes, kept)
            count += tl.sum(kept.to(tl.int32))
        tl.debug_barrier()

        if top_k < count:
            _keep_best(weights, count, top_k, False, C)
        if top_p < 1:
            _keep_best(weights, count, top_p * (_measure(weights, count, 0, True, C) + tl.sum(dust)), True, C)
        token = tl.load(tokens + _pick(weights, count, tl.load(rules + 4), C), count > 0, token)
    tl.store(out + row, token)


def sample(stream: Stream, scores: Tensor, rules: Tensor) -> Tensor:
    rows, vocabulary = scores.shape
    out = scores.new_empty(len(scores), dtype=torch.int64)
    block = min(4096, max(1024, power_of_two(vocabulary)))
    sizes = Constants(VOCABULARY=vocabulary, BLOCK=block, ROOM=max(block, vocabulary), NOT_FINITE=NOT_FINITE)
    room = [scores.new_empty((rows, sizes.ROOM), dtype=dtype) for dtype in (torch.float32, torch.int32)]
    stream.launch(Task(_sample, rows, (scores, scores.stride(0), rules, *room, out), sizes, (out,), warps=8))
    return out
