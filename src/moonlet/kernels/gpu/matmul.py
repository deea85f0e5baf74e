"""Products with weights of every format: the tile that all of them use, and the linear layer.

Weights are widened in registers, so memory is read at the stored size. A tile is computed as W x^T: the
weights are then the operand that tensor cores take from registers, and the tokens the side that may be narrow.
Even a single token goes through the tensor cores, which multiply a weight in an eighth of an instruction or less.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import Card, blocks, power_of_two
from moonlet.kernels.gpu.dequant import load_tile, weights
from moonlet.kernels.gpu.packing import Packed
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import FEW_TOKENS, Constants, Task, arrives_last
from moonlet.kernels.interface import Activation

_MOST_SPLITS = 8


def tiles_of(card: Card, weight: Packed, x: Tensor) -> tuple[Constants, ...]:
    return _tiles(card, weight.layout, weight.gated, torch.float32 in (x.dtype, weight.values.dtype))


@cache
def _tiles(card: Card, layout: Constants, gated: bool, wide: bool) -> tuple[Constants, ...]:
    """The few tiles that a matrix is compiled for, from the fewest tokens to the most."""
    tuning = card.tuning
    roomy = card.shared_bytes > 2**17
    quantized = layout.GROUPS > 0
    depth = 128 if quantized and roomy else 64
    sizes = [(FEW_TOKENS, tuning.decode_rows, tuning.decode_depth // (1 if quantized and not card.amd else 2))]
    sizes += [(64, 128, depth), (128, 128, depth)]
    if card.architecture in ("sm_90", "sm_100") and not quantized:  # or their tensor cores wait for shared memory
        sizes.append((256, 128, depth))
    if wide:  # no tensor cores, so small tiles
        sizes = [(FEW_TOKENS, 32, 64), (32, 32, 64)]

    def tile(tokens: int, rows: int, depth: int) -> Constants:
        depth = min(64 if layout.SCATTERED_ROWS else depth, max(32, power_of_two(layout.INPUTS)))
        depth = max(depth, layout.LOW_SPAN, layout.HIGH_SPAN)
        stage_bytes = depth * (tokens * (4 if wide else 2) + rows * (layout.BITS + quantized) // 8)
        return Constants(
            F=layout,
            OUTPUTS=layout.ROWS // (1 + gated),
            GATED=gated,
            TOKENS=tokens,
            ROWS=rows,
            DEPTH=depth,
            BLOCKS=blocks(layout.ROWS, rows),
            STEPS=blocks(layout.INPUTS, depth),
            SPLITS=tokens <= 64,
            WAITS=card.ptx and card.architecture == "sm_90",
            warps=8 if tokens * rows > 8192 else 4,
            stages=card.stages(stage_bytes, most=tuning.decode_stages if tokens == FEW_TOKENS else 3),
        )

    return tuple(tile(*size) for size in sizes)


def count_splits(card: Card, tile: Constants, programs: int) -> int:
    """A product with few outputs cannot fill the card, so several programs share each one's inputs."""
    wanted = card.tuning.product_waves * card.processors // programs
    return blocks(tile.STEPS, blocks(tile.STEPS, max(1, min(wanted, tile.STEPS // 2, _MOST_SPLITS * tile.SPLITS))))


def room_for_splits(stream: Stream, tile: Constants, programs: int, splits: int) -> tuple[Tensor, Tensor]:
    """What `add_up` takes."""
    shared = programs if splits > 1 else 1
    parts = torch.empty(shared * splits * tile.ROWS * tile.TOKENS, dtype=torch.float32, device=stream.device)
    return parts, stream.counters(shared)


def product_task(kernel: Any, programs: int, *arguments: Any, out: Tensor, tile: Constants, **constants: Any) -> Task:
    joins: Any = "beside" if tile.TOKENS == FEW_TOKENS and tile.warps == 4 else None
    return Task(kernel, programs, arguments, Constants(T=tile, **constants), (out,), joins, tile.warps, tile.stages)


@triton.jit
def multiply(
    inputs: tl.tensor,
    live: tl.tensor,
    w: tl.tuple,
    matrix: tl.tensor,
    block: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """A block of one matrix times the `live` rows at `inputs`, over some steps: float32 `[ROWS, TOKENS]`.

    The other rows must be there to read too.
    """
    COLUMNS: tl.constexpr = T.ROWS // 2 if T.GATED else T.ROWS  # a gated tile has the gate's rows, then the up's
    F: tl.constexpr = T.F
    WIDE: tl.constexpr = w.main.dtype.element_ty == tl.float32
    DTYPE: tl.constexpr = tl.float32 if WIDE else inputs.dtype.element_ty
    columns = block * COLUMNS + tl.arange(0, T.ROWS) % COLUMNS
    rows = columns + tl.arange(0, T.ROWS) // COLUMNS * T.OUTPUTS
    real = columns < T.OUTPUTS
    if T.OUTPUTS % COLUMNS == 0:
        real = tl.full((T.ROWS,), True, tl.int1)
    matrix = tl.cast(matrix, tl.int64)
    if not T.SPLITS:  # a large tile is mostly full, and reading a row again is cheaper than a mask
        live = tl.full((T.TOKENS,), True, tl.int1)

    sums = tl.full((T.ROWS, T.TOKENS), 0, tl.float32)
    for step in range(first_step, last_step):
        x = load_tile(inputs, live, step * T.DEPTH, T.DEPTH, F.INPUTS).to(DTYPE)
        tile = weights(w, matrix, rows, real, step, F, T.DEPTH, DTYPE)
        sums = tl.dot(tile, tl.trans(x), sums, input_precision="ieee")
        if T.WAITS and w.main.dtype.element_ty != DTYPE:
            # Hopper's tensor cores go on reading their registers, which the next step would overwrite.
            # A use of the sums makes Triton wait for them; other warps keep the cores busy meanwhile.
            sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, True, 1)
    return sums


@triton.jit
def steps_of(split: tl.tensor, splits: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    each = tl.cdiv(T.STEPS, splits)
    return split * each, tl.minimum((split + 1) * each, T.STEPS)


@triton.jit
def add_up(
    sums: tl.tensor, live: tl.tensor, room: tl.tuple, tile: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of a tile's splits, always in one order, and whether this is the one program that has it."""
    parts, counters = room
    last = splits == 1
    if splits > 1:
        SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
        at = parts + tile * splits * SIZE + tl.arange(0, sums.shape[0])[:, None]
        at += tl.arange(0, sums.shape[1])[None, :] * sums.shape[0]
        tl.store(at + split * SIZE, sums, live[None, :])
        last = arrives_last(counters + tile, splits)
        if last:
            AT_ONCE: tl.constexpr = max(1, min(8, 8192 // SIZE))  # loads, so that their latencies overlap
            sums = tl.zeros_like(sums)
            for start in range(0, splits, AT_ONCE):
                for n in tl.static_range(AT_ONCE):
                    sums += tl.load(
                        at + (start + n) * SIZE, live[None, :] & (start + n < splits), 0.0, cache_modifier=".cg"
                    )
    return sums, last


@triton.jit
def addend_of(addend: tl.tensor, rows: tl.tensor, live: tl.tensor, block: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A block of some `rows` of a contiguous addend, in the order of the sums of `multiply`."""
    COLUMNS: tl.constexpr = T.ROWS // 2 if T.GATED else T.ROWS
    columns = block * COLUMNS + tl.arange(0, T.ROWS) % COLUMNS
    places = columns + tl.arange(0, T.ROWS) // COLUMNS * T.OUTPUTS
    at = addend + rows.to(tl.int64)[None, :] * T.F.ROWS + places[:, None]
    return tl.load(at, live[None, :] & (columns < T.OUTPUTS)[:, None], 0.0)


@triton.jit
def gate_and_up(sums: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the two halves of a gated tile, each `[TOKENS, columns]`."""
    return tl.split(tl.permute(tl.reshape(tl.trans(sums), (T.TOKENS, 2, T.ROWS // 2)), (0, 2, 1)))


@triton.jit
def columns_of(block: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns the outputs that a block of the matrix gives."""
    COLUMNS: tl.constexpr = T.ROWS // 2 if T.GATED else T.ROWS
    return block * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _activated(y: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    elif C.ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067812)
    elif C.ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    return y


@triton.jit(do_not_specialize=["tokens", "first", "splits"])
def _linear(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    addend: tl.tensor,
    scale: tl.tensor,
    room: tl.tuple,
    tokens: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    T: tl.constexpr = C.T
    program = tl.program_id(0) - base
    tiles = tl.cdiv(tokens, T.TOKENS)
    place = program // splits
    split = program % splits
    head = place // (tiles * T.BLOCKS)
    # Programs that run together cover a square of the result, and so share their operands in the L2 cache.
    tile, block = tl.swizzle2d(place // T.BLOCKS % tiles, place % T.BLOCKS, tiles, T.BLOCKS, 8)
    token = tile.to(tl.int64) * T.TOKENS + tl.arange(0, T.TOKENS)
    live = token < tokens
    first_step, last_step = steps_of(split, splits, T)
    inputs = x + tl.minimum(token, tokens - 1) * x_token + head * x_head
    sums = multiply(inputs, live, w, first + head, block, first_step, last_step, T)

    last = True
    if T.SPLITS:
        sums, last = add_up(sums, live, room, place, split, splits)
    if last:
        if addend is not None:
            sums += addend_of(addend, token, live, block, T)
        columns = columns_of(block, T)
        if T.GATED:
            gate, up = gate_and_up(sums, T)
            y = _activated(gate, C) * up
        else:
            y = tl.trans(sums)
        if bias is not None:
            y += tl.load(bias + columns, columns < T.OUTPUTS)[None, :]
        if not T.GATED:
            y = _activated(y, C)
        y *= scale
        at = out + token[:, None] * out_token + head * out_head + columns[None, :]
        inside = live[:, None] & (columns < T.OUTPUTS)[None, :]
        if C.ACCUMULATE:
            y += tl.load(at, inside).to(tl.float32)
        tl.store(at, y, inside)


def linear(
    stream: Stream,
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    activation: Activation | None,
    scale: float,
    out: Tensor,
    accumulate: bool,
    first: int,
    addend: Tensor | None,
) -> None:
    """`x` and `out` are `[tokens, heads, width]`."""
    card = stream.card
    tokens, heads, _ = x.shape
    tiles = tiles_of(card, weight, x)
    if weight.gated:
        activation = activation or "silu"

    def count(tile: Constants) -> int:
        return heads * blocks(tokens, tile.TOKENS) * tile.BLOCKS

    best = tiles[0]
    for tile in tiles[1:]:
        if tokens > best.TOKENS and (tile.SPLITS or count(tile) >= card.processors):
            best = tile
    for tile in stream.variants(tiles, best):
        programs = count(tile)
        splits = count_splits(card, tile, programs)
        operands = x, *x.stride()[:2], out, *out.stride()[:2], weight.planes, bias, addend, float(scale)
        layout = room_for_splits(stream, tile, programs, splits), tokens, first, splits
        options = {"ACTIVATION": activation, "ACCUMULATE": accumulate}
        stream.launch(product_task(_linear, programs * splits, *operands, *layout, out=out, tile=tile, **options))
