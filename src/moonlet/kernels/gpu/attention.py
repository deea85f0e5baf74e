"""Attention for prompts, decoding, latent attention and the towers: one loop over keys, with a running softmax.

A tile's rows are (token, query head) pairs that share a cached head, so keys are read once for all of them.
A head is loaded as two blocks, because a block's size must be a power of two: 72 is 64 + 8, and 576 is 512 + 64.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks, power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import PAGE_SIZE

PROMPT_ROWS = 128  # in the largest tile
_BLOCKS = 3  # of keys, that shared memory should hold


@triton.jit
def _piece(at: tl.tensor, live: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Columns [START, STOP) of some rows, padded with zeros. Unwritten parts of the cache may hold NaN."""
    columns = START + tl.arange(0, BLOCK)[None, :]
    return tl.load(at[:, None] + columns, live[:, None] & (columns < STOP), 0.0)


@triton.jit
def _put(at: tl.tensor, live: tl.tensor, x: tl.tensor, START: tl.constexpr, STOP: tl.constexpr) -> None:
    columns = START + tl.arange(0, x.shape[1])[None, :]
    tl.store(at[:, None] + columns, x, live[:, None] & (columns < STOP))


@triton.jit
def attend(
    operands: tl.tuple,
    head: tl.tensor,
    token: tl.tensor,
    member: tl.tensor,
    live: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    sink: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's attention over the keys in [low, high) as two blocks, and the logarithms of its rows' masses.

    A row is a `token` and a `member` of the cached `head`'s queries. It sees the keys in [begin, end), and its `sink`
    is one more score, which has no value.
    """
    q, q_token, k, k_slot, v, v_slot, scale = operands
    q_at = q + token * q_token + (head * C.SHARING + member) * C.Q_HEAD
    q_main = _piece(q_at, live, 0, C.KEY_CUT, C.KEY_MAIN)
    if C.KEY_REST:
        q_rest = _piece(q_at, live, C.KEY_CUT, C.KEY_WIDTH, C.KEY_REST)

    # The peak starts finite, so that a wholly masked block gives 2^0 and not NaN.
    peak = tl.full((C.QUERIES,), -1e30, tl.float32)
    mass = tl.full((C.QUERIES,), 0, tl.float32)
    if sink is not None:
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    sums = tl.full((C.QUERIES, C.VALUE_MAIN), 0, tl.float32)
    if C.VALUE_REST:
        rest_sums = tl.full((C.QUERIES, C.VALUE_REST), 0, tl.float32)
    for first_key in range(low, high, C.KEYS):
        keys = first_key + tl.arange(0, C.KEYS)
        stored = keys < high
        slots = keys.to(tl.int64)
        if pages is not None:
            slots = tl.load(pages + keys // C.PAGE, stored, 0).to(tl.int64) * C.PAGE + keys % C.PAGE
        k_at = k + slots * k_slot + head * C.K_HEAD
        k_main = _piece(k_at, stored, 0, C.KEY_CUT, C.KEY_MAIN).to(q_main.dtype)
        scores = tl.dot(q_main, tl.trans(k_main), input_precision="ieee")
        if C.KEY_REST:
            k_rest = _piece(k_at, stored, C.KEY_CUT, C.KEY_WIDTH, C.KEY_REST).to(q_main.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")

        seen = keys[None, :] < end[:, None]
        if begin is not None:
            seen &= keys[None, :] >= begin[:, None]
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 1)

        v_at = v + slots * v_slot + head * C.V_HEAD
        v_main = k_main if C.LATENT else _piece(v_at, stored, 0, C.VALUE_CUT, C.VALUE_MAIN).to(q_main.dtype)
        sums = tl.dot(weights.to(q_main.dtype), v_main, sums * decay[:, None], input_precision="ieee")
        if C.VALUE_REST:
            v_rest = _piece(v_at, stored, C.VALUE_CUT, C.VALUE_WIDTH, C.VALUE_REST).to(q_main.dtype)
            rest_sums = tl.dot(weights.to(q_main.dtype), v_rest, rest_sums * decay[:, None], input_precision="ieee")

    mass = tl.maximum(mass, 1e-30)  # a row may see none of these keys
    main = sums / mass[:, None]
    rest = rest_sums / mass[:, None] if C.VALUE_REST else main
    return main, rest, peak + tl.log2(mass)


@triton.jit
def put_values(at: tl.tensor, live: tl.tensor, main: tl.tensor, rest: tl.tensor, C: tl.constexpr) -> None:
    """Writes the two blocks that `attend` returns to the rows at `at`."""
    _put(at, live, main, 0, C.VALUE_CUT)
    if C.VALUE_REST:
        _put(at, live, rest, C.VALUE_CUT, C.VALUE_WIDTH)


@triton.jit(do_not_specialize=["tokens", "heads"], do_not_specialize_on_alignment=["begins", "ends"])
def _unpaged(
    base: tl.tensor,
    operands: tl.tuple,
    out: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    C: tl.constexpr,
) -> None:
    # The last tiles of a prompt see the most keys, so they are begun first.
    tiles = tl.num_programs(0) // heads
    tile = tiles - 1 - tl.program_id(0) % tiles
    head = tl.program_id(0) // tiles
    rows = tile * C.QUERIES + tl.arange(0, C.QUERIES)
    live = rows // C.SHARING < tokens
    member = rows % C.SHARING
    token = tl.minimum(rows // C.SHARING, tokens - 1).to(tl.int64)
    begin = tl.load(begins + token)
    end = tl.load(ends + token)
    main, rest, _ = attend(operands, head, token, member, live, None, begin, end, tl.min(begin), tl.max(end), None, C)
    put_values(out + ((token * heads + head) * C.SHARING + member) * C.VALUE_WIDTH, live, main, rest, C)


class AttentionCall:
    """One call's operands. `k` and `v` are `[slots, heads, width]`; in a latent cache `v` is a view of `k`."""

    def __init__(
        self,
        stream: Stream,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        latent: bool = False,
        page_size: int = PAGE_SIZE,
        out: Tensor | None = None,
    ) -> None:
        self.stream = stream
        self.heads = k.shape[1]
        self.sharing = q.shape[1] // k.shape[1]
        # The kernel takes powers of 2.
        self.operands = q, q.stride(0), k, k.stride(0), v, v.stride(0), scale * math.log2(math.e)
        self.out = q.new_empty((*q.shape[:2], v.shape[2])) if out is None else out
        self.page_size = page_size
        self.cache_size = k.dtype.itemsize
        self.sizes = {"SHARING": self.sharing, "LATENT": latent, "PAGE": page_size}
        self.sizes |= {"Q_HEAD": q.stride(1), "K_HEAD": k.stride(1), "V_HEAD": v.stride(1)}  # see `head_strides`
        for name, width in ("KEY", k.shape[2]), ("VALUE", v.shape[2]):
            cut = v.shape[2] if latent else min(width, max(16, power_of_two(width + 1) // 2))
            main = max(16, power_of_two(cut))
            rest = max(16, power_of_two(width - cut)) if width > cut else 0
            self.sizes |= {f"{name}_CUT": cut, f"{name}_WIDTH": width, f"{name}_MAIN": main, f"{name}_REST": rest}

    def over(self, begins: Tensor, ends: Tensor) -> None:
        """Launches attention without pages, where query i sees the keys in [begins[i], ends[i])."""
        tile = self.tile(PROMPT_ROWS, paged=False)
        tokens = len(self.out)
        programs = blocks(tokens * self.sharing, tile.QUERIES) * self.heads
        arguments = self.operands, self.out, begins, ends, tokens, self.heads
        self.stream.launch(Task(_unpaged, programs, arguments, tile, (self.out,), None, tile.warps, tile.stages))

    def tile(self, rows: int, paged: bool, **more: Any) -> Constants:
        """For up to so many rows at a time."""
        sizes = self.sizes
        card = self.stream.card
        size = self.out.dtype.itemsize
        key_width = sizes["KEY_MAIN"] + sizes["KEY_REST"]
        value_width = sizes["VALUE_MAIN"] + sizes["VALUE_REST"]
        # The sums must fit the registers, and the queries and some blocks of keys the shared memory.
        room = card.shared_bytes // (1 if size == 2 else 2)
        queries = min(power_of_two(rows), 32768 // (value_width * size), room // 2 // (key_width * size))
        queries = max(16, power_of_two(queries + 1) // 2)
        key_bytes = (key_width + (0 if sizes["LATENT"] else value_width)) * max(size, self.cache_size)
        keys = max(16, min(64, power_of_two((room - queries * key_width * size) // (_BLOCKS * key_bytes) + 1) // 2))
        warps = 8 if queries * sizes["VALUE_MAIN"] > 8192 else 4
        stages = _stages(card, keys * key_bytes, queries * key_width * size, paged)
        return Constants(QUERIES=queries, KEYS=keys, warps=warps, stages=stages, **sizes, **more)


def _stages(card: Card, block_bytes: int, query_bytes: int, paged: bool) -> int:
    """Triton shares the stages between the loads of pages and those of keys, so paged keys need twice as many."""
    stages = card.stages(block_bytes, query_bytes)
    return 2 * stages - 1 if paged else stages
