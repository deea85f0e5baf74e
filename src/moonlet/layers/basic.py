"""Linear layers and norms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.interface import Activation, Ops
from moonlet.weights.loader import Loader, Part
from moonlet.weights.lora.sites import AdapterSite


@dataclass(frozen=True)
class Linear:
    """With a `site`, each row also gets the update of its own LoRA adapter."""

    ops: Ops
    weight: Any
    bias: Tensor | None = None
    site: AdapterSite | None = None
    gated: bool = False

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
        return cls(load.ops, load.pack(parts), torch.cat(biases) if bias and not repeated else None, load.site(parts))

    @classmethod
    def gate_up(cls, load: Loader, gate: Part, up: Part) -> "Linear":
        """Its outputs are the activated gate's times the up projection's."""
        return cls(load.ops, load.pack([gate, up], gated=True), site=load.site([gate, up]), gated=True)

    def __call__(self, x: Tensor, activation: Activation | None = None, out: Tensor | None = None) -> Tensor:
        if self.site and (activation or self.gated):
            return self.ops.linear(x, self.weight, self.bias, activation, out=out, addend=self.site.updates(x))
        out = self.ops.linear(x, self.weight, self.bias, activation, out=out)
        if self.site:
            self.site.add_to(out, x)
        return out

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self.ops.linear(x, self.weight, self.bias, scale=scale, out=residual, accumulate=True)
        if self.site:
            self.site.add_to(residual, x, scale=scale)


class HeadLinear:
    """A matrix for each head, for rows of `[tokens, heads, width]`."""

    def __init__(self, load: Loader, parts: Iterable[Part]) -> None:
        stack = [[part] for part in parts]
        self.ops = load.ops
        self.weight = load.pack(*stack)
        self.site = load.site(*stack)

    def __call__(self, x: Tensor, rows: slice | int, out: Tensor | None = None, first: int = 0) -> Tensor:
        """`rows` says which of the step's rows these are, as `AdapterSite.add_to` takes it."""
        out = self.ops.linear(x, self.weight, out=out, first=first)
        if self.site:
            self.site.add_to(out, x, rows, first=first)
        return out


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
