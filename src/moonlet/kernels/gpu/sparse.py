"""Sparse attention: an indexer's cache and selection, and paged attention whose pages are the selected groups.

The number of programs depends only on the shapes, so that a step can be replayed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu import paged
from moonlet.kernels.gpu.attention import AttentionCall
from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.reference import SlotCache
from moonlet.kernels.sparse import as_paging

SCORES_AT_ONCE = 2**24  # Each row has room for as many groups as the page table can name.
ROWS_AT_ONCE = 512  # in attention, each of whose programs looks through all rows for its own part
_SCORED_GROUPS = 64  # in a tile
_RANKED_GROUPS = 1024  # in a tile
_SEQUENCES_AT_ONCE = 256


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _put_raw_keys(
    base: tl.tensor,
    cache: tl.tuple,
    slots: tl.tensor,
    new_keys: tl.tensor,
    keys_token: tl.tensor,
    new_cos_sin: tl.tensor,
    cos_sin_token: tl.tensor,
    C: tl.constexpr,
) -> None:
    _, cos_sin, raw_keys, page_stride = cache
    token = (tl.program_id(0) - base).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    page = slot // C.PAGE * page_stride
    place = slot % C.PAGE
    columns = tl.arange(0, C.BLOCK)
    key = tl.load(new_keys + token * keys_token + columns, columns < C.WIDTH, 0.0).to(tl.float32)
    tl.store(raw_keys + page + place * C.WIDTH + columns, tl.clamp(key, -C.LIMIT, C.LIMIT), columns < C.WIDTH)
    is_kept = (columns < C.ROTARY) & (place % C.GROUP == 0)
    angles = tl.load(new_cos_sin + token * cos_sin_token + columns, is_kept, 0.0)
    tl.store(cos_sin + page + place // C.GROUP * C.ROTARY + columns, angles, is_kept)


@triton.jit
def _group_mean(raw_keys: tl.tensor, columns: tl.tensor, C: tl.constexpr) -> tl.tensor:
    at = raw_keys + tl.arange(0, C.GROUP)[:, None] * C.WIDTH + columns[None, :]
    return tl.sum(tl.load(at, columns[None, :] < C.WIDTH, 0.0).to(tl.float32), 0) / C.GROUP


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _finish_groups(
    base: tl.tensor, cache: tl.tuple, slots: tl.tensor, gain: tl.tensor, eps: tl.tensor, C: tl.constexpr
) -> None:
    keys, cos_sin, raw_keys, page_stride = cache
    slot = tl.load(slots + tl.program_id(0) - base).to(tl.int64)
    if slot % C.GROUP == C.GROUP - 1:
        page = slot // C.PAGE * page_stride
        group = slot % C.PAGE // C.GROUP
        members = raw_keys + page + group * C.GROUP * C.WIDTH
        HALF: tl.constexpr = C.ROTARY // 2
        columns = tl.arange(0, C.BLOCK)
        turns = columns < C.ROTARY
        partners = tl.where(columns < HALF, columns + HALF, columns - HALF)  # Each column turns together with this one.
        mean = _group_mean(members, columns, C)
        factor = tl.rsqrt(tl.sum(mean * mean) / C.WIDTH + eps)
        own = mean * factor * tl.load(gain + columns, columns < C.WIDTH, 0.0)
        other = _group_mean(members, partners, C) * factor * tl.load(gain + partners, turns, 0.0)
        angles = cos_sin + page + group * C.ROTARY + columns % HALF
        cos = tl.load(angles, turns, 1.0).to(tl.float32)
        sin = tl.load(angles + HALF, turns, 0.0).to(tl.float32)
        key = own * cos + other * tl.where(columns < HALF, -sin, sin)
        tl.store(keys + page + group * C.WIDTH + columns, key, columns < C.WIDTH)


def store_index_keys(
    stream: Stream, cache: IndexCache, raw_keys: Tensor, slots: Tensor, cos_sin: Tensor, gain: Tensor, eps: float
) -> None:
    width = raw_keys.shape[1]
    stored = cache.keys, cache.cos_sin, cache.raw_keys, cache.keys.stride(0)
    sizes = {"PAGE": PAGE_SIZE, "GROUP": cache.group_size, "ROTARY": cos_sin.shape[1]}
    sizes |= {"WIDTH": width, "BLOCK": power_of_two(width)}
    limit = torch.finfo(cache.keys.dtype).max
    rows = raw_keys, raw_keys.stride(0), cos_sin, cos_sin.stride(0)
    written = cache.raw_keys, cache.cos_sin
    stream.launch(Task.light(_put_raw_keys, len(slots), stored, slots, *rows, writes=written, LIMIT=limit, **sizes))
    operands = stored, slots, gain, float(eps)
    stream.launch(Task.light(_finish_groups, len(slots), *operands, writes=(cache.keys,), **sizes))


@triton.jit
def _pages_of(
    row: tl.tensor, starts: tl.tensor, table: tl.tensor, table_stride: tl.tensor, sequences: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Returns the row of the page table for the sequence that has this row of the step."""
    sequence = 0
    for first in range(1, sequences, C.SEQUENCES):
        some = first + tl.arange(0, C.SEQUENCES)
        sequence += tl.sum((tl.load(starts + some, some < sequences, row + 1) <= row).to(tl.int32))
    return table + tl.cast(sequence, tl.int64) * table_stride


