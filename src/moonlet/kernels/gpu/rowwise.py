"""Kernels that treat each token on its own: embeddings and norms."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.dequant import load_tile, weights
from moonlet.kernels.gpu.packing import Packed, Planes, layout_of
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task


@triton.jit(do_not_specialize=["first", "num_rows"], do_not_specialize_on_alignment=["tokens"])
def _embed(
    base: tl.tensor,
    w: tl.tuple,
    stride: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    num_rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    F: tl.constexpr = C.F
    token = (tl.program_id(0) - base) // C.STEPS
    step = (tl.program_id(0) - base) % C.STEPS
    row = tl.load(tokens + token + tl.arange(0, 1)) - first
    columns = step * C.DEPTH + tl.arange(0, C.DEPTH)[None, :]
    own = (row >= 0) & (row < num_rows)
    if w.scales is None:
        found = load_tile(w.main + row.to(tl.int64) * stride, own, step * C.DEPTH, C.DEPTH, F.INPUTS).to(tl.float32)
    else:
        found = weights(w, tl.zeros((), tl.int64), row, own, step, F, C.DEPTH, tl.float32)
    tl.store(out + token.to(tl.int64) * out_stride + columns, found * scale, columns < F.INPUTS)


def embed(stream: Stream, table: Tensor | Packed, tokens: Tensor, scale: float, out: Tensor, first: int) -> None:
    if isinstance(table, Tensor):
        planes = Planes(table)
        num_rows = len(table)
        # The table may be a step's rows, so their number must be no constant of the kernel.
        layout = layout_of(stream.card, WeightFormat.floats(table.dtype), 1, table.shape[1])
    else:
        planes = table.planes
        layout = table.layout
        num_rows = layout.ROWS
    assert planes.main.stride(-1) == 1 and tokens.is_contiguous()
    depth = min(1024, max(128, power_of_two(layout.INPUTS)))
    steps = blocks(layout.INPUTS, depth)
    operands = planes, planes.main.stride(-2), tokens, out, out.stride(0), float(scale), first, num_rows
    stream.launch(Task.light(_embed, len(tokens) * steps, *operands, writes=(out,), F=layout, DEPTH=depth, STEPS=steps))


@triton.jit(do_not_specialize=["count"])
def _norm(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) - base).to(tl.int64) * C.ROWS + tl.arange(0, C.ROWS)[:, None]
    columns = tl.arange(0, C.BLOCK)[None, :]
    token = rows // C.HEADS
    head = rows % C.HEADS
    inside = (rows < count) & (columns < C.WIDTH)
    at = x + token * x_token + head * C.X_HEAD + columns
    y = tl.load(at, inside, 0.0).to(tl.float32)
    if branch is not None:
        y += tl.load(branch + rows * C.WIDTH + columns, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may have read one value, and another writes it
        tl.store(at, y, inside)
        tl.store(branch + rows * C.WIDTH + columns, 0.0, inside)
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / C.WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1) / C.WIDTH + eps)[:, None] * tl.load(weight + columns, columns < C.WIDTH)
    if bias is not None:
        y += tl.load(bias + columns, columns < C.WIDTH)
    tl.store(out + token * out_token + head * C.OUT_HEAD + columns, y, inside)


def norm(
    stream: Stream, x: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor
) -> None:
    """`x` and `out` are `[tokens, heads, width]`. A `branch` is first moved into `x`."""
    assert branch is None or branch.is_contiguous()
    tokens, heads, width = x.shape
    block = power_of_two(width)
    rows = max(1, 1024 // block)
    task = Task.light(
        _norm,
        blocks(tokens * heads, rows),
        *(x, x.stride(0), out, out.stride(0), branch, weight, bias, float(eps), tokens * heads),
        writes=(out,) if branch is None else (out, x, branch),
        **head_strides(X_HEAD=x, OUT_HEAD=out),
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
    )
    stream.launch(task._replace(warps=8 if block > 2048 else 4))


def head_strides(**rows: Tensor | None) -> dict[str, Any]:
    """As constants: of a variable, Triton notes only whether 16 divides it, and a head of 72 would load singly."""
    return {name: 0 if x is None or x.shape[1] == 1 else x.stride(1) for name, x in rows.items()}
