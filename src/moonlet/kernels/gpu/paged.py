"""Attention over the paged cache, with the keys shared out over the whole card.

A sequence's rows are cut into tiles, and its keys into splits. A part is one tile against one split, and a program
takes one part for one cached head. The number of programs depends only on the shapes, so that a step can be replayed.
Each works out from the lengths which part is its own. One long sequence among short ones then has most of the card,
whether it brings one token or a short turn. The results of a token's splits are merged by a second kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.attention import PROMPT_ROWS, AttentionCall, attend, put_values
from moonlet.kernels.gpu.card import blocks
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import Paging

_SEQUENCES_AT_ONCE = 256
_KEYS_FOR_EACH_ROW = 8  # at least, in a split. With fewer, its results would be a good share of the bytes that it reads


@triton.jit
def _sizes(layout: tl.tuple, sequence: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tokens, tiles and keys of some sequences. They are 0 for those that this launch does not take."""
    starts, lengths, window, sequences, fewest_tokens, most_tokens = layout
    stop = tl.load(starts + sequence + 1, sequence < sequences, 0)
    tokens = stop - tl.load(starts + sequence, sequence < sequences, 0)
    taken = (tokens >= fewest_tokens) & (tokens <= most_tokens)
    tokens = tl.where(taken, tokens, 0)
    keys = tl.load(lengths + stop - 1, taken, 0)
    if C.WINDOWED:
        keys = tl.minimum(keys, window)
    return tokens, (tokens * C.SHARING + C.QUERIES - 1) // C.QUERIES, keys


