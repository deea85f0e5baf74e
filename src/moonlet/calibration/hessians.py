"""Collects the inputs of a weight, and makes of them the Hessian that its rounding goes by.

A Hessian is the sum of x x^T over the inputs x. Taken as it is, it fits the calibration text too closely: rounding
would move error into directions that this text happens not to use. So it is shrunk towards simpler estimates.
"""

from functools import cached_property

import torch
from torch import Tensor

MIN_TOKENS = 64  # A matrix that fewer tokens have reached keeps plain rounding.

# These were chosen by the error of one of Granite's layers on another kind of text, and their optimum is flat. The two
# shares are the least that a simpler estimate gets, because no amount of one text tells about the others.
_DIAGONAL_SHARE = 0.1
_LAYER_SHARE = 0.3
_DAMPING = 0.2  # of the diagonal's median. Its mean may be that of a few huge inputs.

_BLOCK = 256


class DenseInputs:
    """Those of a matrix that every token meets."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._num_tokens = 0

    def add(self, rows: Tensor) -> None:
        total = _outer_products(rows)
        self._sum = total if self._sum is None else self._sum.add_(total)
        self._num_tokens += len(rows)

    def hessian(self, index: int = 0) -> Tensor | None:
        """Returns None if the inputs tell too little."""
        if self._sum is None or self._num_tokens < MIN_TOKENS:
            return None
        return _regularized(self._sum, self._num_tokens)


class RoutedInputs:
    """Those of a stack of experts. The rows are kept, since they are far smaller than a Hessian for every expert."""

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, rows: Tensor, chosen: Tensor, weights: Tensor) -> None:
        """`rows` are `[tokens, inputs]` if all of a token's choices get the same, or else `[tokens, top_k, inputs]`."""
        self._steps.append((rows.to(torch.bfloat16, copy=True), chosen.clone(), weights.clone()))

    def hessian(self, index: int) -> Tensor | None:
        """Returns None if too few tokens have chosen this expert. Each counts by the weight that it gave the expert."""
        own_rows = []
        own_weights = []
        for rows, chosen, weights in self._steps:
            tokens, places = torch.where(chosen == index)
            own_rows.append(rows[tokens] if rows.ndim == 2 else rows[tokens, places])
            own_weights.append(weights[tokens, places])
        num_tokens = sum(map(len, own_rows))
        if num_tokens < MIN_TOKENS:
            return None
        own = _outer_products(torch.cat(own_rows), torch.cat(own_weights))
        if self._steps[0][0].ndim == 3:  # Each expert's neurons are its own, so the others' tell nothing about them.
            return _regularized(own, num_tokens)
        share = _share(_LAYER_SHARE, num_tokens, len(own))
        mixed = _normalized(own).lerp_(self._of_all_tokens, share)
        return _regularized(mixed, sum(len(rows) for rows, _, _ in self._steps))

    @cached_property
    def _of_all_tokens(self) -> Tensor:
        first, *others = (rows for rows, _, _ in self._steps)
        return _normalized(sum(map(_outer_products, others), _outer_products(first)))


def _outer_products(rows: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Returns the lower triangle of the sum of x x^T, with each x times its weight.

    Each x is also divided by the root of its length, so that a few large ones do not decide alone.
    """
    rows = rows.float()
    rows = rows * (weights * rows.norm(dim=1).clamp(min=1e-20).rsqrt())[:, None]
    total = rows.new_zeros((rows.shape[1], rows.shape[1]))
    for start in range(0, len(total), _BLOCK):
        stop = start + _BLOCK
        total[start:stop, :stop] = rows[:, start:stop].T @ rows[:, :stop]
    return total.tril_()


def _normalized(triangle: Tensor) -> Tensor:
    return triangle / triangle.diagonal().mean().clamp(min=1e-30)


def _share(least: float, num_tokens: int, inputs: int) -> float:
    """The simpler estimate counts for more where there are few tokens for the number of inputs."""
    return (least * num_tokens + inputs) / (num_tokens + inputs)


def _regularized(triangle: Tensor, num_tokens: int) -> Tensor:
    """Returns the whole matrix, which is positive definite even if some inputs were always zero."""
    triangle = _normalized(triangle)
    diagonal = triangle.diagonal()
    hessian = (triangle + triangle.T).mul_(1 - _share(_DIAGONAL_SHARE, num_tokens, len(triangle)))
    hessian.diagonal().copy_(diagonal + _DAMPING * diagonal.median().clamp(min=1e-6))
    return hessian
