"""An adapter's matrices, and the way from a part of a network to those that update it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.weights.part import Part, Shape
from moonlet.weights.sources.layouts import AnyLayout, LayoutConfig


@dataclass(frozen=True, eq=False)
class Factors:
    """The update `scale * b @ a` to one weight. For stacked experts, both have one more dimension in front."""

    saved_name: str  # of `a` in the adapter's file
    a: NDArray[Any]  # float32 [rank, inputs]
    b: NDArray[Any]  # float32 [outputs, rank]
    scale: float
    looks_up: bool = False  # It updates an embedding table, whose inputs are tokens.

    @property
    def rank(self) -> int:
        return int(self.a.shape[-2])

    # The next three let the update pass for a stored tensor, so that it is found by the names that weights are.

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def shape(self) -> Shape:
        return *self.b.shape[:-1], self.a.shape[-1]

    def read(self) -> Tensor:
        return torch.from_numpy(self.scale * self.b @ self.a)


class FactorMatch(NamedTuple):
    factors: Factors
    part: Part  # where the network's part lies in the weight that the factors update

    @property
    def fits(self) -> bool:
        return self.factors.shape == self.part.shape

    def sliced(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the A and the B of the part alone."""
        a = self.factors.a
        b = self.factors.b
        if self.part.index is not None:
            a = a[self.part.index]
            b = b[self.part.index]
        a = a[:, self.part.inputs]
        b = b[self.part.outputs]
        return (b.T, a.T) if self.part.transposed else (a, b)


class FactorIndex:
    """A trainer's names and its stacking of experts may differ from the published ones, as a checkpoint's may."""

    def __init__(self, factors: Mapping[str, Factors]) -> None:
        """The keys are the names of the updated weights, as the trainer's model has them."""
        saved = dict(factors)
        for name, each in factors.items():
            # A stack of experts is recognized by its `down_proj`, which an adapter may leave alone.
            if name.endswith("experts.gate_up_proj"):
                saved.setdefault(name.removesuffix("gate_up_proj") + "down_proj", _without_update(each))
        self._layout = AnyLayout(saved, LayoutConfig())

    def find(self, part: Part) -> FactorMatch | None:
        for candidate in part, _interleaved(part) or self._layout.locate(part):
            factors = self._layout.entries.get(self._layout.key(f"{candidate.module}.weight"))
            if isinstance(factors, Factors) and factors.rank:
                return FactorMatch(factors, candidate)
        return None


def _interleaved(part: Part) -> Part | None:
    """A network that asks for a stack of gates alone, as gpt-oss does, is trained with gate and up rows in turn."""
    experts, _, projection = part.module.rpartition(".")
    if part.index is None or projection not in ("gate_proj", "up_proj"):
        return None
    count, width, hidden = part.shape
    start, stop, _ = part.outputs.indices(width)
    rows = slice(2 * start + (0 if projection == "gate_proj" else 1), 2 * stop, 2)
    return Part(f"{experts}.gate_up_proj", (count, 2 * width, hidden), rows, part.inputs, part.index)


def _without_update(gate_up: Factors) -> Factors:
    """Returns factors of rank 0 for the `down_proj` that belongs to this `gate_up_proj`."""
    experts, outputs, hidden = gate_up.shape
    return Factors("", np.zeros((experts, 0, outputs // 2)), np.zeros((experts, hidden, 0)), 0)
