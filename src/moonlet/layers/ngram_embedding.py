"""An embedding of the n-grams that end at each token, which is added to the residual's streams before one layer.

The table stays on disk. Its rows follow from the token ids alone, so their reads start before the first layer.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.cache.spec import HiddenStateSpec, StateSpec
from moonlet.common.errors import EngineError, LoadError
from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.recurrent import MAX_TAPS
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import Download, upload
from moonlet.layers.basic import Projections
from moonlet.layers.batch import ForwardBatch
from moonlet.layers.hyper_connections import HyperConnections
from moonlet.weights.disk_table import find_table
from moonlet.weights.loader import Loader, Part, WeightInfo
from moonlet.weights.policy import Role
from moonlet.weights.source import FileSource

Integers = NDArray[np.int64]

_DUMMY_MULTIPLIER = 2**44 + 7  # Its multiples stand in for the stored ones.


@dataclass(frozen=True, kw_only=True)
class NgramConfig:
    longest: int  # The n-grams have from 2 tokens up to this many.
    heads_per_length: int
    rows_per_head: int  # roughly. The checkpoint has the exact numbers.
    width: int  # of all heads together
    taps: int  # of the convolution. They are `longest` tokens apart.
    boundary: int  # No n-gram reaches back past this token, which also stands for those before the start.

    def __post_init__(self) -> None:
        if self.longest < 2 or self.width % self.heads:
            raise LoadError(f"config.json has n-gram embeddings of {self.width} values in {self.heads} heads.")
        if not 2 <= self.span <= MAX_TAPS:
            raise LoadError(f"config.json has a convolution over {self.span} n-grams; moonlet runs 2 to {MAX_TAPS}.")

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    @property
    def span(self) -> int:
        """How many tokens the convolution reaches over."""
        return (self.taps - 1) * self.longest + 1


class NgramHash(NamedTuple):
    """The heads of the 2-grams come first. Each head has rows of its own in the table."""

    multipliers: Integers  # for the token itself, the one before it, and so on
    sizes: Integers  # of each head
    offsets: Integers
    boundary: int

    def rows(self, ids: Integers) -> Integers:
        """Turns `[tokens, longest]` ids, each token's own first, into `[tokens, heads]` rows of the table."""
        earlier = ids[:, 1:]
        is_cut_off = np.logical_or.accumulate(earlier == self.boundary, axis=1)
        ids = np.concatenate((ids[:, :1], np.where(is_cut_off, self.boundary, earlier)), axis=1)
        hashes = np.bitwise_xor.accumulate(ids * self.multipliers, axis=1)[:, 1:]
        rows: Integers = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % self.sizes + self.offsets
        return rows


