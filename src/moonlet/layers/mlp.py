"""The feed-forward half of a decoder block: a gated MLP, or several side by side."""

from collections.abc import Callable

from torch import Tensor

from moonlet.kernels.interface import Activation
from moonlet.kernels.situ import Situ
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


class GatedMLP:
    def __init__(self, load: Loader, hidden: int, width: int, activation: Activation | None = None) -> None:
        """The gate's activation is SiLU unless another is named."""
        self.activation = activation
        gate, up, down = gated_parts("", hidden, width, load.rank.share(width))
        self.empty = not gate.size[0]
        if self.empty:
            load.skip(gate, up, down)
        else:
            self.gate_up = self._load_gate_up(load, gate, up)
            self.down = Linear.fuse(load, down)

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        if not self.empty:
            self.down.add_to(residual, self._neurons(x))

    def _load_gate_up(self, load: Loader, gate: Part, up: Part) -> Linear:
        return Linear.gate_up(load, gate, up)

    def _neurons(self, x: Tensor) -> Tensor:
        return self.gate_up(x, self.activation)


class SituMLP(GatedMLP):
    """Its activation changes the up projection too, so it follows the product as an op of its own."""

    def __init__(self, load: Loader, hidden: int, width: int, situ: Situ) -> None:
        super().__init__(load, hidden, width)
        self.situ = situ

    def _load_gate_up(self, load: Loader, gate: Part, up: Part) -> Linear:
        return Linear.fuse(load, gate, up)

    def _neurons(self, x: Tensor) -> Tensor:
        return self.gate_up.ops.situ(self.gate_up(x), self.situ)


class Summed:
    def __init__(self, *branches: Callable[[Tensor, Tensor], None]) -> None:
        self.branches = branches

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        for branch in self.branches:
            branch(x, residual)
