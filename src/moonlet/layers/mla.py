"""Multi-head latent attention (MLA). Only a token's latent and its one rotary key are cached."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import Heads, Paging
from moonlet.layers.basic import HeadLinear, Linear, Norm, Projections
from moonlet.layers.batch import Extent, ForwardBatch
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role

_INNER_EPS = 1e-6  # of the two norms inside, whatever `rms_norm_eps` says

# Expanding keys costs each head about as much as 170 absorbed queries save, at the published sizes.
# Below a context of 512, attention is under a tenth of a prompt's arithmetic either way.
EXPAND_FROM_QUERIES = 256
EXPAND_FROM_KEYS = 512


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    hidden: int
    heads: int
    q_lora_rank: int | None
    kv_lora_rank: int  # of the latent
    qk_nope_dim: int  # the width of a head's query and key without their rotary part
    qk_rope_dim: int
    v_head_dim: int
    scale: float
    output_gate: bool = False  # the heads' outputs are multiplied by a sigmoid of the layer's input


class MLA:
    """Two forms of the same sum. The absorbed one takes queries into the latent's space and reads the
    cache as it is, which suits decoding. The expanded one rebuilds each head's keys and values, and
    needs under a third of the arithmetic for each pair of tokens, which suits long prompts.
    """

    def __init__(self, load: Loader, config: MLAConfig, inputs: int | None = None) -> None:
        self.ops = load.ops
        self.config = c = config
        inputs = inputs or config.hidden
        self.cache_spec = PagedSpec(1, c.kv_lora_rank + c.qk_rope_dim, c.kv_lora_rank, latent=True)

        query_rows = load.rank.heads(c.heads, c.qk_nope_dim + c.qk_rope_dim)
        query_width = c.heads * (c.qk_nope_dim + c.qk_rope_dim)
        self.widen_query: tuple[Norm, Linear] | None = None
        if c.q_lora_rank:
            query = Part("q_a_proj", (c.q_lora_rank, inputs))
            norm = Norm.rms(load, "q_a_layernorm", c.q_lora_rank, _INNER_EPS)
            widen = Linear.fuse(load, Part("q_b_proj", (query_width, c.q_lora_rank), outputs=query_rows))
            self.widen_query = norm, widen
        else:
            query = Part("q_proj", (query_width, inputs), outputs=query_rows)
        latent = Part("kv_a_proj_with_mqa", (c.kv_lora_rank + c.qk_rope_dim, inputs))
        self.project = Projections((load, [query]), (load, [latent]))
        self.latent_gain = load.tensor("kv_a_layernorm.weight", c.kv_lora_rank)

        # Each head has this many outputs of `kv_b_proj`, which make its key and then its value.
        head_width = c.qk_nope_dim + c.v_head_dim

        def head_rows(head: int, start: int, stop: int, transposed: bool = False) -> Part:
            rows = slice(head * head_width + start, head * head_width + stop)
            return Part("kv_b_proj", (c.heads * head_width, c.kv_lora_rank), outputs=rows, transposed=transposed)

        # The two forms round this matrix along different axes, and agree only if it is rounded finely.
        fine = load.with_role(Role.SENSITIVE)
        heads = range(c.heads)[load.rank.heads(c.heads)]
        self.absorb = HeadLinear(fine, (head_rows(head, 0, c.qk_nope_dim, transposed=True) for head in heads))
        self.values = HeadLinear(fine, (head_rows(head, c.qk_nope_dim, head_width) for head in heads))
        prefill_only = fine.as_duplicate().with_read_share(0)
        self.keys = HeadLinear(prefill_only, (head_rows(head, 0, c.qk_nope_dim) for head in heads))
        value_columns = load.rank.heads(c.heads, c.v_head_dim)
        self.project_gate = None
        if c.output_gate:
            gate = Part("g_proj", (c.heads * c.v_head_dim, inputs), outputs=value_columns)
            self.project_gate = Linear.fuse(load, gate)
        self.output = Linear.fuse(load, Part("o_proj", (c.hidden, c.heads * c.v_head_dim), inputs=value_columns))

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Any, residual: Tensor) -> None:
        c = self.config
        ops = self.ops
        q, latent = self.project(x)
        if self.widen_query:
            norm, widen = self.widen_query
            q = widen(norm(q))
        q = q.unflatten(1, (-1, c.qk_nope_dim + c.qk_rope_dim))
        heads = Heads(latent[:, None], k_gain=self.latent_gain, eps=_INNER_EPS)
        ops.store(cache, heads, batch.paging.slots, batch.cos_sin, adjacent=True)

        out = ops.empty((*q.shape[:2], c.v_head_dim))
        for sequences, tokens, expanded in self._pieces(batch):
            operands = q[tokens], batch.cos_sin[tokens], cache, batch.paging.of(sequences, tokens), out[tokens]
            if expanded:
                self._expanded(*operands, batch.extents[sequences.start])
            else:
                self._absorbed(*operands, tokens)
        if self.project_gate:
            out = ops.gate(out, self.project_gate(x).unflatten(1, (-1, c.v_head_dim)), "sigmoid")
        self.output.add_to(residual, out.flatten(1))

    def _pieces(self, batch: ForwardBatch) -> list[tuple[slice, slice, bool]]:
        """Cuts the batch into runs of sequences for the absorbed form, and single ones for the expanded form.

        Each piece has its sequences, its rows, and whether it is expanded.
        """
        if not batch.extents or self.ops.invariant:
            return [(slice(None), slice(None), False)]

        def own_piece(index: int) -> int | None:
            start, stop, keys = batch.extents[index]
            return index if stop - start >= EXPAND_FROM_QUERIES and keys >= EXPAND_FROM_KEYS else None

        pieces = []
        for alone, group in groupby(range(len(batch.extents)), own_piece):
            run = list(group)
            tokens = slice(batch.extents[run[0]].start, batch.extents[run[-1]].stop)
            pieces.append((slice(run[0], run[-1] + 1), tokens, alone is not None))
        return pieces

    def _absorbed(self, q: Tensor, cos_sin: Tensor, cache: Any, paging: Paging, out: Tensor, rows: slice) -> None:
        c = self.config
        ops = self.ops
        query = ops.empty((*q.shape[:2], c.kv_lora_rank + c.qk_rope_dim))
        self.absorb(q[..., : c.qk_nope_dim], rows, out=query[..., : c.kv_lora_rank])
        ops.rope(q[..., c.qk_nope_dim :], cos_sin, adjacent=True, out=query[..., c.kv_lora_rank :])
        self.values(ops.paged_attention(query, cache, paging, c.scale), rows, out=out)

    def _expanded(self, q: Tensor, cos_sin: Tensor, cache: Any, paging: Paging, out: Tensor, extent: Extent) -> None:
        """It expands as many heads at a time as the backend has room for."""
        c = self.config
        ops = self.ops
        length = extent.keys
        ops.rope(q[..., c.qk_nope_dim :], cos_sin, adjacent=True)
        cached = ops.cached_keys(cache, paging.page_table[0], length)
        latent, rotary_key = cached.split([c.kv_lora_rank, c.qk_rope_dim], dim=2)
        begins = paging.lengths.new_zeros(len(q))
        head_bytes = length * (c.qk_nope_dim + c.qk_rope_dim + c.v_head_dim) * ops.dtype.itemsize
        group_size = max(1, ops.scratch_bytes // head_bytes)
        for first in range(0, q.shape[1], group_size):
            queries = q[:, first : first + group_size]
            latents = latent.expand(-1, queries.shape[1], -1)
            k = ops.empty((length, *queries.shape[1:]))
            self.keys(latents, extent.start, out=k[..., : c.qk_nope_dim], first=first)
            k[..., c.qk_nope_dim :] = rotary_key
            v = self.values(latents, extent.start, first=first)
            out[:, first : first + group_size] = ops.attention(queries, k, v, begins, paging.lengths, c.scale)
