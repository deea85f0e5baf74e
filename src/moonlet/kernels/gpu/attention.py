"""One attention kernel for prompts, decoding, latent attention and the towers, with a running softmax.

A tile's rows are (token, query head) pairs that share a cached head, so keys are read once for all of them.
A head is loaded as two blocks, because a block's size must be a power of two: 72 is 64 + 8, and 576 is 512 + 64.
Strides between heads are constants: of a variable, Triton notes only whether 16 divides it, and 72 would load singly.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks, power_of_two
from moonlet.kernels.interface import PAGE_SIZE, Paging

_MOST_SPLITS = 64


@triton.jit
def _piece(at: tl.tensor, live: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Columns [START, STOP) of some rows, padded with zeros. Unwritten parts of the cache may hold NaN."""
    columns = START + tl.arange(0, BLOCK)[None, :]
    return tl.load(at[:, None] + columns, live[:, None] & (columns < STOP), 0.0)


@triton.jit
def _put(at: tl.tensor, live: tl.tensor, x: tl.tensor, START: tl.constexpr, STOP: tl.constexpr) -> None:
    columns = START + tl.arange(0, x.shape[1])[None, :]
    tl.store(at[:, None] + columns, x, live[:, None] & (columns < STOP))


@triton.jit(do_not_specialize=["count", "first_sequence", "table_stride"])
def _attention(
    q: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.constexpr,
    k: tl.tensor,
    k_slot: tl.tensor,
    k_head: tl.constexpr,
    v: tl.tensor,
    v_slot: tl.tensor,
    v_head: tl.constexpr,
    out: tl.tensor,
    masses: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    first_sequence: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,
    LATENT: tl.constexpr,
    KEY_CUT: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_MAIN: tl.constexpr,
    KEY_REST: tl.constexpr,
    VALUE_CUT: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_MAIN: tl.constexpr,
    VALUE_REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """With `starts`, `count` is of sequences. Without, it is of tokens: of one sequence each if there is a `table`."""
    # The last tiles of a prompt see the most keys, so they are begun first.
    tile, head, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if starts is not None:
        # Sequence s has the tiles from starts[s] * SHARING / QUERIES + s on, which leaves it enough.
        tile += tl.load(starts + first_sequence) * SHARING // QUERIES + first_sequence
        sequence, beyond = first_sequence, count
        while sequence + 1 < beyond:
            middle = (sequence + beyond) // 2
            reached = tl.load(starts + middle) * SHARING // QUERIES + middle <= tile
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        tile -= start * SHARING // QUERIES + sequence
    elif table is not None:
        sequence = tile // ((SHARING + QUERIES - 1) // QUERIES)
        start, stop, tile = sequence, sequence + 1, tile % ((SHARING + QUERIES - 1) // QUERIES)
    else:
        start, stop = 0, count
    if start + tile * QUERIES // SHARING >= stop:
        return

    rows = tile * QUERIES + tl.arange(0, QUERIES)
    live = start + rows // SHARING < stop
    token, own_head = tl.minimum(start + rows // SHARING, stop - 1).to(tl.int64), head * SHARING + rows % SHARING
    q_at = q + token * q_token + own_head * q_head
    q_main = _piece(q_at, live, 0, KEY_CUT, KEY_MAIN)
    if KEY_REST:
        q_rest = _piece(q_at, live, KEY_CUT, KEY_WIDTH, KEY_REST)

    end = tl.load(ends + token)
    low, high = 0, tl.max(end)
    if begins is not None:
        begin = tl.load(begins + token)
        low = tl.min(begin)
    if masses is not None:
        share = tl.cdiv(high, tl.num_programs(2) * KEYS) * KEYS
        low, high = split * share, tl.minimum(high, (split + 1) * share)

    # The peak starts finite, so that a wholly masked block gives 2^0 and not NaN.
    peak, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, VALUE_MAIN), tl.float32)
    if VALUE_REST:
        rest_sums = tl.zeros((QUERIES, VALUE_REST), tl.float32)
    for first_key in range(low, high, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        stored, slots = keys < high, keys.to(tl.int64)
        if table is not None:
            slots = tl.load(table + sequence * table_stride + keys // PAGE, stored, 0).to(tl.int64) * PAGE + keys % PAGE
        k_at = k + slots * k_slot + head * k_head
        k_main = _piece(k_at, stored, 0, KEY_CUT, KEY_MAIN).to(q_main.dtype)
        scores = tl.dot(q_main, tl.trans(k_main), input_precision="ieee")
        if KEY_REST:
            k_rest = _piece(k_at, stored, KEY_CUT, KEY_WIDTH, KEY_REST).to(q_main.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")

        seen = keys[None, :] < end[:, None]
        if begins is not None:
            seen &= keys[None, :] >= begin[:, None]
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)

        v_at = v + slots * v_slot + head * v_head
        v_main = k_main if LATENT else _piece(v_at, stored, 0, VALUE_CUT, VALUE_MAIN).to(q_main.dtype)
        sums = tl.dot(weights.to(q_main.dtype), v_main, sums * decay[:, None], input_precision="ieee")
        if VALUE_REST:
            v_rest = _piece(v_at, stored, VALUE_CUT, VALUE_WIDTH, VALUE_REST).to(q_main.dtype)
            rest_sums = tl.dot(weights.to(q_main.dtype), v_rest, rest_sums * decay[:, None], input_precision="ieee")

    mass = tl.maximum(mass, 1e-30)  # a split past the end has none
    row = (token * tl.num_programs(1) * SHARING + own_head) * tl.num_programs(2) + split
    _put(out + row * VALUE_WIDTH, live, sums / mass[:, None], 0, VALUE_CUT)
    if VALUE_REST:
        _put(out + row * VALUE_WIDTH, live, rest_sums / mass[:, None], VALUE_CUT, VALUE_WIDTH)
    if masses is not None:
        tl.store(masses + row, peak + tl.log2(mass), live)


@triton.jit
def _merge(
    parts: tl.tensor, masses: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The mean of the splits' results, weighted by their shares of the softmax."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    splits = row * SPLITS + tl.arange(0, SPLITS)
    logarithms = tl.load(masses + splits)
    weights = tl.exp2(logarithms - tl.max(logarithms))
    results = tl.load(parts + splits[:, None] * WIDTH + columns[None, :], (columns < WIDTH)[None, :])
    tl.store(out + row * WIDTH + columns, tl.sum(results * weights[:, None], 0) / tl.sum(weights), columns < WIDTH)


class Attention:
    """One call's operands. `k` and `v` are `[slots, heads, width]`; in a latent cache `v` is a view of `k`."""

    def __init__(self, card: Card, q: Tensor, k: Tensor, v: Tensor, scale: float, latent: bool = False) -> None:
        self.card, self.heads, self.sharing = card, k.shape[1], q.shape[1] // k.shape[1]
        self.operands = tuple(field for x in (q, k, v) for field in (x, *x.stride()[:2]))
        self.scale = scale * math.log2(math.e)  # the kernel takes powers of 2
        self.out = q.new_empty((*q.shape[:2], v.shape[2]))
        self.options = {"SHARING": self.sharing, "LATENT": latent, "PAGE": PAGE_SIZE}
        for name, width in ("KEY", k.shape[2]), ("VALUE", v.shape[2]):
            cut = v.shape[2] if latent else min(width, max(16, power_of_two(width + 1) // 2))
            main, rest = max(16, power_of_two(cut)), max(16, power_of_two(width - cut)) if width > cut else 0
            self.options |= {f"{name}_CUT": cut, f"{name}_WIDTH": width, f"{name}_MAIN": main, f"{name}_REST": rest}

    def over(self, begins: Tensor, ends: Tensor) -> Tensor:
        tile, tokens = self._tile(128), len(self.out)
        grid = blocks(tokens * self.sharing, tile["QUERIES"]), self.heads, 1
        self._launch(grid, tile, self.out, None, begins, ends, None, None, 0, 0, tokens)
        return self.out

    def paged(self, paging: Paging) -> Tensor:
        table, sequences, decoding = paging.page_table, len(paging.page_table), paging.decoding
        if decoding:
            self._decode(paging)
        if decoding < sequences:
            tile = self._tile(128)
            grid = blocks((len(self.out) - decoding) * self.sharing, tile["QUERIES"]) + sequences - decoding
            layout = paging.lengths, paging.query_starts, table, table.stride(0), decoding, sequences
            self._launch((grid, self.heads, 1), tile, self.out, None, None, *layout)
        return self.out

    def _decode(self, paging: Paging) -> None:
        """Each context is split among enough programs to fill the card. Their number depends on no length."""
        tile, table, (_, heads, width) = self._tile(self.sharing), paging.page_table, self.out.shape
        tiles, rows = paging.decoding * blocks(self.sharing, tile["QUERIES"]), paging.decoding * heads
        splits = min(_MOST_SPLITS, power_of_two(blocks(2 * self.card.processors, tiles * self.heads)))
        parts, masses = (self.out.new_empty(rows * splits * size, dtype=torch.float32) for size in (width, 1))
        layout = paging.lengths, None, table, table.stride(0), 0, paging.decoding
        self._launch((tiles, self.heads, splits), tile, parts, masses, None, *layout)
        self.card.launch(
            _merge, (rows, blocks(width, 128)), parts, masses, self.out, WIDTH=width, SPLITS=splits, BLOCK=128
        )

    def _tile(self, rows: int) -> dict[str, int]:
        sizes, size = self.options, self.out.dtype.itemsize
        key_bytes = (sizes["KEY_MAIN"] + sizes["KEY_REST"]) * size
        value_bytes = (sizes["VALUE_MAIN"] + sizes["VALUE_REST"]) * size
        # The sums must fit the registers, and the queries and a block of keys the shared memory.
        room = self.card.shared_bytes // (1 if size == 2 else 2)
        queries = max(16, min(power_of_two(rows), 32768 // value_bytes, power_of_two(room // key_bytes) // 2))
        queries = max(16, power_of_two(queries + 1) // 2)
        keys = max(16, min(64, power_of_two(room // (key_bytes + value_bytes)) // 4))
        stages = self.card.stages(keys * (key_bytes + value_bytes), queries * key_bytes)
        warps = 8 if queries * sizes["VALUE_MAIN"] > 8192 else 4
        return {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": min(stages, 3)}

    def _launch(self, grid: tuple[int, ...], tile: dict[str, int], *layout: object) -> None:
        self.card.launch(_attention, grid, *self.operands, *layout, self.scale, **self.options, **tile)