class NgramLookup:
    """Finds each token's rows of the table. A step calls `prefetch`, and later `read`.

    Token ids lie in the pages of the cache, where chunks, prefix hits and drafts treat them as they do keys. They are
    read from there, since the host does not know the newest ones when steps overlap.
    """

    cache_spec = HiddenStateSpec(1)  # float32 holds any id exactly.

    def __init__(self, load: Loader, config: NgramConfig) -> None:
        self.ops = load.ops
        self.config = config
        self._failures = load.read_failures
        module = f"{load.prefix}ngram_embedding"
        stored = find_table(load.source, module, config.width // config.heads, config.heads * config.rows_per_head)
        load.report(WeightInfo(0, 0, 0, load.placement, table_bytes=stored.nbytes))
        self.hash = _load_hash(load, config)
        if load.surveying:
            return
        sizes, offsets = self.hash.sizes, self.hash.offsets
        if sizes.min() < 1 or offsets.min() < 0 or (sizes > stored.num_rows - offsets).any():
            raise LoadError(f"{module} has {stored.num_rows:,} rows, and the checkpoint's heads do not fit in them.")
        self.table = stored.open()
        self._rows = self._row_of_head = np.zeros(0, np.int64)

    def prefetch(self, batch: ForwardBatch, cache: Any) -> None:
        ids = self.ops.empty((len(batch.tokens), self.config.longest), torch.int32)
        self.ops.host(partial(self._store_and_gather_ids, batch.tokens, batch.paging, cache.states, ids))
        self.ops.pause(self._start_reads, ids)

    def read(self, num_tokens: int) -> Tensor:
        out = self.ops.empty((num_tokens, self.config.width))
        self.ops.pause(self._finish_reads, out)
        return out

    def _store_and_gather_ids(self, tokens: Tensor, paging: Paging, stored_ids: Tensor, out: Tensor) -> None:
        stored_ids[paging.slots, 0] = tokens.float()
        rows = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
        sequences = torch.searchsorted(paging.query_starts[:-1], rows, right=True) - 1
        places = paging.lengths[:, None] - 1 - torch.arange(out.shape[1], device=tokens.device)
        pages = paging.page_table[sequences[:, None], places.clamp(min=0) // PAGE_SIZE]
        ids = stored_ids[pages * PAGE_SIZE + places % PAGE_SIZE, 0]
        out.copy_(ids.where(places >= 0, self.config.boundary))

    def _start_reads(self, ids: Tensor) -> None:
        [on_host] = Download(ids).tensors()
        rows = self.hash.rows(on_host.numpy().astype(np.int64))
        self._rows, self._row_of_head = np.unique(rows.ravel(), return_inverse=True)
        self.table.prefetch(self._rows)

    def _finish_reads(self, out: Tensor) -> None:
        try:
            embeddings = self.table.read(self._rows).numpy()[self._row_of_head]
        except EngineError as error:
            self._failures.report(error)
            out.zero_()
        else:
            out.copy_(upload(embeddings.reshape(out.shape), out.device))


class NgramEmbedding:
    """Every rank has all its weights, and reads the rows itself."""

    def __init__(self, load: Loader, config: NgramConfig, streams: HyperConnections) -> None:
        self.ops = load.ops
        self.lookup = NgramLookup(load.at("ple_embedding"), config)
        projection_load = load.with_role(Role.SENSITIVE)
        keys = Part("key_proj", (streams.row_width, config.width))
        value = Part("value_proj", (streams.hidden, config.width))
        self._project = Projections((projection_load, [keys]), (projection_load, [value]))
        self._key_norm = streams.norm(load, "norm_key")
        self._query_norm = streams.norm(load, "norm_query")
        self._conv_norm = streams.norm(load, "norm_conv")

        # With zeros between its taps, the dilated convolution is a plain one.
        taps = load.tensor("conv1d.weight", streams.row_width, 1, config.taps)[:, 0].T
        self._conv_weight = taps.new_zeros((config.span, streams.row_width))
        self._conv_weight[:: config.longest] = taps
        history_shape = config.span - 1, streams.row_width
        self.cache_spec = StateSpec(shapes=(history_shape,), input_width=streams.row_width, advance=self._convolve)

    def __call__(self, rows: Tensor, batch: ForwardBatch, cache: Any) -> None:
        """Adds to the rows in place. `lookup.prefetch` must have been called for this step."""
        keys, value = self._project(self.lookup.read(len(rows)))
        gated = self.ops.gate_by_match(self._query_norm(rows), self._key_norm(keys), value).flatten(1)
        convolved = cache.advance(self._conv_norm(gated).flatten(1), batch)
        self.ops.host(lambda: rows.add_(gated).add_(convolved))

    def _convolve(self, inputs: Tensor, states: tuple[Tensor, ...], batch: StateBatch) -> Tensor:
        return self.ops.causal_conv(inputs, self._conv_weight, states[0], batch)


def _load_hash(load: Loader, config: NgramConfig) -> NgramHash:
    """The constants have up to 45 bits, so they must never pass through float32."""
    dummies = {
        "layer_multipliers": (2 * np.arange(config.longest) + 1) * _DUMMY_MULTIPLIER,
        "ngram_heads_vocab_sizes": np.full(config.heads, config.rows_per_head),
        "ngram_heads_offsets": np.arange(config.heads) * config.rows_per_head,
    }

    def constants(name: str) -> Integers:
        if not isinstance(load.source, FileSource):
            return dummies[name]
        stored = load.source.tensor(load.prefix + name, dummies[name].shape, [torch.int64])
        return dummies[name] if load.surveying else stored.read().numpy().copy()

    multipliers, sizes, offsets = map(constants, dummies)
    return NgramHash(multipliers, sizes, offsets, config.boundary)
