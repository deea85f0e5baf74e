"""The feed-forward half of a decoder block: one gated MLP, or a mixture of them."""

from collections.abc import Callable

import torch
from torch import Tensor

from moonlet.kernels.interface import Routing
from moonlet.layers.basic import Linear
from moonlet.weights.loader import ALL, Loader, Part

# The gate, up and down matrices of down(silu(gate x) * up x).
GatedParts = tuple[Part, Part, Part]


def gated_parts(prefix: str, hidden: int, width: int, share: slice = ALL) -> GatedParts:
    """A share of the width of an MLP that is stored under the usual three names."""
    return (
        Part(f"{prefix}gate_proj", (width, hidden), outputs=share),
        Part(f"{prefix}up_proj", (width, hidden), outputs=share),
        Part(f"{prefix}down_proj", (hidden, width), inputs=share),
    )


def named_experts(hidden: int, width: int) -> Callable[[int, slice], GatedParts]:
    """For experts that each have tensors of their own."""
    return lambda index, share: gated_parts(f"experts.{index}.", hidden, width, share)


class GatedMLP:
    def __init__(self, load: Loader, hidden: int, width: int) -> None:
        gate, up, down = gated_parts("", hidden, width, load.rank.share(width))
        self.empty = not gate.size[0]
        if self.empty:
            load.skip(gate, up, down)
        else:
            self.gate_up = Linear(load.ops, load.pack([gate, up], gated=True))
            self.down = Linear.fuse(load, down)

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        if not self.empty:
            self.down.add_to(residual, self.gate_up(x))


class MoE:
    """Routed experts. A rank holds a slice of every expert, or some of them whole."""

    def __init__(
        self,
        load: Loader,
        router: Part,
        width: int,
        expert: Callable[[int, slice], GatedParts],
        routing: Routing,
        bias: Tensor | None = None,
    ) -> None:
        """`expert` gives a share of the width of the numbered expert."""
        self.ops, self.routing, self.bias, self.count = load.ops, routing, bias, router.shape[0]
        # A rounding error in the router changes which experts run, so it keeps every bit.
        self.router = Linear.fuse(load.exact(), router)
        share = slice(0, width) if load.rank.expert_parallel else load.rank.share(width)
        self.own = load.rank.experts(self.count) if share.stop > share.start else range(0)
        others = () if load.estimating else (index for index in range(self.count) if index not in self.own)
        load.skip(*(part for index in others for part in expert(index, ALL)))
        if experts := [expert(index, share) for index in (self.own[:1] if load.estimating else self.own)]:
            load = load.used(routing.top_k / self.count)
            self.gate_up = load.pack(*([gate, up] for gate, up, _ in experts), gated=True, count=len(self.own))
            self.down = load.pack(*([down] for _, _, down in experts), count=len(self.own))

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        if self.own:
            logits = self.router(x, out=self.ops.empty((len(x), self.count), torch.float32))
            chosen, weights = self.ops.route(logits, self.routing, self.bias)
            self.ops.experts(x, self.gate_up, self.down, chosen, weights, residual, self.own.start)
