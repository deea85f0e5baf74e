"""The light kernels of a recurrent layer: the causal convolution before the delta rule, and the gate after it."""

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.rowwise import head_strides
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.interface import GateActivation
from moonlet.kernels.state_batch import StateBatch

_CHANNELS = 256  # that one program convolves
_ROWS = 16  # of a prompt, that one program convolves


@triton.jit(do_not_specialize=["count"])
def _conv_rows(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Convolves the step's rows as if they were one sequence, which is right for all but each sequence's first few."""
    program = tl.program_id(0) - base
    rows = (program // C.PARTS).to(tl.int64) * C.ROWS + tl.arange(0, C.ROWS)[:, None]
    channels = program % C.PARTS * C.BLOCK + tl.arange(0, C.BLOCK)[None, :]
    inside = (rows < count) & (channels < C.CHANNELS)
    sums = tl.zeros(inside.shape, tl.float32)
    TAPS: tl.constexpr = C.TAPS
    for tap in tl.static_range(TAPS):
        sources = rows + tap - (C.TAPS - 1)
        inputs = tl.load(x + sources * x_token + channels, inside & (sources >= 0), 0.0).to(tl.float32)
        sums += inputs * tl.load(weight + tap * C.CHANNELS + channels, channels < C.CHANNELS, 0.0)
    tl.store(out + rows * C.CHANNELS + channels, sums * tl.sigmoid(sums), inside)


@triton.jit
def _window(
    x: tl.tensor, x_token: tl.tensor, history: tl.tensor, tokens: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Loads the inputs of a sequence's `tokens`. The negative ones came before this step, and are in its history."""
    old = tl.load(history + (tokens + C.TAPS - 1) * C.CHANNELS, inside & (tokens < 0), 0.0)
    return old + tl.load(x + tokens.to(tl.int64) * x_token, inside & (tokens >= 0), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["decoding"], do_not_specialize_on_alignment=["query_starts", "slots", "num_kept"])
def _conv_starts(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    num_kept: tl.tensor,
    decoding: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Convolves a decoding sequence, or the rows of a prompt that reach into its history. Then it updates that."""
    program = tl.program_id(0) - base
    sequence = program // C.PARTS
    channels = program % C.PARTS * C.BLOCK + tl.arange(0, C.BLOCK)[None, :]
    taps = tl.arange(0, C.TAP_BLOCK)[:, None]
    real = channels < C.CHANNELS
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    x += start.to(tl.int64) * x_token + channels
    out += start.to(tl.int64) * C.CHANNELS + channels
    history += tl.load(slots + sequence).to(tl.int64) * (C.TAPS - 1) * C.CHANNELS + channels

    weights = tl.load(weight + taps * C.CHANNELS + channels, real & (taps < C.TAPS), 0.0)
    stop = tl.where(sequence < decoding, length, tl.minimum(length, C.TAPS - 1))
    token = 0
    while token < stop:
        inputs = _window(x, x_token, history, token + taps - (C.TAPS - 1), real & (taps < C.TAPS), C)
        sums = tl.sum(inputs * weights, 0)[None, :]
        tl.store(out + token * C.CHANNELS, sums * tl.sigmoid(sums), real)
        token += 1

    kept = tl.load(num_kept + sequence)
    updated = real & (taps < C.TAPS - 1) & (kept > 0) & (length > 0)
    latest = _window(x, x_token, history, kept + taps - (C.TAPS - 1), updated, C)
    tl.debug_barrier()  # Another thread may still have to read the row that this one overwrites.
    tl.store(history + taps * C.CHANNELS, latest, updated)


def causal_conv(stream: Stream, x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch, out: Tensor) -> None:
    assert x.stride(1) == 1 and weight.is_contiguous() and history.is_contiguous()
    taps, channels = weight.shape
    parts = blocks(channels, _CHANNELS)
    sizes = Constants(
        CHANNELS=channels, BLOCK=_CHANNELS, PARTS=parts, TAPS=taps, TAP_BLOCK=power_of_two(taps), ROWS=_ROWS
    )
    sequences = len(batch.slots)
    if batch.decoding < sequences or stream.warming_up:
        programs = blocks(len(x), _ROWS) * parts
        stream.launch(Task(_conv_rows, programs, (x, x.stride(0), weight, out, len(x)), sizes, writes=(out,)))
    operands = x, x.stride(0), weight, history, out, batch.query_starts, batch.slots, batch.num_kept, batch.decoding
    stream.launch(Task(_conv_starts, sequences * parts, operands, sizes, writes=(history, out)))


@triton.jit(do_not_specialize=["count"])
def _gate(
    base: tl.tensor,
    x: tl.tensor,
    x_token: tl.tensor,
    gates: tl.tensor,
    gates_token: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) - base).to(tl.int64) * C.ROWS + tl.arange(0, C.ROWS)[:, None]
    columns = tl.arange(0, C.BLOCK)[None, :]
    token = rows // C.HEADS
    head = rows % C.HEADS
    inside = (rows < count) & (columns < C.WIDTH)
    y = tl.load(x + token * x_token + head * C.X_HEAD + columns, inside, 0.0).to(tl.float32)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1) / C.WIDTH + eps)[:, None] * tl.load(gain + columns, columns < C.WIDTH)
    z = tl.load(gates + token * gates_token + head * C.GATES_HEAD + columns, inside, 0.0).to(tl.float32)
    y *= tl.sigmoid(z)
    if C.SILU:
        y *= z
    tl.store(out + rows * C.WIDTH + columns, y, inside)


def gate(
    stream: Stream, x: Tensor, gates: Tensor, activation: GateActivation, gain: Tensor | None, eps: float, out: Tensor
) -> None:
    tokens, heads, width = x.shape
    block = power_of_two(width)
    rows = max(1, 1024 // block)
    task = Task.light(
        _gate,
        blocks(tokens * heads, rows),
        *(x, x.stride(0), gates, gates.stride(0), gain, out, float(eps), tokens * heads),
        writes=(out,),
        **head_strides(X_HEAD=x, GATES_HEAD=gates),
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        SILU=activation == "silu",
    )
    stream.launch(task)
