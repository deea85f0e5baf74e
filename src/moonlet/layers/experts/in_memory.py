"""Experts in the memory of the backend that multiplies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.interface import ClampedSwiglu, Ops, SwigluVariant
from moonlet.weights.part import ALL


class Experts(Protocol):
    """A rank's experts of one layer, wherever they live."""

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, /, *lora: Tensor) -> None:
        """These are the arguments of the op. With adapters, `lora` has its `addend` and its `neurons`."""


def lora_arguments(lora: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(("addend", "neurons"), lora, strict=False))


@dataclass(frozen=True)
class InMemory:
    ops: Ops
    gate_up: Any
    down: Any
    own: range
    swiglu: SwigluVariant | None = None

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, *lora: Tensor) -> None:
        stacks = self.gate_up, self.down
        self.ops.experts(x, *stacks, chosen, weights, out, self.own.start, self.swiglu, **lora_arguments(lora))


def swiglu_on(ops: Ops, swiglu: SwigluVariant | None, experts: slice = ALL) -> SwigluVariant | None:
    """Puts the biases of some experts on a backend's device, if they have biases."""
    if not isinstance(swiglu, ClampedSwiglu):
        return swiglu
    return swiglu._replace(
        gate_up_bias=swiglu.gate_up_bias[experts].to(ops.device), down_bias=swiglu.down_bias[experts].to(ops.device)
    )


def choices_of(chosen: Tensor, own: range) -> NDArray[np.intp]:
    """How many tokens chose each of a rank's experts."""
    return np.bincount(chosen.numpy().ravel(), minlength=own.stop)[own.start : own.stop]
