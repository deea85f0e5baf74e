"""How a token's residual is kept, and how a branch reads from it and writes to it.

Most models keep one vector, which each branch reads through a norm and adds its result to. That is `PreNorm`. A family
with more in a row gives the decoder a `Residual` of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from torch import Tensor

from moonlet.distributed.rank import Peers
from moonlet.kernels.interface import Ops
from moonlet.layers.basic import Norm
from moonlet.weights.loader import Loader

# It takes `[rows, hidden]`, and adds its result to its second argument. Among ranks, each adds only its own part.
Branch = Callable[[Tensor, Tensor], None]


class ResidualConnection(Protocol):
    def __call__(self, branch: Branch, rows: Tensor, sums: Tensor | None, /) -> None:
        """Runs a branch on float32 `[rows, row_width]`, which change in place. It may be part of a captured step.

        If there are `sums`, which are `[rows, hidden]`, the branch must add to those, and `sum_branch` must follow.
        They hold zeros, or else what the connection before has left to be added to the first `hidden` columns of the
        rows. The decoder adds that itself before anyone else reads the rows.
        """


class FinalNorm(Protocol):
    def __call__(self, rows: Tensor, out: Tensor | None = None, /) -> Tensor:
        """Turns `[rows, row_width]` into the `[rows, hidden]` that the head takes."""


class Residual(Protocol):
    """A row enters the first layer with the token's embedding in its first `hidden` columns, and the rest undefined."""

    @property
    def row_width(self) -> int: ...

    @property
    def needs_whole_branches(self) -> bool:
        """If so, a branch cannot add straight to the rows, and the connections get `sums` even on a single rank."""

    @property
    def final_names(self) -> tuple[str, ...]:
        """How the names of the tensors that `final_norm` loads start."""

    def connections(self, load: Loader, layer: int) -> tuple[ResidualConnection, ResidualConnection]:
        """Builds those around the mixer and around the MLP, from a loader at the numbered block's names."""

    def final_norm(self, body: Loader) -> FinalNorm: ...


def sum_branch(ops: Ops, peers: Peers | None, sums: Tensor) -> None:
    """Only the branch is summed over ranks, so that the residual is never rounded on the way."""
    if peers:
        ops.host(partial(peers.sum, sums, compressible=True))


class NormedConnection:
    def __init__(self, load: Loader, before: Norm, after: Norm | None = None) -> None:
        self.ops = load.ops
        self.peers = load.rank.peers
        self.before = before
        self.after = after

    def __call__(self, branch: Branch, rows: Tensor, sums: Tensor | None) -> None:
        if sums is None:
            branch(self.before(rows), rows)
            return
        branch(self.ops.add_norm(rows, sums, self.before.weight, self.before.eps), sums)
        sum_branch(self.ops, self.peers, sums)
        if self.after:
            self.after(sums, out=sums)


class PreNorm:
    final_names = ("norm.",)

    def __init__(self, hidden: int, eps: float, norm_offset: float, post_norms: bool) -> None:
        self.row_width = hidden
        self.needs_whole_branches = post_norms
        self._norm = partial(Norm.rms, width=hidden, eps=eps, offset=norm_offset)

    def connections(self, load: Loader, layer: int) -> tuple[ResidualConnection, ResidualConnection]:
        def connection(*names: str) -> ResidualConnection:
            return NormedConnection(load, *(self._norm(load, f"{name}_layernorm") for name in names))

        if self.needs_whole_branches:
            return connection("input", "post_attention"), connection("pre_feedforward", "post_feedforward")
        return connection("input"), connection("post_attention")

    def final_norm(self, body: Loader) -> FinalNorm:
        return self._norm(body, "norm")
