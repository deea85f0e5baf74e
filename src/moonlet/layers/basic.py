"""Linear layers and norms."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.interface import Activation, Ops
from moonlet.weights.loader import Loader, Part


@dataclass(frozen=True)
class Linear:
    ops: Ops
    weight: Any
    bias: Tensor | None = None

    @classmethod
    def load(cls, load: Loader, module: str, *shape: int, bias: bool = False) -> "Linear":
        """`shape` is as stored: outputs first."""
        return cls.fuse(load, Part(module, shape), bias=bias)

    @classmethod
    def fuse(cls, load: Loader, *parts: Part, bias: bool = False) -> "Linear":
        """Several projections of one input as a single product, their outputs side by side."""
        stored = {part.module: part.shape[0] for part in parts if bias}
        whole = {module: load.tensor(f"{module}.bias", size) for module, size in stored.items()}
        biases = [whole[part.module][part.outputs] for part in parts if bias]
        # Where ranks split the inputs their results are summed, and the bias must count once.
        repeated = load.rank.tp_rank > 0 and parts[0].inputs != slice(None)
        return cls(load.ops, load.pack(parts), torch.cat(biases) if bias and not repeated else None)

    def __call__(self, x: Tensor, activation: Activation | None = None, out: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias, activation, out=out)

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self.ops.linear(x, self.weight, self.bias, scale=scale, out=residual, accumulate=True)


class Projections:
    """Several projections of one input. Neighbours of one role and one format are a single product."""

    def __init__(self, *projections: tuple[Loader, Sequence[Part]], bias: bool = False) -> None:
        self.products: list[tuple[Linear, list[int]]] = []
        for _, neighbours in groupby(projections, lambda each: (each[0].role, each[0].spec_of([each[1]]).format)):
            loads, parts = zip(*neighbours, strict=True)
            linear = Linear.fuse(loads[0], *(part for some in parts for part in some), bias=bias)
            self.products.append((linear, [sum(part.size[0] for part in some) for some in parts]))

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [piece for linear, widths in self.products for piece in linear(x).split(widths, dim=1)]


@dataclass(frozen=True)
class Norm:
    ops: Ops
    weight: Tensor
    bias: Tensor | None
    eps: float

    @classmethod
    def rms(cls, load: Loader, module: str, width: int, eps: float, offset: float = 0.0) -> "Norm":
        """Some models store a gain as its distance from an `offset` of one."""
        weight = load.tensor(f"{module}.weight", width)
        return cls(load.ops, weight + offset if offset else weight, None, eps)

    @classmethod
    def layer(cls, load: Loader, module: str, width: int, eps: float) -> "Norm":
        return cls(load.ops, load.tensor(f"{module}.weight", width), load.tensor(f"{module}.bias", width), eps)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.weight, self.bias, self.eps, out)
