"""Rotary positions, and the cache write that applies them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import power_of_two
from moonlet.kernels.gpu.rowwise import head_strides
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task
from moonlet.kernels.interface import Heads
from moonlet.kernels.reference import SlotCache


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["positions"])
def _cos_sin(
    base: tl.tensor,
    positions: tl.tensor,
    stride: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    amplitude: tl.tensor,
    C: tl.constexpr,
) -> None:
    token = tl.program_id(0) - base
    pairs = tl.arange(0, C.BLOCK)
    real = pairs < C.PAIRS
    angles = tl.load(positions + token * stride + tl.load(axes + pairs, real, 0)) * tl.load(
        frequencies + pairs, real, 0
    )
    tl.store(out + token * 2 * C.PAIRS + pairs, tl.cos(angles) * amplitude, real)
    tl.store(out + (token * 2 + 1) * C.PAIRS + pairs, tl.sin(angles) * amplitude, real)


def cos_sin(stream: Stream, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float) -> Tensor:
    assert positions.stride(1) == 1 or positions.shape[1] == 1
    out = frequencies.new_empty((len(positions), 2 * len(frequencies)))
    pairs = len(frequencies)
    operands = positions, positions.stride(0), frequencies, axes, out, float(amplitude)
    stream.launch(Task.light(_cos_sin, len(out), *operands, writes=(out,), PAIRS=pairs, BLOCK=power_of_two(pairs)))
    return out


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
    ROTARY_START: tl.constexpr,
    ADJACENT: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """One token's heads: normalize the first `NORMED`, rotate `ROTARY` from `ROTARY_START` on, clamp to `LIMIT`."""
    heads = tl.arange(0, _padded(HEADS))[:, None]
    columns = tl.arange(0, _padded(WIDTH))[None, :]
    at = source + heads * source_head
    inside = (heads < HEADS) & (columns < WIDTH)
    x = tl.load(at + columns, inside, 0.0).to(tl.float32)
    if NORMED:
        factor = tl.rsqrt(tl.sum(tl.where(columns < NORMED, x * x, 0.0), 1) / NORMED + eps)[:, None]
        x = tl.where(columns < NORMED, x * factor * tl.load(gain + columns, columns < NORMED), x)
    if ROTARY:
        turned = (columns >= ROTARY_START) & (columns < ROTARY_START + ROTARY)
        place = tl.where(turned, columns - ROTARY_START, 0)
        if ADJACENT:
            pair = place // 2
            sign = place % 2 * 2 - 1
            distance = 1
        else:
            pair = place % (ROTARY // 2)
            sign = place // (ROTARY // 2) * 2 - 1
            distance = ROTARY // 2
        others = columns - sign * distance
        partner = tl.load(at + others, inside & turned, 0.0).to(tl.float32)
        if NORMED > ROTARY_START:
            normed = turned & (others < NORMED)
            partner *= tl.where(normed, factor * tl.load(gain + others, normed, 0.0), 1.0)
        x = x * tl.load(cos_sin + pair, turned, 1.0) + partner * sign * tl.load(
            cos_sin + ROTARY // 2 + pair, turned, 0.0
        )
        tl.debug_barrier()  # in place, a thread must not overwrite a partner that another has yet to read
    if LIMIT > 0:
        x = tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    tl.store(target + heads * target_head + columns, x.to(target.dtype.element_ty), inside)


@triton.jit
def _rope(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    cos_sin: tl.tensor,
    C: tl.constexpr,
) -> None:
    token = (tl.program_id(0) - base).to(tl.int64)
    x = x + token * x_token
    out = out + token * out_token
    cos_sin = cos_sin + token * C.WIDTH
    _move(x, C.X_HEAD, out, C.OUT_HEAD, None, 0.0, cos_sin, C.HEADS, C.WIDTH, 0, C.WIDTH, 0, C.ADJACENT, 0)


def rope(stream: Stream, x: Tensor, cos_sin: Tensor, adjacent: bool, out: Tensor) -> None:
    operands = x, x.stride(0), out, out.stride(0), cos_sin.contiguous()
    sizes = head_strides(X_HEAD=x, OUT_HEAD=out) | {"HEADS": x.shape[1], "WIDTH": x.shape[2]}
    stream.launch(Task.light(_rope, len(x), *operands, writes=(out,), ADJACENT=adjacent, **sizes))


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(
    base: tl.tensor,
    q: tl.tensor,
    q_token: tl.tensor,
    k: tl.tensor,
    k_token: tl.tensor,
    v: tl.tensor,
    v_token: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
) -> None:
    token = (tl.program_id(0) - base).to(tl.int64)
    row = tl.load(slots + token).to(tl.int64) * C.HEADS
    if C.ROTARY:
        cos_sin += token * C.ROTARY
    if q is not None:
        q += token * q_token
        _move(
            q,
            C.Q_HEAD,
            q,
            C.Q_HEAD,
            q_gain,
            eps,
            cos_sin,
            C.QUERY_HEADS,
            C.WIDTH,
            C.NORMED,
            C.ROTARY,
            C.START,
            C.ADJACENT,
            0,
        )
    k = k + token * k_token
    keys = keys + row * C.WIDTH
    _move(
        k,
        C.K_HEAD,
        keys,
        C.WIDTH,
        k_gain,
        eps,
        cos_sin,
        C.HEADS,
        C.WIDTH,
        C.NORMED,
        C.ROTARY,
        C.START,
        C.ADJACENT,
        C.LIMIT,
    )
    if v is not None:
        v = v + token * v_token
        values = values + row * C.VALUE_WIDTH
        _move(v, C.V_HEAD, values, C.VALUE_WIDTH, None, eps, None, C.HEADS, C.VALUE_WIDTH, 0, 0, 0, False, C.LIMIT)


def store(
    stream: Stream, cache: SlotCache, heads: Heads, slots: Tensor, cos_sin: Tensor | None, adjacent: bool
) -> None:
    width = cache.keys.shape[2]
    rotary = 0 if cos_sin is None else cos_sin.shape[1]
    task = Task.light(
        _store,
        len(slots),
        *(field for x in (heads.q, heads.k, heads.v) for field in (x, 0 if x is None else x.stride(0))),
        *(heads.q_gain, heads.k_gain, cache.keys, cache.values, slots, cos_sin, float(heads.eps)),
        writes=(heads.q, cache.keys, cache.values),
        **head_strides(Q_HEAD=heads.q, K_HEAD=heads.k, V_HEAD=heads.v),
        QUERY_HEADS=0 if heads.q is None else heads.q.shape[1],
        HEADS=cache.keys.shape[1],
        WIDTH=width,
        VALUE_WIDTH=cache.values.shape[2],
        NORMED=0 if heads.k_gain is None else len(heads.k_gain),
        ROTARY=rotary,
        START=0 if heads.rotates_start else width - rotary,
        ADJACENT=adjacent,
        LIMIT=0 if cache.keys.dtype in (torch.float32, torch.bfloat16) else torch.finfo(cache.keys.dtype).max,
    )
    stream.launch(task)
