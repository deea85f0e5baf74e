"""The feed-forward half of a decoder block: one gated MLP, or a mixture of them."""

from collections.abc import Sequence

from torch import Tensor

from moonlet.kernels.interface import Routing
from moonlet.layers.basic import Linear
from moonlet.weights.loader import Loader, Part

# The gate, up and down matrices of down(silu(gate x) * up x).
GatedParts = tuple[Part, Part, Part]


def gated_parts(load: Loader, prefix: str, hidden: int, width: int) -> GatedParts:
    """This rank's share of an MLP that is stored under the usual three names."""
    share = load.rank.share(width)
    return (
        Part(f"{prefix}gate_proj", (width, hidden), rows=share),
        Part(f"{prefix}up_proj", (width, hidden), rows=share),
        Part(f"{prefix}down_proj", (hidden, width), inputs=share),
    )


class GatedMlp:
    def __init__(self, load: Loader, hidden: int, width: int) -> None:
        gate, up, down = gated_parts(load, "", hidden, width)
        self.gate_up = Linear(load.ops, load.pack([gate, up], gated=True))
        self.down = Linear.fuse(load, down)

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        self.down.add_to(residual, self.gate_up(x))


class Mixture:
    """Routed experts. Every rank holds a slice of every expert."""

    def __init__(
        self, load: Loader, router: Part, experts: Sequence[GatedParts], routing: Routing, bias: Tensor | None = None
    ) -> None:
        self.ops, self.routing, self.bias = load.ops, routing, bias
        # A rounding error in the router changes which experts run, so it keeps every bit.
        self.router = Linear.fuse(load.exact(), router)
        self.gate_up = load.pack(*([gate, up] for gate, up, _ in experts), gated=True)
        self.down = load.pack(*([down] for _, _, down in experts))

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        chosen, weights = self.ops.route(self.router(x), self.routing, self.bias)
        self.ops.experts(x, self.gate_up, self.down, chosen, weights, residual)
