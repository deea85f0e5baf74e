"""Where data-parallel attention meets the MLPs, which are spread over the ranks of all engines."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from moonlet.kernels.interface import Ops


class Across(Protocol):
    """The group that has one rank of each engine."""

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor: ...

    def sum(self, tensor: Tensor) -> None: ...


class Exchange:
    """A rank takes every engine's rows through its part of an MLP, and each engine adds up the parts of its own."""

    def __init__(self, ops: Ops, across: Across, engines: int, max_rows: int) -> None:
        """An MLP is given up to `max_rows` at a time, which bounds its working memory."""
        self._ops = ops
        self._across = across
        self._engines = engines
        self._max_rows = max_rows
        # The rows of each engine in this step. It is None if all have as many as this one, as they do in a graph.
        self.rows: Sequence[int] | None = None

    def __call__(self, mlp: Callable[[Tensor, Tensor], None], x: Tensor, residual: Tensor) -> None:
        """A graph holds all of it. A CPU's recording pauses for it, and so suits any number of the others' rows."""
        if self._ops.platform.gpu_kernels:
            self._ops.host(partial(self._exchange, mlp, x, residual))
        else:
            self._ops.pause(partial(self._exchange, mlp), x, residual)

    def sum(self, tensor: Tensor) -> None:
        self._across.sum(tensor)

    def _exchange(self, mlp: Callable[[Tensor, Tensor], None], x: Tensor, residual: Tensor) -> None:
        own = [len(x)] * self._engines
        rows = self.rows or own
        gathered = self._across.all_to_all(x.repeat(self._engines, 1), own, rows)
        out = torch.zeros_like(gathered)
        for piece in zip(gathered.split(self._max_rows), out.split(self._max_rows), strict=True):
            mlp(*piece)

        def add_parts() -> None:
            parts = self._across.all_to_all(out, rows, own).view(self._engines, *x.shape)
            residual.add_(parts.sum(0, dtype=torch.float32))

        self._ops.host(add_parts)
