"""A mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moonlet.kernels.interface import ClampedSwiglu, Routing, SwigluVariant
from moonlet.layers.basic import Linear
from moonlet.layers.experts.beside_gpu import BesideGpu
from moonlet.layers.experts.in_memory import Experts, InMemory, swiglu_on
from moonlet.layers.experts.on_disk import OnDisk
from moonlet.layers.mlp import GatedParts, Summed, gated_parts
from moonlet.weights.loader import ALL, Loader, Part, Stack
from moonlet.weights.policy import ON_DISK, Role


def named_experts(hidden: int, width: int, prefix: str = "experts.{}.") -> Callable[[int, slice], GatedParts]:
    """Names the parts of experts that each have tensors of their own."""
    return lambda index, share: gated_parts(prefix.format(index), hidden, width, share)


def stacked_experts(hidden: int, width: int, count: int, gate_up: str, down: str) -> Callable[[int, slice], GatedParts]:
    """Names the parts of experts that are stacked in two tensors. The first has each one's gate, then its up rows."""

    def expert(index: int, share: slice) -> GatedParts:
        shape = count, 2 * width, hidden
        start, stop, _ = share.indices(width)
        return (
            Part(gate_up, shape, outputs=slice(start, stop), index=index),
            Part(gate_up, shape, outputs=slice(width + start, width + stop), index=index),
            Part(down, (count, hidden, width), inputs=share, index=index),
        )

    return expert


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
        *,
        router_bias: bool = False,
        swiglu: SwigluVariant | None = None,
    ) -> None:
        """`expert` gives a share of the width of the numbered expert. `swiglu` has the biases of all experts, whole.

        `bias` sways only the choice of experts, while a `router_bias` is a part of the logits.
        """
        self.ops = load.ops
        self.routing = routing
        self.bias = bias
        self.count = router.shape[0]
        self.router = Linear.fuse(load.with_role(Role.ROUTER), router, bias=router_bias)
        share = slice(0, width) if load.rank.expert_parallel else load.rank.share(width)
        self.own = load.rank.experts(self.count) if share.stop > share.start else range(0)
        others = () if load.estimating else (index for index in range(self.count) if index not in self.own)
        load.skip(*(part for index in others for part in expert(index, ALL)))
        loaded = self.own[:1] if load.estimating else self.own  # an estimate multiplies the first expert's size
        experts = [expert(index, share) for index in loaded]
        self._layer = load.layer or 0
        self._routing_log = load.routing_log if self.count > 1 else None  # One expert alone is a shared expert.
        if self._routing_log:
            self._routing_log.add_layer(load.ops, self._layer, self.count, routing.top_k)
        if experts:
            own_swiglu = _share_of(swiglu, self.own, share) if isinstance(swiglu, ClampedSwiglu) else swiglu
            self.experts = _placed(load, experts, self.own, routing.top_k / self.count, own_swiglu)
            self.gate_up_site = load.site(*(parts[:2] for parts in experts))
            self.down_site = load.site(*(parts[2:] for parts in experts))
            if isinstance(self.experts, OnDisk) and load.layer is not None:
                self.experts.read_ahead(load.layer, self._choose)

    def beside(self, shared: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
        """Adds a shared expert. If the routed ones are on the CPU, a GPU computes it in the meantime."""
        if self.own and isinstance(self.experts, BesideGpu):
            self.experts.shared = shared
            return self
        return Summed(shared, self)

    def __call__(self, x: Tensor, residual: Tensor, latent: Tensor | None = None) -> None:
        """If there is a `latent`, the experts take that, and only the router reads `x`."""
        if not (self.own or self._routing_log):
            return
        chosen, weights = self._choose(x)
        if self._routing_log:
            self._routing_log.note(self.ops, self._layer, chosen)
        if self.own and latent is not None and isinstance(self.experts, OnDisk):
            self.experts.note_router_input(x)
        if self.own:
            self._add_experts(x if latent is None else latent, chosen, weights, residual)

    def _add_experts(self, x: Tensor, chosen: Tensor, weights: Tensor, residual: Tensor) -> None:
        addend = self.gate_up_site.updates(x, chosen, self.own.start) if self.gate_up_site else None
        if addend is None or self.down_site is None:
            self.experts(x, chosen, weights, residual)
            return
        neurons = self.ops.empty((*chosen.shape, self.down_site.table.inputs))
        self.experts(x, chosen, weights, residual, addend, neurons)
        self.down_site.add_to(residual, neurons, chosen=chosen, weights=weights, first=self.own.start)

    def _choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.router(x, out=self.ops.empty((len(x), self.count), torch.float32))
        return self.ops.route(logits, self.routing, self.bias)


def _share_of(swiglu: ClampedSwiglu, own: range, share: slice) -> ClampedSwiglu:
    """Where ranks split the width their results are summed, so only the first adds the last bias."""
    experts = slice(own.start, own.stop)
    gate_up_bias = swiglu.gate_up_bias[experts].unflatten(1, (2, -1))[:, :, share].flatten(1)
    down_bias = swiglu.down_bias[experts]
    if share.start:
        down_bias = torch.zeros_like(down_bias)
    return swiglu._replace(gate_up_bias=gate_up_bias.contiguous(), down_bias=down_bias.contiguous())


def _placed(
    home: Loader, experts: Sequence[GatedParts], own: range, share: float, swiglu: SwigluVariant | None
) -> Experts:
    """Loads experts that are each chosen by a `share` of the tokens. A shared expert is never offloaded."""
    load = home.with_role(Role.EXPERT).with_read_share(share).in_layer(home.layer if share < 1 else None)
    stacks: list[Stack] = [[parts[:2] for parts in experts], [parts[2:] for parts in experts]]
    gated = True, False
    swiglu = swiglu_on(load.ops, swiglu)
    placed: Experts
    if load.placement == ON_DISK:
        placed = OnDisk(load.ops, load.expert_cache, load.leave_on_disk(stacks, gated, len(own)), own, swiglu)
    else:
        gate_up, down = load.pack_together(stacks, gated, len(own))
        placed = InMemory(load.ops, gate_up, down, own, swiglu)
    if load.ops is home.ops:
        return placed
    return BesideGpu(home.ops, load.expert_cache, placed, sum(load.spec_of(stack).nbytes for stack in stacks), share)