@triton.jit
def _share_out(
    layout: tl.tuple, sequences: tl.tensor, part: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Cuts the work into about `wanted` parts, and finds one of them.

    Returns the part's sequence, that sequence's first part and first slot for results, and the most keys in a split.
    """
    work = tl.zeros((), tl.int64)
    for start in range(0, sequences, C.SEQUENCES):
        tokens, tiles, keys = _sizes(layout, start + tl.arange(0, C.SEQUENCES), C)
        work += tl.sum(tiles.to(tl.int64) * keys)
    share = tl.maximum(tl.cdiv(work, wanted), C.LEAST_KEYS).to(tl.int32)

    sequence = 0
    first_part = 0
    first_slot = 0
    passed = 0
    for start in range(0, sequences, C.SEQUENCES):
        tokens, tiles, keys = _sizes(layout, start + tl.arange(0, C.SEQUENCES), C)
        splits = tl.cdiv(keys, share)
        earlier = passed + tl.cumsum(tiles * splits, 0) <= part
        sequence += tl.sum(earlier.to(tl.int32))
        first_part += tl.sum(tl.where(earlier, tiles * splits, 0))
        first_slot += tl.sum(tl.where(earlier & (splits > 1), tokens * splits, 0))
        passed += tl.sum(tiles * splits)
    return sequence, first_part, first_slot, share


@triton.jit(
    do_not_specialize=["table_stride", "window", "sequences", "fewest_tokens", "most_tokens", "wanted", "base_slot"],
    do_not_specialize_on_alignment=["starts", "lengths", "ends", "table", "sinks"],
)
def _paged(
    base: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    results: tl.tensor,
    masses: tl.tensor,
    spans: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    sequences: tl.tensor,
    fewest_tokens: tl.tensor,
    most_tokens: tl.tensor,
    wanted: tl.tensor,
    base_slot: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A token with one split goes straight to `out`. One with more has a slot of `results` and `masses` for each.

    `spans` gets each token's first slot and its number of splits.
    """
    # The last tiles of a prompt see the most keys, so they are begun first.
    part = (tl.num_programs(0) - 1 - tl.program_id(0)) // C.HEADS
    head = tl.program_id(0) % C.HEADS
    layout = starts, lengths, window, sequences, fewest_tokens, most_tokens
    sequence, first_part, first_slot, share = _share_out(layout, sequences, part, wanted, C)
    if sequence >= sequences:
        return

    tokens, tiles, keys = _sizes(layout, sequence, C)
    splits = tl.cdiv(keys, share)
    split = (part - first_part) // tiles
    rows = (part - first_part) % tiles * C.QUERIES + tl.arange(0, C.QUERIES)
    live = rows // C.SHARING < tokens
    member = rows % C.SHARING
    place = tl.minimum(rows // C.SHARING, tokens - 1)
    token = (tl.load(starts + sequence) + place).to(tl.int64)
    slot = base_slot + first_slot + place * splits
    writes_span = live & (member == 0) & (split == 0) & (head == 0)
    tl.store(spans + 2 * token, slot, writes_span)
    tl.store(spans + 2 * token + 1, splits, writes_span)

    end = tl.load(ends + token)
    begin = None
    low = 0
    if C.WINDOWED:
        begin = tl.maximum(tl.load(lengths + token) - window, 0)
        low = tl.min(begin)
    size = tl.cdiv(tl.max(end) - low, splits * C.KEYS) * C.KEYS
    low += split * size
    high = tl.minimum(low + size, tl.max(end))

    query_head = head * C.SHARING + member
    sink = None
    if sinks is not None:  # It joins the first split's softmax, in powers of 2 as the scores are.
        sink = tl.where(split == 0, tl.load(sinks + query_head) * 1.4426950409, float("-inf"))
    pages = table + sequence.to(tl.int64) * table_stride
    main, rest, mass = attend(operands, head, token, member, live, pages, begin, end, low, high, sink, C)
    if splits == 1:
        put_values(out + (token * C.HEADS * C.SHARING + query_head) * C.VALUE_WIDTH, live, main, rest, C)
    else:
        row = (slot + split).to(tl.int64) * C.HEADS * C.SHARING + query_head
        put_values(results + row * C.VALUE_WIDTH, live, main, rest, C)
        tl.store(masses + row, mass, live)


@triton.jit
def _merged(
    results: tl.tensor,
    masses: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Returns the mean of a token's splits, weighted by their shares of the softmax. A slot has `HEADS` rows."""
    peak = tl.full((), -1e30, tl.float32)
    mass = tl.zeros((), tl.float32)
    sums = tl.full((C.BLOCK,), 0, tl.float32)
    for start in range(0, splits, C.SPLITS):
        split = start + tl.arange(0, C.SPLITS)
        row = (first + split).to(tl.int64) * C.HEADS + head
        logarithms = tl.load(masses + row, split < splits, float("-inf"))
        inside = (split < splits)[:, None] & (columns < C.WIDTH)[None, :]
        some = tl.load(results + row[:, None] * C.WIDTH + columns[None, :], inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(logarithms))
        weights = tl.exp2(logarithms - new_peak)
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights)
        sums = sums * decay + tl.sum(some * weights[:, None], 0)
    return sums / mass


@triton.jit(do_not_specialize=["tokens", "lanes"])
def _merge(
    base: tl.tensor,
    results: tl.tensor,
    masses: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    lanes: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A program takes some columns of one head, for every `lanes`th token.

    Most tokens of a long prompt have one split, so it looks at many at once and passes over those.
    """
    columns = tl.program_id(0) % C.BLOCKS * C.BLOCK + tl.arange(0, C.BLOCK)
    head = tl.program_id(0) // C.BLOCKS % C.HEADS
    for start in range(tl.program_id(0) // (C.BLOCKS * C.HEADS), tokens, lanes * C.TOKENS):
        own = start + lanes * tl.arange(0, C.TOKENS)
        waiting = tl.load(spans + 2 * own + 1, own < tokens, 1) > 1
        for token in range(tl.min(tl.where(waiting, own, tokens)), tl.max(tl.where(waiting, own + 1, 0)), lanes):
            splits = tl.load(spans + 2 * token + 1)
            if splits > 1:
                mean = _merged(results, masses, tl.load(spans + 2 * token), splits, head, columns, C)
                tl.store(out + (tl.cast(token, tl.int64) * C.HEADS + head) * C.WIDTH + columns, mean, columns < C.WIDTH)


class _Pass(NamedTuple):
    """One launch, which takes the sequences that bring from `fewest_tokens` to `most_tokens` tokens."""

    tile: Constants
    fewest_tokens: int
    most_tokens: int
    most_tiles: int


def paged_attention(call: AttentionCall, paging: Paging, window: int | None, sinks: Tensor | None) -> None:
    stream = call.stream
    out = call.out
    table = paging.page_table
    tokens, query_heads, width = out.shape
    wanted = blocks(stream.card.tuning.attention_waves * stream.card.processors, call.heads)
    passes = _passes(call, paging, window is not None)

    # Rounding up at most doubles the splits of a sequence that has several, so those have under 2 * `wanted` parts.
    slots = [2 * wanted * blocks(each.tile.QUERIES, call.sharing) for each in passes]
    results = out.new_empty((sum(slots), query_heads, width), dtype=torch.float32)
    masses = out.new_empty((sum(slots), query_heads), dtype=torch.float32)
    spans = table.new_empty((tokens, 2))
    ends = paging.lengths if paging.ends is None else paging.ends
    written = out, results, masses, spans
    layout = paging.query_starts, paging.lengths, ends, table, table.stride(0), window or 0, sinks, len(table)
    most_keys = window or table.shape[1] * call.page_size
    may_split = False
    for index, (tile, fewest_tokens, most_tokens, most_tiles) in enumerate(passes):
        arguments = call.operands, *written, *layout, fewest_tokens, most_tokens, wanted, sum(slots[:index])
        further_parts = min(wanted, most_tiles * (blocks(most_keys, tile.LEAST_KEYS) - 1))
        may_split |= further_parts > 0
        programs = (most_tiles + further_parts) * call.heads
        stream.launch(Task(_paged, programs, arguments, tile, written, None, tile.warps, tile.stages))
    if not may_split and not stream.warming_up:
        return

    sizes = Constants(HEADS=query_heads, WIDTH=width, SPLITS=32, TOKENS=32, BLOCK=64, BLOCKS=blocks(width, 64))
    lanes = min(tokens, blocks(stream.card.processors, 2))
    operands = results, masses, spans, out, tokens, lanes
    stream.launch(Task(_merge, lanes * query_heads * sizes.BLOCKS, operands, sizes, (out,), warps=2))


def _passes(call: AttentionCall, paging: Paging, windowed: bool) -> list[_Pass]:
    """Sequences with one token get a small tile, and the others a large one. Only the device knows which are which."""
    tokens = len(call.out)
    sequences = len(paging.page_table)

    def tile(rows: int) -> Constants:
        least_keys = _KEYS_FOR_EACH_ROW * max(16, rows)
        planning = {"SEQUENCES": _SEQUENCES_AT_ONCE, "LEAST_KEYS": least_keys, "WINDOWED": windowed}
        return call.tile(rows, paged=True, HEADS=call.heads, **planning)

    passes = []
    if sequences > 1 or tokens == 1:
        small = tile(call.sharing)
        passes.append(_Pass(small, 1, 1, sequences * blocks(call.sharing, small.QUERIES)))
    if paging.decoding < sequences and tokens > 1:
        large = tile(PROMPT_ROWS)
        prompts = min(sequences - paging.decoding, tokens // 2)
        passes.append(_Pass(large, 2, tokens, tokens * call.sharing // large.QUERIES + prompts))
    return passes
