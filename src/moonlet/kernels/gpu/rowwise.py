"""Kernels that treat each token on its own: norms, rotary positions and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks, power_of_two
from moonlet.kernels.interface import Heads
from moonlet.kernels.reference import Slots


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.constexpr,
    out: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head, inside = rows // HEADS, rows % HEADS, (rows < count) & (columns < WIDTH)
    y = tl.load(x + token * x_token + head * x_head + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1) / WIDTH + eps)[:, None] * tl.load(weight + columns, columns < WIDTH)
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH)
    tl.store(out + token * out_token + head * out_head + columns, y, inside)


def norm(card: Card, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor) -> None:
    """`x` and `out` are `[tokens, heads, width]`."""
    tokens, heads, width = x.shape
    block = power_of_two(width)
    rows = max(1, 1024 // block)
    operands = x, *x.stride()[:2], out, *out.stride()[:2], weight, bias, float(eps), tokens * heads
    sizes = {"HEADS": heads, "WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": 8 if block > 2048 else 4}
    card.launch(_norm, (blocks(tokens * heads, rows),), *operands, **sizes)


@triton.constexpr_function
def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _move(
    source: tl.tensor,
    source_head: tl.constexpr,
    target: tl.tensor,
    target_head: tl.constexpr,
    gain: tl.tensor,
    eps: tl.tensor,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    ROTARY: tl.constexpr,
    ADJACENT: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """One token's heads: normalize the first `NORMED` of each, rotate the last `ROTARY`, and clamp to `LIMIT`."""
    heads, columns = tl.arange(0, _padded(HEADS))[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    at, inside = source + heads * source_head, (heads < HEADS) & (columns < WIDTH)
    x = tl.load(at + columns, inside, 0.0).to(tl.float32)
    if NORMED:
        factor = tl.rsqrt(tl.sum(tl.where(columns < NORMED, x * x, 0.0), 1) / NORMED + eps)[:, None]
        x = tl.where(columns < NORMED, x * factor * tl.load(gain + columns, columns < NORMED), x)
    if ROTARY:
        place = tl.maximum(columns - (WIDTH - ROTARY), 0)
        turned = (columns >= WIDTH - ROTARY) & (columns < WIDTH)
        if ADJACENT:
            pair, sign, distance = place // 2, place % 2 * 2 - 1, 1
        else:
            pair, sign, distance = place % (ROTARY // 2), place // (ROTARY // 2) * 2 - 1, ROTARY // 2
        others = columns - sign * distance
        partner = tl.load(at + others, inside & turned, 0.0).to(tl.float32)
        if NORMED == WIDTH:
            partner *= factor * tl.load(gain + others, turned)
        x = x * tl.load(cos_sin + pair, turned, 1.0) + partner * sign * tl.load(
            cos_sin + ROTARY // 2 + pair, turned, 0.0
        )
        tl.debug_barrier()  # in place, a thread must not overwrite a partner that another has yet to read
    if LIMIT > 0:
        x = tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    tl.store(target + heads * target_head + columns, x.to(target.dtype.element_ty), inside)


@triton.jit
def _rope(
    x: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.constexpr,
    out: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.constexpr,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    x, out, cos_sin = x + token * x_token, out + token * out_token, cos_sin + token * WIDTH
    _move(x, x_head, out, out_head, None, 0.0, cos_sin, HEADS, WIDTH, 0, WIDTH, ADJACENT, 0)


def rope(card: Card, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor) -> None:
    operands = x, *x.stride()[:2], out, *out.stride()[:2], cos_sin.contiguous()
    card.launch(_rope, (len(x),), *operands, HEADS=x.shape[1], WIDTH=x.shape[2], ADJACENT=adjacent)


@triton.jit
def _store(
    q: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.constexpr,
    k: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.constexpr,
    v: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.constexpr,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    eps: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    ROTARY: tl.constexpr,
    ADJACENT: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(slots + token).to(tl.int64) * HEADS
    if ROTARY:
        cos_sin += token * ROTARY
    if q is not None:
        q += token * q_token
        _move(q, q_head, q, q_head, q_gain, eps, cos_sin, QUERY_HEADS, WIDTH, NORMED, ROTARY, ADJACENT, 0)
    k, keys = k + token * k_token, keys + row * WIDTH
    _move(k, k_head, keys, WIDTH, k_gain, eps, cos_sin, HEADS, WIDTH, NORMED, ROTARY, ADJACENT, LIMIT)
    if v is not None:
        v, values = v + token * v_token, values + row * VALUE_WIDTH
        _move(v, v_head, values, VALUE_WIDTH, None, eps, None, HEADS, VALUE_WIDTH, 0, 0, False, LIMIT)


def store(card: Card, cache: Slots, heads: Heads, slots: Tensor, cos_sin: Tensor | None, adjacent: bool) -> None:
    rows = [(None, 0, 0) if x is None else (x, *x.stride()[:2]) for x in (heads.q, heads.k, heads.v)]
    card.launch(
        _store,
        (len(slots),),
        *(field for row in rows for field in row),
        *(heads.q_gain, heads.k_gain, cache.keys, cache.values, slots, cos_sin, float(heads.eps)),
        QUERY_HEADS=0 if heads.q is None else heads.q.shape[1],
        HEADS=cache.keys.shape[1],
        WIDTH=cache.keys.shape[2],
        VALUE_WIDTH=cache.values.shape[2],
        NORMED=0 if heads.k_gain is None else len(heads.k_gain),
        ROTARY=0 if cos_sin is None else cos_sin.shape[1],
        ADJACENT=adjacent,
        LIMIT=0 if cache.keys.dtype in (torch.float32, torch.bfloat16) else torch.finfo(cache.keys.dtype).max,
    )
