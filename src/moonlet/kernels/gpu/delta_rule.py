"""The gated delta rule. A program keeps some columns of one head's state in registers for a whole sequence.

Short sequences go token by token. Prompts go in chunks, whose tokens meet in matrix products. With S the state before
a chunk, and D(i, j) the decay from token j to token i:

    A[i, j] = beta[i] * k[i] . D(i, j) k[j]   for j < i
    U       = (I + A)^-1 beta * (v - D(i, start) k S)
    out[i]  = D(i, start) q[i] S + sum over j <= i of (q[i] . D(i, j) k[j]) U[j]
    S       = D(end, start) S + sum over j of D(end, j) k[j] U[j]^T
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks, power_of_two
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Constants, Task
from moonlet.kernels.recurrent import L2_EPS, LEAST_LOG_DECAY, Decay, DeltaInputs
from moonlet.kernels.state_batch import StateBatch

CHUNK_LEVELS = 5  # A chunk has 2 to the power of this many tokens.
LONGEST_RECURRENT = 8  # A prompt of more tokens than this goes in chunks.
_COLUMNS = 32  # of a state, that one program holds
_UNALIGNED = ["query_starts", "slots", "num_kept"]


class _Operands(NamedTuple):
    """The heads of a row are adjacent in each input, which is followed by its stride between tokens."""

    q: Tensor
    q_token: int
    k: Tensor
    k_token: int
    v: Tensor
    v_token: int
    a: Tensor
    a_token: int
    b: Tensor
    b_token: int
    a_log: Tensor
    dt_bias: Tensor
    out: Tensor


@triton.jit
def _unit(at: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tensor:
    x = tl.load(at, inside, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + C.EPS)[:, None]


@triton.jit
def _tokens(
    p: tl.tuple, rows: tl.tensor, real: tl.tensor, head: tl.tensor, columns: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns q, k, v, the decay's logarithm and beta of `[tokens, 1]` rows. A row that is not `real` does nothing."""
    dims = tl.arange(0, C.KEY_BLOCK)[None, :]
    keys = head // C.SHARING * C.KEY_WIDTH + dims
    q = _unit(p.q + rows * p.q_token + keys, real & (dims < C.KEY_WIDTH), C) * C.SCALE
    k = _unit(p.k + rows * p.k_token + keys, real & (dims < C.KEY_WIDTH), C)
    values = p.v + rows * p.v_token + head * C.VALUE_WIDTH + columns
    v = tl.load(values, real & (columns < C.VALUE_WIDTH), 0.0).to(tl.float32)
    beta = tl.sigmoid(tl.load(p.b + rows * p.b_token + head, real, 0.0).to(tl.float32))

    decays = tl.arange(0, C.DECAY_BLOCK)[None, :]
    x = tl.load(p.a + rows * p.a_token + head * C.DECAYS + decays, real & (decays < C.DECAYS), 0.0).to(tl.float32)
    x += tl.load(p.dt_bias + head * C.DECAYS + decays, decays < C.DECAYS, 0.0)
    rate = tl.exp(tl.load(p.a_log + head))
    if C.LOWER_BOUND != 0:
        log_decay = C.LOWER_BOUND * tl.sigmoid(rate * x)
    else:
        small = tl.exp(-tl.abs(x))
        # Adding 1 would round a small number away, so its logarithm comes from the series.
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        log_decay = -rate * (tl.maximum(x, 0.0) + tail)
    return q, k, v, tl.where(real, tl.maximum(log_decay, C.LEAST_LOG_DECAY), 0.0), beta


