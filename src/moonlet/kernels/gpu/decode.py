"""Attention for sequences that bring one token each, split by work.

The number of programs depends on no length, so that a step can be replayed. Each works out from the lengths which
part of which sequence is its own: a long sequence among short ones then has most of the card.
"""

import torch
import triton
import triton.language as tl

from moonlet.kernels.gpu.attention import AttentionCall, attend
from moonlet.kernels.gpu.card import blocks
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import Paging

_SEQUENCES_AT_ONCE = 256
_KEYS_FOR_EACH_ROW = 8  # at least, in a part. With fewer, its results would be a good share of the bytes that it reads


@triton.jit
def _lengths(ends: tl.tensor, start: tl.tensor, sequences: tl.tensor, C: tl.constexpr) -> tl.tensor:
    sequence = start + tl.arange(0, C.SEQUENCES)
    return tl.load(ends + sequence, sequence < sequences, 0)


@triton.jit
def _share_out(
    ends: tl.tensor, sequences: tl.tensor, part: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A part's sequence, that sequence's first part, and the most keys in any. The keys make about `wanted` parts."""
    total = 0
    sequence = 0
    first = 0
    passed = 0
    for start in range(0, sequences, C.SEQUENCES):
        total += tl.sum(_lengths(ends, start, sequences, C))
    share = tl.maximum(tl.cdiv(total, wanted), C.LEAST_KEYS)
    for start in range(0, sequences, C.SEQUENCES):
        parts = tl.cdiv(_lengths(ends, start, sequences, C), share)
        earlier = passed + tl.cumsum(parts, 0) <= part
        sequence += tl.sum(earlier.to(tl.int32))
        first += tl.sum(tl.where(earlier, parts, 0))
        passed += tl.sum(parts)
    return sequence, first, share


@triton.jit(do_not_specialize=["table_stride", "sequences", "wanted"], do_not_specialize_on_alignment=["ends", "table"])
def _decode(
    base: tl.tensor,
    operands: tl.tuple,
    results: tl.tensor,
    masses: tl.tensor,
    spans: tl.tensor,
    ends: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    wanted: tl.tensor,
    C: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (C.SHARING + C.QUERIES - 1) // C.QUERIES
    program = tl.program_id(0)
    part = program // (C.HEADS * TILES)
    head = program // TILES % C.HEADS
    tile = program % TILES
    sequence, first, share = _share_out(ends, sequences, part, wanted, C)
    if sequence >= sequences:
        return

    length = tl.load(ends + sequence)
    parts = tl.cdiv(length, share)
    size = tl.cdiv(length, parts * C.KEYS) * C.KEYS
    low = (part - first) * size
    tl.store(spans + 2 * sequence + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, first, parts), part == first)

    member = tile * C.QUERIES + tl.arange(0, C.QUERIES)
    zeros = tl.full((C.QUERIES,), 0, tl.int32)
    live = member < C.SHARING
    row = (part.to(tl.int64) * C.HEADS + head) * C.SHARING + member
    pages = table + sequence * table_stride
    high = tl.minimum(low + size, length)
    token = sequence + zeros
    end = length + zeros
    mass = attend(operands, head, token, member, live, pages, None, end, low, high, results + row * C.VALUE_WIDTH, C)
    tl.store(masses + row, mass, live)


@triton.jit
def _merge(
    base: tl.tensor, results: tl.tensor, masses: tl.tensor, spans: tl.tensor, out: tl.tensor, C: tl.constexpr
) -> None:
    """The mean of the parts' results, weighted by their shares of the softmax. Each sequence has `ROWS` of them."""
    row = tl.program_id(0) // C.BLOCKS
    columns = tl.program_id(0) % C.BLOCKS * C.BLOCK + tl.arange(0, C.BLOCK)
    first = tl.load(spans + row // C.ROWS * 2)
    parts = tl.load(spans + row // C.ROWS * 2 + 1)
    peak = tl.full((), -1e30, tl.float32)
    mass = tl.zeros((), tl.float32)
    sums = tl.full((C.BLOCK,), 0, tl.float32)
    for start in range(0, parts, C.PARTS):
        part = start + tl.arange(0, C.PARTS)
        at = (first + part).to(tl.int64) * C.ROWS + row % C.ROWS
        logarithms = tl.load(masses + at, part < parts, float("-inf"))
        inside = (part < parts)[:, None] & (columns < C.WIDTH)[None, :]
        some = tl.load(results + at[:, None] * C.WIDTH + columns[None, :], inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(logarithms))
        weights = tl.exp2(logarithms - new_peak)
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights)
        sums = sums * decay + tl.sum(some * weights[:, None], 0)
    tl.store(out + row * C.WIDTH + columns, sums / mass, columns < C.WIDTH)


def decode(attention: AttentionCall, paging: Paging) -> None:
    stream = attention.stream
    out = attention.out
    table = paging.page_table
    sequences = paging.decoding
    _, rows, width = out.shape
    sharing = attention.sharing
    least = _KEYS_FOR_EACH_ROW * max(16, sharing)
    tile = attention.tile(sharing, paged=True, HEADS=attention.heads, SEQUENCES=_SEQUENCES_AT_ONCE, LEAST_KEYS=least)
    each = attention.heads * blocks(sharing, tile.QUERIES)
    wanted = blocks(stream.card.tuning.attention_waves * stream.card.processors, each)
    parts = wanted + sequences  # each sequence rounds its number up
    results, masses = (out.new_empty(parts * rows * size, dtype=torch.float32) for size in (width, 1))
    found = results, masses, table.new_empty(2 * sequences)
    arguments = attention.operands, *found, paging.lengths, table, table.stride(0), sequences, wanted
    stream.launch(Task(_decode, parts * each, arguments, tile, found, None, tile.warps, tile.stages))
    sizes = Constants(ROWS=rows, WIDTH=width, PARTS=32, BLOCK=64, BLOCKS=blocks(width, 64))
    stream.launch(Task(_merge, sequences * rows * sizes.BLOCKS, (*found, out), sizes, (out,), warps=2))
