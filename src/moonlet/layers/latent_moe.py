"""Routed experts that work in a narrower space than the residual's, as Kimi-K3's do."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.moe import MoE
from moonlet.layers.residual import sum_branch
from moonlet.weights.loader import Loader, Part


class LatentMoE:
    """up(norm(the experts' weighted sum of down(x))), where the router reads x itself.

    The norm needs the whole sum, so the ranks add up their experts' results first. Each then takes its share of the
    normed sum through `up`. All of them have `down` whole, since gathering its outputs would be one more collective.
    """

    def __init__(self, load: Loader, experts: MoE, hidden: int, latent: int, eps: float) -> None:
        self.ops = load.ops
        self.rank = load.rank
        self.experts = experts
        # Quantizing tools leave the two projections alone, though their configs do not say so.
        load = replace(load, source=load.source.unquantized())
        self.down = Linear.load(load, "routed_expert_down_proj", latent, hidden)
        self.norm = Norm.rms(load, "routed_expert_norm", latent, eps)
        self.share = load.rank.share(latent)
        up = Part("routed_expert_up_proj", (hidden, latent), inputs=self.share)
        self.up = Linear.fuse(load, up) if up.size[1] else None
        if not self.up:
            load.skip(up)

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        latent = self.down(x)
        sums = self.ops.empty(latent.shape, torch.float32)
        self.ops.host(partial(Tensor.zero_, sums))
        self.experts(x, sums, latent)
        if self.rank.engines:  # Here `x` has the rows of all engines.
            self.ops.host(partial(self.rank.engines.sum, sums))
        sum_branch(self.ops, self.rank.peers, sums)
        if self.up:
            self.up.add_to(residual, self.norm(sums)[:, self.share])
