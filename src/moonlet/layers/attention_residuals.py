"""Kimi-K3's attention residuals, in which a branch reads a learned blend of what earlier blocks of layers added.

A row holds the running sum of the current block, and then each finished block. The embedding is the first of those.
"""

from functools import partial

from torch import Tensor

from moonlet.layers.residual import Branch, FinalNorm, ResidualConnection, sum_branch
from moonlet.weights.loader import Loader


class AttentionResiduals:
    needs_whole_branches = False
    final_names = ("norm.", "output_attn_res_")

    def __init__(self, hidden: int, layers: int, block_size: int, eps: float) -> None:
        self.hidden = hidden
        self.block_size = block_size
        self.eps = eps
        self.max_parts = self._parts_after(layers)
        self.row_width = self.max_parts * hidden

    def connections(self, load: Loader, layer: int) -> tuple[ResidualConnection, ResidualConnection]:
        """The first mixer of a block still reads the running sum of the block before."""
        parts_before = self._parts_after(layer)
        parts = self._parts_after(layer + 1)
        for_mixer = _Blend(load, self, parts_before, "self_attention_res", "input_layernorm")
        for_mlp = _Blend(load, self, parts, "mlp_res", "post_attention_layernorm")
        return _BlendedConnection(load, for_mixer, parts > parts_before), _BlendedConnection(load, for_mlp, False)

    def final_norm(self, body: Loader) -> FinalNorm:
        return _Blend(body, self, self.max_parts, "output_attn_res", "norm")

    def _parts_after(self, layers: int) -> int:
        """Returns how many parts of a row are in use after this many layers."""
        return 1 + -(-layers // self.block_size)


class _Blend:
    """The blend of a row's first parts, and the norm that follows it."""

    def __init__(self, load: Loader, residuals: AttentionResiduals, num_parts: int, blend: str, norm: str) -> None:
        self.ops = load.ops
        self.hidden = residuals.hidden
        self.eps = residuals.eps
        self.num_parts = num_parts
        # A part's score is the projection of its norm, so the projection and the norm's gain make one vector.
        gain = load.tensor(f"{blend}_norm.weight", self.hidden)
        self.query = load.tensor(f"{blend}_proj.weight", 1, self.hidden)[0] * gain
        self.weight = load.tensor(f"{norm}.weight", self.hidden)

    def __call__(self, rows: Tensor, out: Tensor | None = None, *, sums: Tensor | None = None) -> Tensor:
        parts = rows.unflatten(1, (-1, self.hidden))[:, : self.num_parts]
        normed = self.ops.blend_norm(parts, sums, self.query, self.weight, self.eps)
        if out is None:
            return normed
        self.ops.host(partial(Tensor.copy_, out, normed))
        return out


class _BlendedConnection:
    def __init__(self, load: Loader, blend: _Blend, starts_block: bool) -> None:
        self.ops = load.ops
        self.peers = load.rank.peers
        self.blend = blend
        self.starts_block = starts_block

    def __call__(self, branch: Branch, rows: Tensor, sums: Tensor | None) -> None:
        x = self.blend(rows, sums=sums)
        parts = rows.unflatten(1, (-1, self.blend.hidden))
        running_sum = parts[:, 0]
        if self.starts_block:
            self.ops.host(partial(_finish_block, running_sum, parts[:, self.blend.num_parts]))
        if sums is None:
            branch(x, running_sum)
        else:
            branch(x, sums)
            sum_branch(self.ops, self.peers, sums)


def _finish_block(running_sum: Tensor, finished: Tensor) -> None:
    finished.copy_(running_sum)
    running_sum.zero_()