@triton.jit
def _place(program: tl.tensor, states: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a program's head, its `[1, columns]`, and the addresses and the mask of its part of the state."""
    head = program // C.PARTS % C.HEADS
    columns = program % C.PARTS * C.COLUMNS + tl.arange(0, C.COLUMNS)[None, :]
    dims = tl.arange(0, C.KEY_BLOCK)[:, None]
    at = states + (slot.to(tl.int64) * C.HEADS + head) * C.KEY_WIDTH * C.VALUE_WIDTH + (dims * C.VALUE_WIDTH + columns)
    return head, columns, at, (dims < C.KEY_WIDTH) & (columns < C.VALUE_WIDTH)


@triton.jit(do_not_specialize=["decoding"], do_not_specialize_on_alignment=_UNALIGNED)
def _delta_recurrent(
    base: tl.tensor,
    p: tl.tuple,
    states: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    num_kept: tl.tensor,
    decoding: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = tl.program_id(0) - base
    sequence = program // (C.PARTS * C.HEADS)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    if (length > 0) & ((sequence < decoding) | (length <= C.LONGEST_RECURRENT)):
        kept = tl.load(num_kept + sequence)
        head, columns, at, inside = _place(program, states, tl.load(slots + sequence), C)
        state = tl.load(at, inside, 0.0)
        done = 0
        while done < length:
            row = (start + done).to(tl.int64) + tl.zeros((1, 1), tl.int64)
            q, k, v, log_decay, beta = _tokens(p, row, row >= 0, head, columns, C)
            key = tl.trans(k)
            state *= tl.trans(tl.exp(log_decay))
            state += key * (beta * (v - tl.sum(state * key, 0)[None, :]))
            output = tl.sum(state * tl.trans(q), 0)[None, :]
            tl.store(p.out + (row * C.HEADS + head) * C.VALUE_WIDTH + columns, output, columns < C.VALUE_WIDTH)
            done += 1
            if done == kept:
                tl.store(at, state, inside)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, input_precision=C.PRECISION)


@triton.jit
def _joined_at(level: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Whether i is in the second half and j in the first half of one block of 2^(level + 1) tokens."""
    return (((i ^ j) >> level) == 1) & (i > j)


@triton.jit
def _products(q: tl.tensor, k: tl.tensor, log_decay: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns k[i] . D(i, j) k[j] for j < i, and q[i] . D(i, j) k[j] for j <= i."""
    i = tl.arange(0, C.CHUNK)[:, None]
    j = tl.arange(0, C.CHUNK)[None, :]
    if C.DECAYS == 1:
        between = tl.exp(tl.cumsum(tl.where(i > j, log_decay, 0.0), 0))
        keys = tl.where(i > j, _dot(k, tl.trans(k), C) * between, 0.0)
        queries = tl.where(i >= j, _dot(q, tl.trans(k), C) * between, 0.0)
    else:
        # The decays must go into the factors of the product. Measured from a token between j and i, none exceeds 1.
        keys = tl.zeros((i + j).shape, tl.float32)
        queries = tl.where(i == j, tl.sum(q * k, 1)[:, None], 0.0)
        for level in range(C.LEVELS):
            middle = (((i >> level) | 1) << level) - 1
            passed = (j > tl.minimum(i, middle)) & (j <= tl.maximum(i, middle))
            decay = tl.exp(_dot(passed.to(tl.float32), log_decay, C))
            earlier = tl.trans(k * decay)
            keys = tl.where(_joined_at(level, i, j), _dot(k * decay, earlier, C), keys)
            queries = tl.where(_joined_at(level, i, j), _dot(q * decay, earlier, C), queries)
    return keys, queries


@triton.jit
def _inverse(lower: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Returns (I + lower)^-1, from diagonal blocks of doubling size. A power series would cancel for equal keys."""
    i = tl.arange(0, C.CHUNK)[:, None]
    j = tl.arange(0, C.CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(_joined_at(0, i, j), -lower, 0.0))
    for level in range(1, C.LEVELS):
        inverse -= _dot(_dot(inverse, tl.where(_joined_at(level, i, j), lower, 0.0), C), inverse, C)
    return inverse


@triton.jit(do_not_specialize=["decoding"], do_not_specialize_on_alignment=_UNALIGNED)
def _delta_chunked(
    base: tl.tensor,
    p: tl.tuple,
    states: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    num_kept: tl.tensor,
    decoding: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = tl.program_id(0) - base
    sequence = decoding + program // (C.PARTS * C.HEADS)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    if length > C.LONGEST_RECURRENT:
        kept = tl.load(num_kept + sequence)
        head, columns, at, inside = _place(program, states, tl.load(slots + sequence), C)
        state = tl.load(at, inside, 0.0)
        done = 0
        while done < length:
            stop = tl.minimum(done + C.CHUNK, tl.where(done < kept, kept, length))
            tokens = done + tl.arange(0, C.CHUNK)[:, None]
            rows = (start + tokens).to(tl.int64)
            q, k, v, log_decay, beta = _tokens(p, rows, tokens < stop, head, columns, C)
            # Triton 3.6 cannot scan a block of one column for Hopper, so that is scanned as a vector.
            from_start = tl.cumsum(tl.sum(log_decay, 1), 0)[:, None] if C.DECAYS == 1 else tl.cumsum(log_decay, 0)
            whole = tl.sum(log_decay, 0)[None, :]
            missing = beta * (v - _dot(k * tl.exp(from_start), state, C))
            output = _dot(q * tl.exp(from_start), state, C)

            keys, queries = _products(q, k, log_decay, C)
            changes = _dot(_inverse(beta * keys, C), missing, C)
            output += _dot(queries, changes, C)
            written = (tokens < stop) & (columns < C.VALUE_WIDTH)
            tl.store(p.out + (rows * C.HEADS + head) * C.VALUE_WIDTH + columns, output, written)
            state = state * tl.trans(tl.exp(whole)) + _dot(tl.trans(k * tl.exp(whole - from_start)), changes, C)
            done = stop
            if done == kept:
                tl.store(at, state, inside)


def delta_rule(
    stream: Stream, inputs: DeltaInputs, decay: Decay, states: Tensor, batch: StateBatch, out: Tensor
) -> None:
    """Only the device knows the lengths of the prompts, so both kernels see them and each skips the other's."""
    q, k, v, a, b = inputs
    assert all(x[0].is_contiguous() for x in inputs)
    _, heads, key_width, value_width = states.shape
    assert states.is_contiguous() and decay.dt_bias.is_contiguous()
    key_block = max(16, power_of_two(key_width))
    parts = blocks(value_width, _COLUMNS)
    decays = a.shape[2]
    constants = Constants(
        HEADS=heads,
        SHARING=heads // k.shape[1],
        KEY_WIDTH=key_width,
        KEY_BLOCK=key_block,
        VALUE_WIDTH=value_width,
        COLUMNS=_COLUMNS,
        PARTS=parts,
        DECAYS=decays,
        DECAY_BLOCK=1 if decays == 1 else key_block,
        LOWER_BOUND=float(decay.lower_bound or 0),
        LEAST_LOG_DECAY=LEAST_LOG_DECAY,
        EPS=L2_EPS,
        SCALE=key_width**-0.5,
        LONGEST_RECURRENT=LONGEST_RECURRENT,
        LEVELS=CHUNK_LEVELS,
        CHUNK=2**CHUNK_LEVELS,
        # TF32 keeps as many bits as 16-bit activations have. AMD's matrix cores take float32 as it is.
        PRECISION="ieee" if out.dtype == torch.float32 or stream.card.amd else "tf32",
    )
    rows = _Operands(
        q, q.stride(0), k, k.stride(0), v, v.stride(0), a, a.stride(0), b, b.stride(0), decay.a_log, decay.dt_bias, out
    )
    operands = rows, states, batch.query_starts, batch.slots, batch.num_kept, batch.decoding
    sequences = len(batch.slots)
    stream.launch(Task(_delta_recurrent, sequences * heads * parts, operands, constants, writes=(states, out)))
    if prompts := sequences - batch.decoding:
        stream.launch(Task(_delta_chunked, prompts * heads * parts, operands, constants, writes=(states, out), warps=8))
