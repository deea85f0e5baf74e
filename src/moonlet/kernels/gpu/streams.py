"""Kernels for a residual of several streams, whose rows are `[tokens, streams, width]` with adjacent streams."""

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task
from moonlet.kernels.streams import LEAST_MATCH

_COLUMNS = 512  # that one program takes, where no sum runs along them


@triton.jit
def _stream_row(rows: tl.tensor, token_stride: tl.tensor, program: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Loads one stream of one token, as float32."""
    columns = tl.arange(0, C.BLOCK)
    at = rows + program // C.STREAMS * token_stride + program % C.STREAMS * C.WIDTH + columns
    return tl.load(at, columns < C.WIDTH, 0.0).to(tl.float32)


@triton.jit
def _stream_norm(
    base: tl.tensor, x: tl.tensor, x_token: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, C: tl.constexpr
) -> None:
    program = (tl.program_id(0) - base).to(tl.int64)
    columns = tl.arange(0, C.BLOCK)
    y = _stream_row(x, x_token, program, C)
    y *= tl.rsqrt(tl.sum(y * y) / C.WIDTH + eps) * _stream_row(gain, 0, program, C)
    tl.store(out + program * C.WIDTH + columns, y, columns < C.WIDTH)


def stream_norm(stream: Stream, x: Tensor, gain: Tensor, eps: float, out: Tensor) -> None:
    operands = x, _token_stride(x), gain, out, float(eps)
    stream.launch(Task.light(_stream_norm, len(x) * x.shape[1], *operands, writes=(out,), **_whole_rows(x)))


@triton.jit
def _gate_by_match(
    base: tl.tensor,
    queries: tl.tensor,
    queries_token: tl.tensor,
    keys: tl.tensor,
    keys_token: tl.tensor,
    value: tl.tensor,
    value_token: tl.tensor,
    out: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = (tl.program_id(0) - base).to(tl.int64)
    columns = tl.arange(0, C.BLOCK)
    products = _stream_row(queries, queries_token, program, C) * _stream_row(keys, keys_token, program, C)
    match = tl.sum(products) * C.SCALE
    sign = tl.where(match > 0, 1.0, tl.where(match < 0, -1.0, 0.0))
    gate = 1 / (1 + tl.exp(-sign * tl.sqrt(tl.maximum(tl.abs(match), C.LEAST))))
    y = tl.load(value + program // C.STREAMS * value_token + columns, columns < C.WIDTH, 0.0).to(tl.float32)
    tl.store(out + program * C.WIDTH + columns, y * gate, columns < C.WIDTH)


def gate_by_match(stream: Stream, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
    tokens, streams, width = queries.shape
    operands = queries, _token_stride(queries), keys, _token_stride(keys), value, value.stride(0), out
    sizes = {**_whole_rows(queries), "SCALE": width**-0.5, "LEAST": LEAST_MATCH}
    stream.launch(Task.light(_gate_by_match, tokens * streams, *operands, writes=(out,), **sizes))


@triton.jit
def _tile(program: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a program's token, its streams as a column, and its columns as a row."""
    columns = program % C.PARTS * C.BLOCK + tl.arange(0, C.BLOCK)[None, :]
    return (program // C.PARTS).to(tl.int64), tl.arange(0, C.STREAM_BLOCK)[:, None], columns


@triton.jit
def _mix_streams(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    logits: tl.tensor,
    logits_token: tl.tensor,
    out: tl.tensor,
    C: tl.constexpr,
) -> None:
    token, streams, columns = _tile(tl.program_id(0) - base, C)
    inside = (streams < C.STREAMS) & (columns < C.WIDTH)
    y = tl.load(x + token * x_token + streams * C.WIDTH + columns, inside, 0.0).to(tl.float32)
    z = tl.load(logits + token * logits_token + streams * C.WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * C.WIDTH + columns, tl.sum(y * tl.sigmoid(z), 0)[None, :], columns < C.WIDTH)


def mix_streams(stream: Stream, x: Tensor, logits: Tensor, out: Tensor) -> None:
    sizes = _column_tiles(x)
    operands = x, _token_stride(x), logits, _token_stride(logits), out
    stream.launch(Task.light(_mix_streams, len(x) * sizes["PARTS"], *operands, writes=(out,), **sizes))


@triton.jit
def _add_to_streams(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    branch: tl.tensor,
    branch_token: tl.tensor,
    logits: tl.tensor,
    logits_token: tl.tensor,
    C: tl.constexpr,
) -> None:
    token, streams, columns = _tile(tl.program_id(0) - base, C)
    inside = (streams < C.STREAMS) & (columns < C.WIDTH)
    weights = 2 * tl.sigmoid(tl.load(logits + token * logits_token + streams, streams < C.STREAMS, 0.0).to(tl.float32))
    branch_at = branch + token * branch_token + columns
    at = x + token * x_token + streams * C.WIDTH + columns
    y = tl.load(at, inside, 0.0) + weights * tl.load(branch_at, columns < C.WIDTH, 0.0).to(tl.float32)
    tl.debug_barrier()  # Several threads may have read one value, and another writes it.
    tl.store(at, y, inside)
    tl.store(branch_at, 0.0, columns < C.WIDTH)


def add_to_streams(stream: Stream, x: Tensor, branch: Tensor, logits: Tensor) -> None:
    sizes = _column_tiles(x)
    operands = x, _token_stride(x), branch, branch.stride(0), logits, logits.stride(0)
    stream.launch(Task.light(_add_to_streams, len(x) * sizes["PARTS"], *operands, writes=(x, branch), **sizes))


def _token_stride(x: Tensor) -> int:
    assert x.stride()[1:] == (x.shape[2], 1)
    return x.stride(0)


def _whole_rows(x: Tensor) -> dict[str, int]:
    _, streams, width = x.shape
    return {"STREAMS": streams, "WIDTH": width, "BLOCK": power_of_two(width)}


def _column_tiles(x: Tensor) -> dict[str, int]:
    _, streams, width = x.shape
    block = min(_COLUMNS, power_of_two(width))
    return _whole_rows(x) | {"BLOCK": block, "PARTS": blocks(width, block), "STREAM_BLOCK": power_of_two(streams)}
