"""The low-rank updates of LoRA adapters, with no word to the host. `kernels/low_rank.py` draws their layout.

A program owns some columns of one output row. It reads its token's slot, and that slot's ranks and addresses, on the
device. So one compiled kernel, and one graph, serve any mix of adapters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.low_rank import BLOCK, DESCRIPTOR_FIELDS, LowRankTable

_COLUMNS = 512  # of a tile of A or B. Each program computes A x anew, which saves a launch and a buffer
_COMPONENTS = 16
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _shrink(x: tl.tensor, a: tl.tensor, live: tl.tensor, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Returns the products of the row at `x` with the `live` rows that start at the addresses `a`."""
    if C.LOOKS_UP:
        column = tl.load(x) - first
        sums = tl.load(a + column, live & (column >= 0) & (column < C.INPUTS), 0.0).to(tl.float32)
    else:
        sums = tl.full((C.COMPONENTS,), 0, tl.float32)
        for start in range(0, C.INPUTS, C.DEPTH):
            columns = start + tl.arange(0, C.DEPTH)
            inputs = tl.load(x + columns, columns < C.INPUTS, 0.0).to(tl.float32)
            tile = tl.load(a[:, None] + columns[None, :], live[:, None] & (columns < C.INPUTS)[None, :], 0.0)
            sums += tl.sum(tile.to(tl.float32) * inputs[None, :], 1)
    return sums


@triton.jit
def _segment_update(
    x: tl.tensor, descriptor: tl.tensor, matrix: tl.tensor, first_column: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Returns what one segment adds to the columns from `first_column` on."""
    rank = tl.load(descriptor + 2)
    start = tl.load(descriptor + 3)
    stop = tl.load(descriptor + 4)
    update = tl.full((C.COLUMNS,), 0, tl.float32)
    if (start < first_column + C.COLUMNS) & (stop > first_column):
        padded_outputs = tl.cdiv(stop - start, C.BLOCK) * C.BLOCK
        a = tl.load(descriptor).to(tl.pointer_type(C.DTYPE)) + matrix * rank * (C.PADDED_INPUTS + padded_outputs)
        scales = tl.load(descriptor + 1).to(tl.pointer_type(tl.float32)) + matrix * rank
        columns = first_column - start + tl.arange(0, C.COLUMNS)
        inside = (columns >= 0) & (columns < stop - start)
        b = a + rank * C.PADDED_INPUTS + columns // C.BLOCK * rank * C.BLOCK + columns % C.BLOCK
        for first_component in range(0, rank, C.COMPONENTS):
            components = first_component + tl.arange(0, C.COMPONENTS)
            live = components < rank
            shrunk = _shrink(x, a + components * C.PADDED_INPUTS, live, first, C)
            shrunk *= tl.load(scales + components, live, 0.0)
            tile = tl.load(b[None, :] + components[:, None] * C.BLOCK, live[:, None] & inside[None, :], 0.0)
            update += tl.sum(tile.to(tl.float32) * shrunk[:, None], 0)
    return update


@triton.jit(
    do_not_specialize=["x_token", "x_head", "slot_stride", "first", "out_heads"],
    do_not_specialize_on_alignment=["slots"],
)
def _low_rank(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    descriptors: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    out_heads: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = (tl.program_id(0) - base).to(tl.int64)
    token = program // C.ACROSS // out_heads
    own_head = program // C.ACROSS % out_heads
    first_column = program % C.ACROSS * C.COLUMNS
    slot = tl.load(slots + token * slot_stride)

    total = tl.full((C.COLUMNS,), 0, tl.float32)
    if slot >= 0:
        for summed in range(C.SUMMED):
            head = own_head + summed
            choice = token * out_heads * C.SUMMED + head
            if chosen is not None:
                matrix = tl.load(chosen + choice).to(tl.int64) - first
            elif C.LOOKS_UP:
                matrix = head
            else:
                matrix = head + first
            if (matrix >= 0) & (matrix < C.MATRICES):
                for index in range(C.SEGMENTS):
                    descriptor = descriptors + (slot * C.SEGMENTS + index) * C.FIELDS
                    row = x + token * x_token + head * x_head
                    update = _segment_update(row, descriptor, matrix, first_column, first, C)
                    if weights is not None:
                        update *= tl.load(weights + choice)
                    total += update

    columns = first_column + tl.arange(0, C.COLUMNS)
    at = out + token * out_token + own_head * out_head + columns
    inside = columns < C.OUTPUTS
    total *= scale
    if C.ACCUMULATE:
        inside &= slot >= 0
        total += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, total, inside)


def low_rank(
    stream: Stream,
    x: Tensor,
    table: LowRankTable,
    slots: Tensor,
    out: Tensor,
    scale: float,
    accumulate: bool,
    first: int,
    chosen: Tensor | None,
    weights: Tensor | None,
) -> None:
    """`out` is `[tokens, heads, width]`."""
    columns = min(_COLUMNS, power_of_two(table.outputs))
    constants = Constants(
        MATRICES=table.count,
        INPUTS=table.inputs,
        PADDED_INPUTS=blocks(table.inputs, BLOCK) * BLOCK,
        OUTPUTS=table.outputs,
        SEGMENTS=table.descriptors.shape[1],
        FIELDS=DESCRIPTOR_FIELDS,
        BLOCK=BLOCK,
        DTYPE=_TYPES[table.dtype],
        COMPONENTS=_COMPONENTS,
        DEPTH=min(_COLUMNS, power_of_two(table.inputs)),
        COLUMNS=columns,
        ACROSS=blocks(table.outputs, columns),
        SUMMED=1 if weights is None else weights.shape[1],
        LOOKS_UP=not x.is_floating_point(),
        ACCUMULATE=accumulate,
    )
    tokens, out_heads, _ = out.shape
    rows = x, x.stride(0), x.stride(1) if x.ndim == 3 else 0, out, *out.stride()[:2]
    arguments = *rows, table.descriptors, slots, slots.stride(0), chosen, weights, float(scale), first, out_heads
    stream.launch(Task(_low_rank, tokens * out_heads * constants.ACROSS, arguments, constants, (out,), warps=8))
