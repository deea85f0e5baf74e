"""What the layers know about a step. `worker/batch.py` builds it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.interface import Paging
from moonlet.kernels.state_batch import StateBatch


class Extent(NamedTuple):
    """The rows [start, stop) of one sequence, and how many keys the last of them sees."""

    start: int
    stop: int
    keys: int


@dataclass(frozen=True)
class ForwardBatch:
    """A row is one token of the step. The rows of a sequence are consecutive."""

    tokens: Tensor  # int32 [rows]. Only a decoder's first stage has the true ones.
    positions: Tensor  # [rows, axes]
    cos_sin: Tensor  # [rows, rotary width]
    paging: Paging
    # Zeros [rows, hidden]. A tensor-parallel rank adds its part of a branch here, and the ranks then sum it.
    partial_sums: Tensor | None
    # The hidden states that enter these layers are copied to `aux_hidden_states`, which is [rows, layers, hidden].
    # The number after the last layer stands for the decoder's output.
    captured_layers: Sequence[int]
    aux_hidden_states: Tensor
    # [media rows, n, hidden]. Part i is added to those rows after layer i. Without `media_rows`, it has every row.
    deepstack: Tensor | None = None
    # Layers with a window have page tables of their own. If there are such, this has the paging of each layer.
    layer_pagings: Sequence[Paging] = ()
    # These two are for `RecurrentCache`.
    states: StateBatch | None = None
    tentative_rows: Tensor | None = None  # int32, padded with -1

    # A replayed step has none of the rest, because they change between replays.
    extents: Sequence[Extent] = ()
    output_rows: Tensor | None = None  # If given, only these rows need their final states.
    media_rows: Tensor | None = None  # The rows that an encoder has filled.
    key_ends: Tensor | None = None  # [rows]. Where each row's keys end, if some rows see later ones.

    def with_bidirectional_media(self) -> "ForwardBatch":
        """Lets each media row see its whole run of media rows. The scheduler never ends a chunk inside such a run."""
        if self.media_rows is None:
            return self
        lengths = self.paging.lengths
        is_media = torch.zeros_like(lengths, dtype=torch.bool).index_fill_(0, self.media_rows, True)
        sees_next = is_media & is_media.roll(-1)
        sees_next.index_fill_(0, self.paging.query_starts[1:].long() - 1, False)  # A run ends with its sequence.
        rows = torch.arange(len(lengths), device=lengths.device)
        last_seen = rows.masked_fill(sees_next, len(rows)).flip(0).cummin(0).values.flip(0)
        return replace(self, key_ends=lengths[last_seen])

    def of_layer(self, index: int) -> "ForwardBatch":
        """Returns the batch for one of this rank's layers, which are counted from 0."""
        return replace(self, paging=self.layer_pagings[index]) if self.layer_pagings else self
