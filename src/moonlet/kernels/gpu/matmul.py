"""Products with 16-, 8- and 4-bit weights: the tile that every one of them uses, and the linear layer.

Weights are widened in registers, so memory is read at the stored size. A tile is computed as W x^T: the
weights are then the operand that tensor cores take from registers, and the tokens the side that may be narrow.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks, power_of_two
from moonlet.kernels.interface import Activation
from moonlet.kernels.reference import Stack


def tiling(card: Card, x: Tensor, weight: Stack, tokens: int, copies: int) -> dict[str, Any]:
    """The options of `multiply`, for `copies` products of about `tokens` rows each. One row needs no tensor core."""
    rows, bits = weight.values.shape[1], weight.format.bits if weight.format.quantized else 0
    options = {"OUTPUTS": weight.outputs, "INPUTS": weight.inputs, "BITS": bits, "GATED": weight.gated}
    if tokens == 1:
        depth = min(2048, max(32, power_of_two(weight.inputs)))
        # 16 KB of weights in flight for each program, so that a few on each processor cover the memory's latency.
        tile_rows = min(power_of_two(rows), (16384 if bits else 8192) // depth)
        return options | {"TOKENS": 1, "ROWS": tile_rows, "DEPTH": depth, "num_warps": 4}

    wide = torch.float32 in (x.dtype, weight.values.dtype)  # no tensor cores, so small tiles
    tile_tokens = min(32 if wide else 128 if card.amd or tokens < 2048 else 256, max(16, power_of_two(tokens)))
    tile_rows = 32 if wide else 128
    while tile_rows > 16 and copies * blocks(tokens, tile_tokens) * blocks(rows, tile_rows) < card.processors:
        tile_rows //= 2
    depth = 64 if wide or tile_tokens + tile_rows > 144 else 128 if tile_tokens + tile_rows > 48 else 256
    depth = min(depth, max(32, power_of_two(weight.inputs)))
    stage_bytes = depth * (tile_tokens + tile_rows) * (4 if wide else 2)
    return options | {
        "TOKENS": tile_tokens,
        "ROWS": tile_rows,
        "DEPTH": depth,
        "num_warps": 8 if tile_tokens * tile_rows > 8192 else 4,
        "num_stages": min(card.stages(stage_bytes), 3 if stage_bytes >= 2**15 else 4),  # two programs may then fit
    }


@triton.jit
def _load(at: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """`SIZE` columns from `start` of the rows at `at`, with zeros from `END` on."""
    columns = start + tl.arange(0, SIZE)[None, :]
    if END % SIZE == 0:
        return tl.load(at[:, None] + columns)
    return tl.load(at[:, None] + columns, columns < END, 0)


@triton.jit
def _weights(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The `step`th `DEPTH` inputs of some rows of a stack, in the layout of `Matrix`."""
    if BITS == 4:
        pairs = _load(values + rows * (INPUTS // 2), step * (DEPTH // 2), DEPTH // 2, INPUTS // 2).to(tl.int32)
        # In the low bits of the float 2^23 an integer counts as itself, which is quicker than converting it.
        halves = tl.interleave(pairs & 15, pairs >> 4) | 0x4B000000
        w = halves.to(tl.float32, bitcast=True) - 8388616.0
    else:
        w = _load(values + rows * INPUTS, step * DEPTH, DEPTH, INPUTS)
    if BITS:
        factors = _load(scales + rows * (INPUTS // 32), step * (DEPTH // 32), DEPTH // 32, INPUTS // 32)
        groups = tl.reshape(w.to(tl.float32), (w.shape[0], DEPTH // 32, 32)) * factors.to(tl.float32)[:, :, None]
        w = tl.reshape(groups, (w.shape[0], DEPTH))
    return w


@triton.jit
def multiply(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows at `inputs` times a block of one matrix: float32 `[TOKENS, columns]`, and which columns those are.

    Columns past the last repeat it, so that no load needs a mask for them.
    """
    rows = block * ROWS + tl.arange(0, ROWS)
    if GATED:  # a gate row and its up row are neighbours in the tile
        rows = tl.minimum(rows // 2, OUTPUTS - 1) + (2 * matrix.to(tl.int64) + rows % 2) * OUTPUTS
    else:
        rows = tl.minimum(rows, OUTPUTS - 1) + matrix.to(tl.int64) * OUTPUTS

    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range((INPUTS + DEPTH - 1) // DEPTH):
        w, x = _weights(values, scales, rows, step, INPUTS, BITS, DEPTH), _load(inputs, step * DEPTH, DEPTH, INPUTS)
        if TOKENS == 1:
            sums += tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[:, None]
        elif values.dtype.element_ty == tl.float32 or x.dtype == tl.float32:
            sums = tl.dot(w.to(tl.float32), tl.trans(x.to(tl.float32)), sums, input_precision="ieee")
        else:
            sums = tl.dot(w.to(x.dtype), tl.trans(x), sums)

    y = tl.trans(sums)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
        y = gate * tl.sigmoid(gate) * up
    return y, block * y.shape[1] + tl.arange(0, y.shape[1])


@triton.jit(do_not_specialize=["tokens", "first"])
def _linear(
    x: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Programs that run together cover a square of the result, and so share their operands in the L2 cache.
    across, head = (OUTPUTS * (2 if GATED else 1) + ROWS - 1) // ROWS, tl.program_id(1)
    tile, block = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(tokens, TOKENS), across, 8
    )
    token = tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    inputs = x + tl.minimum(token, tokens - 1) * x_token + head * x_head
    y, columns = multiply(
        inputs, values, scales, first + head, block, OUTPUTS, INPUTS, BITS, GATED, TOKENS, ROWS, DEPTH
    )

    if bias is not None:
        y += tl.load(bias + columns, columns < OUTPUTS)[None, :]
    if ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067812)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    y *= scale
    at = out + token[:, None] * out_token + head * out_head + columns[None, :]
    inside = (token < tokens)[:, None] & (columns < OUTPUTS)[None, :]
    if ACCUMULATE:
        y += tl.load(at, inside).to(tl.float32)
    tl.store(at, y, inside)


def linear(
    card: Card,
    x: Tensor,
    weight: Stack,
    bias: Tensor | None,
    activation: Activation | None,
    scale: float,
    out: Tensor,
    accumulate: bool,
    first: int,
) -> None:
    """`x` and `out` are `[tokens, heads, width]`."""
    tokens, heads = x.shape[:2]
    tile = tiling(card, x, weight, tokens, heads)
    grid = blocks(tokens, tile["TOKENS"]) * blocks(weight.values.shape[1], tile["ROWS"]), heads
    operands = x, *x.stride()[:2], out, *out.stride()[:2], weight.values, weight.scales, bias
    card.launch(
        _linear, grid, *operands, float(scale), tokens, first, ACTIVATION=activation, ACCUMULATE=accumulate, **tile
    )