@triton.jit(
    do_not_specialize=["table_stride", "sequences", "first_row", "scores_stride", "lanes"],
    do_not_specialize_on_alignment=["starts", "lengths", "table"],
)
def _score_groups(
    base: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    first_row: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    q: tl.tensor,
    q_token: tl.tensor,
    keys: tl.tensor,
    page_stride: tl.tensor,
    lanes: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A program takes every `lanes`th tile of one row's groups."""
    index = tl.program_id(0) // lanes
    row = first_row + index
    whole = tl.load(lengths + row) // C.GROUP
    if whole <= C.COUNT:
        return
    pages = _pages_of(row, starts, table, table_stride, sequences, C)
    heads = tl.arange(0, C.HEAD_BLOCK)[:, None]
    columns = tl.arange(0, C.BLOCK)[None, :]
    q_at = q + row.to(tl.int64) * q_token + heads * C.Q_HEAD + columns
    queries = tl.load(q_at, (heads < C.HEADS) & (columns < C.WIDTH), 0.0)
    for first in range(tl.program_id(0) % lanes * C.SCORED, whole, lanes * C.SCORED):
        groups = first + tl.arange(0, C.SCORED)
        live = groups < whole
        page = tl.load(pages + groups // C.IN_PAGE, live, 0).to(tl.int64)
        at = keys + page * page_stride + groups % C.IN_PAGE * C.WIDTH
        tile = tl.load(at[:, None] + columns, live[:, None] & (columns < C.WIDTH), 0.0).to(queries.dtype)
        products = tl.dot(queries, tl.trans(tile), input_precision="ieee")
        total = tl.sum(tl.where(products > 0, products, 0.0), 0)
        tl.store(scores + index.to(tl.int64) * scores_stride + groups, total, live)


@triton.jit
def _score_bits(scores: tl.tensor, groups: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """The bits of floats that are not negative are in the floats' order. Groups past the end come below them all."""
    return tl.load(scores + groups, groups < whole, -1.0).to(tl.int32, bitcast=True)


@triton.jit
def _threshold(scores: tl.tensor, whole: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bits of the lowest score that is chosen, and how many scores are higher.

    It settles four bits in a pass, by counting the scores that reach each value that those bits could have.
    """
    digits = tl.arange(0, 16)
    least = 0
    higher = 0
    for step in range(8):
        shift = 28 - 4 * step
        candidates = least + (digits << shift)
        is_possible = candidates >= 0  # The first pass would set the sign.
        counts = tl.zeros((16,), tl.int32)
        for first in range(0, whole, C.RANKED):
            bits = _score_bits(scores, first + tl.arange(0, C.RANKED), whole)
            counts += tl.sum((bits[None, :] >= candidates[:, None]).to(tl.int32), 1)
        suffices = is_possible & (counts >= C.COUNT)
        least = tl.max(tl.where(suffices, candidates, 0))
        higher = tl.maximum(higher, tl.max(tl.where(is_possible & (counts < C.COUNT), counts, 0)))
    return least, higher


@triton.jit
def _group_numbers(pages: tl.tensor, groups: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(pages + groups // C.IN_PAGE, live, 0) * C.IN_PAGE + groups % C.IN_PAGE


@triton.jit(
    do_not_specialize=["table_stride", "sequences", "first_row", "scores_stride"],
    do_not_specialize_on_alignment=["starts", "lengths", "table"],
)
def _select_groups(
    base: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    first_row: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    selected_groups: tl.tensor,
    selected_lengths: tl.tensor,
    C: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    length = tl.load(lengths + row)
    whole = length // C.GROUP
    pages = _pages_of(row, starts, table, table_stride, sequences, C)
    scores += tl.program_id(0).to(tl.int64) * scores_stride
    out = selected_groups + row.to(tl.int64) * (C.COUNT + 1)

    last = (length - 1) // C.GROUP
    num_written = 0
    if whole > C.COUNT:
        least, higher = _threshold(scores, whole, C)
        ties_left = C.COUNT - higher
        last_chosen = 0
        for first in range(0, whole, C.RANKED):
            groups = first + tl.arange(0, C.RANKED)
            bits = _score_bits(scores, groups, whole)
            ties = (bits == least).to(tl.int32)
            is_chosen = (bits > least) | ((bits == least) & (tl.cumsum(ties, 0) <= ties_left))
            places = num_written + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
            tl.store(out + places, _group_numbers(pages, groups, is_chosen, C), is_chosen)
            ties_left -= tl.sum(ties)
            num_written += tl.sum(is_chosen.to(tl.int32))
            last_chosen = tl.maximum(last_chosen, tl.max(tl.where(is_chosen, groups, 0)))
        last = tl.where(length % C.GROUP > 0, last, last_chosen)

    # After a choice, only the last place is left. Without one, the groups follow in order up to the last.
    for first in range(num_written, C.COUNT + 1, C.RANKED):
        rest = first + tl.arange(0, C.RANKED)
        rest_groups = tl.where(whole > C.COUNT, last, tl.minimum(rest, last))
        tl.store(out + rest, _group_numbers(pages, rest_groups, rest <= C.COUNT, C), rest <= C.COUNT)
    tl.store(selected_lengths + row, tl.minimum(whole, C.COUNT) * C.GROUP + length % C.GROUP)


def select_groups(stream: Stream, q: Tensor, cache: IndexCache, paging: Paging, count: int) -> Selection:
    tokens, heads, width = q.shape
    table = paging.page_table
    in_page = PAGE_SIZE // cache.group_size
    most_groups = table.shape[1] * in_page
    sizes = Constants(
        GROUP=cache.group_size,
        IN_PAGE=in_page,
        COUNT=count,
        HEADS=heads,
        HEAD_BLOCK=max(16, power_of_two(heads)),
        Q_HEAD=q.stride(1),
        WIDTH=width,
        BLOCK=max(16, power_of_two(width)),
        SCORED=_SCORED_GROUPS,
        RANKED=_RANKED_GROUPS,
        SEQUENCES=_SEQUENCES_AT_ONCE,
    )
    selection = Selection(table.new_empty((tokens, count + 1)), table.new_empty((tokens,)))
    at_once = max(1, min(tokens, SCORES_AT_ONCE // most_groups))
    scores = q.new_empty((at_once, most_groups), dtype=torch.float32)
    for first_row in range(0, tokens, at_once):
        rows = min(at_once, tokens - first_row)
        lanes = min(blocks(most_groups, _SCORED_GROUPS), blocks(2 * stream.card.processors, rows))
        step = paging.query_starts, paging.lengths, table, table.stride(0), len(table), first_row, scores, most_groups
        operands = *step, q, q.stride(0), cache.keys, cache.keys.stride(0), lanes
        stream.launch(Task(_score_groups, rows * lanes, operands, sizes, (scores,), stages=2))
        stream.launch(Task(_select_groups, rows, (*step, *selection), sizes, selection, warps=8))
    return selection


def sparse_attention(
    stream: Stream, q: Tensor, cache: SlotCache, selection: Selection, group_size: int, scale: float
) -> Tensor:
    out = q.new_empty((*q.shape[:2], cache.values.shape[2]))
    for first in range(0, len(q), ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        call = AttentionCall(stream, q[rows], cache.keys, cache.values, scale, page_size=group_size, out=out[rows])
        paged.paged_attention(call, as_paging(Selection(selection.groups[rows], selection.lengths[rows])), None, None)
    return out
