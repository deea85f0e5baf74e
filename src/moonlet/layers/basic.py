"""Linear layers and norms."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Norm:
    ops: Ops
    weight: Tensor
    bias: Tensor | None
    eps: float

    @classmethod
    def rms(cls, load: Loader, module: str, width: int, eps: float) -> "Norm":
        return cls(load.ops, load.tensor(f"{module}.weight", width), None, eps)

    @classmethod
    def layer(cls, load: Loader, module: str, width: int, eps: float) -> "Norm":
        return cls(load.ops, load.tensor(f"{module}.weight", width), load.tensor(f"{module}.bias", width), eps)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.weight, self.bias, self.eps, out)
