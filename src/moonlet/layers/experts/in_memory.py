"""Experts in the memory of the backend that multiplies them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.interface import Ops

# A rank's experts of one layer, wherever they live. It is called with the `x`, `chosen`, `weights` and `out` of the op.
Experts = Callable[[Tensor, Tensor, Tensor, Tensor], None]


@dataclass(frozen=True)
class InMemory:
    ops: Ops
    gate_up: Any
    down: Any
    own: range

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor) -> None:
        self.ops.experts(x, self.gate_up, self.down, chosen, weights, out, self.own.start)


def choices_of(chosen: Tensor, own: range) -> NDArray[np.intp]:
    """How many tokens chose each of a rank's experts."""
    return np.bincount(chosen.numpy().ravel(), minlength=own.stop)[own.start : own.stop]
