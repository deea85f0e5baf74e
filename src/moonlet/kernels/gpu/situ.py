"""Kimi-K3's activation, by itself for a dense MLP, and as a step of the experts' kernels."""

import triton
import triton.language as tl
from torch import Tensor

from moonlet.kernels.gpu.card import blocks
from moonlet.kernels.gpu.stream import Stream
from moonlet.kernels.gpu.task import Task
from moonlet.kernels.situ import Situ

_BLOCK = 1024


@triton.jit
def _bounded(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """bound * tanh(x / bound). Triton has no tanh that all its targets share."""
    return (tl.sigmoid(x * (2 / bound)) - 0.5) * (2 * bound)


@triton.jit
def situ_neurons(gate: tl.tensor, up: tl.tensor, gate_bound: tl.tensor, up_bound: tl.tensor) -> tl.tensor:
    return _bounded(gate, gate_bound) * tl.sigmoid(gate) * _bounded(up, up_bound)


@triton.jit
def _situ(
    base: tl.tensor,
    gate_up: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    gate_bound: tl.tensor,
    up_bound: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = tl.program_id(0) - base
    token = (program // C.BLOCKS).to(tl.int64)
    columns = program % C.BLOCKS * C.BLOCK + tl.arange(0, C.BLOCK)
    inside = columns < C.WIDTH
    gate = tl.load(gate_up + token * stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * stride + C.WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * C.WIDTH + columns, situ_neurons(gate, up, gate_bound, up_bound), inside)


def apply_situ(stream: Stream, gate_up: Tensor, situ: Situ, out: Tensor) -> None:
    tokens, width = out.shape
    across = blocks(width, _BLOCK)
    operands = gate_up, gate_up.stride(0), out, float(situ.gate_bound), float(situ.up_bound)
    stream.launch(
        Task.light(_situ, tokens * across, *operands, writes=(out,), WIDTH=width, BLOCK=_BLOCK, BLOCKS=across)
    )
