"""Watches what a network multiplies its weights by. No family has code for this.

Every layer gets its weights from the `Loader` and hands them to `ops.linear` or `ops.experts`. So a loader that notes
what it has packed, and a backend that notes what meets it, see all the products of any decoder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from moonlet.calibration.hessians import DenseInputs, RoutedInputs
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.interface import Ops
from moonlet.weights.loader import Loader, Part, Stack
from moonlet.weights.policy import FormatChoice, Role


@dataclass(frozen=True)
class Product:
    """A weight that int4 would round, with the inputs that it has met."""

    stack: list[list[Part]]  # where each of its matrices is stored
    format: WeightFormat  # what it is to be rounded to
    gated: bool
    inputs: DenseInputs | RoutedInputs | None  # int8 has too little error to be worth calibrating


class ObservingOps:
    """Stands in for a backend, and passes every call on to it."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.products: dict[int, Product] = {}  # by the `id` of the backend's weight
        self._weights: list[object] = []  # An `id` is unique only while its object lives.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def watch(self, weight: object, product: Product) -> None:
        self._weights.append(weight)
        self.products[id(weight)] = product

    def linear(self, x: Tensor, weight: Any, *arguments: Any, **options: Any) -> Tensor:
        product = self.products.get(id(weight))
        if product and isinstance(product.inputs, DenseInputs):
            product.inputs.add(x.flatten(0, -2))
        return self._ops.linear(x, weight, *arguments, **options)

    def experts(
        self, x: Tensor, gate_up: Any, down: Any, chosen: Tensor, weights: Tensor, *arguments: Any, **options: Any
    ) -> None:
        neurons = torch.zeros((*chosen.shape, down.inputs))
        self._ops.experts(x, gate_up, down, chosen, weights, *arguments, **options, neurons=neurons)
        for weight, rows in (gate_up, x), (down, neurons):
            product = self.products.get(id(weight))
            if product and isinstance(product.inputs, RoutedInputs):
                product.inputs.add(rows, chosen, weights)


@dataclass(frozen=True)
class ObservingLoader(Loader):
    """Its policy is int4's, so that the network is built as for int4. But it loads the weights without rounding."""

    observer: ObservingOps = field(kw_only=True)

    def choose_format(self, stack: Stack) -> FormatChoice:
        unrounded = replace(self, policy=replace(self.policy, quantization=None))
        return Loader.choose_format(unrounded, stack)

    def pack_together(self, stacks: Sequence[Stack], gated: Sequence[bool], count: int) -> list[Any]:
        weights = super().pack_together(stacks, gated, count)
        for stack, is_gated, weight in zip(stacks, gated, weights, strict=True):
            choice = super().choose_format(stack)
            located = [[self.locate(part) for part in matrix] for matrix in stack]
            if choice.quantizes and self._can_be_stored(located):
                kind = RoutedInputs if self.role is Role.EXPERT else DenseInputs
                inputs = kind() if choice.format.bits < 8 else None
                self.observer.watch(weight, Product(located, choice.format, is_gated, inputs))
        return weights

    def _can_be_stored(self, stack: Stack) -> bool:
        """A file holds whole rows. MLA has a matrix for each head, which it also needs transposed."""
        has_whole_rows = all(part.size[1] == part.shape[-1] and not part.transposed for part in stack[0])
        return has_whole_rows and (len(stack) == 1 or self.role is Role.EXPERT)
