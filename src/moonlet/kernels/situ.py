"""Kimi-K3's activation, in plain torch."""

from typing import NamedTuple

from torch import Tensor


class Situ(NamedTuple):
    """It is SwiGLU, but with the gate and the up projection each held within a bound by a tanh."""

    gate_bound: float
    up_bound: float

    def neurons(self, gate_up: Tensor) -> Tensor:
        """The last dimension has the gate's outputs, and then the up projection's."""
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (_bounded(gate, self.gate_bound) * gate.sigmoid() * _bounded(up, self.up_bound)).to(gate_up.dtype)


def _bounded(x: Tensor, bound: float) -> Tensor:
    return bound * (x / bound).tanh()
