"""Attention in which an indexer chooses the keys that each token sees. `kernels/index_cache.py` has the outline."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.index_cache import IndexCache
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.layers.attention import GQA
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.batch import ForwardBatch
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role

_GROUP_SIZES = [size for size in range(2, PAGE_SIZE + 1, 2) if PAGE_SIZE % size == 0]


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    hidden: int
    heads: int  # of queries. They share one key.
    width: int
    rotary_width: int
    group_size: int
    budget: int  # the most keys that a token sees, besides those of the unfinished group
    eps: float

    def __post_init__(self) -> None:
        if self.group_size not in _GROUP_SIZES:
            raise LoadError(f"config.json has the indexer group {self.group_size} tokens; moonlet runs {_GROUP_SIZES}.")
        if self.budget % self.group_size:
            raise LoadError(
                f"config.json gives the indexer a budget of {self.budget} tokens, which is no whole groups."
            )
        if self.rotary_width > self.width:
            raise LoadError(f"config.json has {self.rotary_width} values rotated in an indexer's head of {self.width}.")


class SparseAttention:
    """Every rank has the whole indexer, since all heads share its choice."""

    def __init__(self, load: Loader, config: IndexerConfig, attention: GQA) -> None:
        """`load` is at the indexer's names."""
        self.ops = load.ops
        self.config = config
        self.attention = attention
        # As in a router, a rounding error changes what is chosen.
        outputs = (config.heads + 1) * config.width
        self.project = Linear.load(load.with_role(Role.UNQUANTIZED), "index_qk_proj", outputs, config.hidden)
        self.q_norm = Norm.rms(load, "q_layernorm", config.width, config.eps, offset=1)
        self.k_gain = Norm.rms(load, "k_layernorm", config.width, config.eps, offset=1).weight
        self._index_sizes = config.group_size, config.width, config.rotary_width
        self.cache_spec = replace(attention.cache_spec, extra_width=IndexCache.token_width(*self._index_sizes))

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor) -> None:
        config = self.config
        keys_and_values, extras = cache
        index = IndexCache.within(extras, PAGE_SIZE, *self._index_sizes)
        heads = self.project(x).unflatten(1, (-1, config.width))
        self.ops.store_index_keys(index, heads[:, -1], batch.paging.slots, batch.cos_sin, self.k_gain, config.eps)
        if self.ops.warming_up or self._sees_all_keys(batch):
            self.attention(x, batch, keys_and_values, residual)
            if not self.ops.warming_up:  # A warm-up has to compile both ways.
                return

        index_queries = self.q_norm(heads[:, :-1])
        self.ops.rope(index_queries[:, :, : config.rotary_width], batch.cos_sin, adjacent=False)
        selection = self.ops.select_groups(index_queries, index, batch.paging, config.budget // config.group_size)
        q, gates = self.attention.store(x, batch, keys_and_values)
        attended = self.ops.sparse_attention(q, keys_and_values, selection, config.group_size, self.attention.scale)
        self.attention.add_output(attended, gates, residual)

    def _sees_all_keys(self, batch: ForwardBatch) -> bool:
        """Dense attention then reads a key once for many tokens, and on a CPU gives the same bits.

        A captured step cannot tell.
        """
        limit = self.config.budget + self.config.group_size
        return bool(batch.extents) and max(extent.keys for extent in batch.extents) < limit
