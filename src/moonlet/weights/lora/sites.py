"""The places in a network where adapters apply. A layer gets one when it asks the loader for a weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.interface import Ops
from moonlet.kernels.low_rank import NO_ADAPTER, LowRankTable, Segment
from moonlet.kernels.transfer import upload
from moonlet.weights.lora.factors import FactorIndex, FactorMatch
from moonlet.weights.part import ALL, Part

# A layer and the embedding see every row of a step. The head sees only the rows whose logits are wanted.
SiteKind = Literal["layer", "embedding", "head"]


class AdapterSite:
    """One packed weight. Its stack has a list of parts for each matrix, whose outputs lie side by side."""

    def __init__(self, owner: "AdapterSites", stack: Sequence[Sequence[Part]], kind: SiteKind) -> None:
        self.stack = stack
        self.kind = kind
        self._owner = owner
        self._slots = owner.head_slots if kind == "head" else owner.row_slots
        parts = stack[0]
        shape = len(stack), sum(part.size[0] for part in parts), parts[0].size[1]
        modules = len(list(groupby(part.module for part in parts)))
        # Experts that are stacked here may each have a gate and an up projection of their own in an adapter.
        max_segments = len(parts) if parts[0].index is not None else modules
        self.table = LowRankTable(shape, owner.num_slots, max_segments, owner.dtype, owner.ops.device)

    @property
    def active(self) -> bool:
        return self._owner.active

    def add_to(self, out: Tensor, x: Tensor, rows: slice | int = ALL, **options: Any) -> None:
        """Adds the update of each row's adapter. `options` are those of `Backend.low_rank`.

        `rows` says which of the step's rows `x` has. An integer is a row whose adapter all of them share.
        """
        if self.active:
            slots = self._slots[rows].expand(len(x)) if isinstance(rows, int) else self._slots[rows][: len(x)]
            self._owner.ops.low_rank(x, self.table, slots, out, **options)

    def updates(self, x: Tensor, chosen: Tensor | None = None, first: int = 0) -> Tensor | None:
        """Returns the updates by themselves, for an op that must add them before its activation."""
        if not self.active:
            return None
        choices = () if chosen is None else (chosen.shape[1],)
        out = self._owner.ops.empty((len(x), *choices, self.table.outputs), torch.float32)
        self.add_to(out, x, accumulate=False, chosen=chosen, first=first)
        return out

    def pack(self, index: FactorIndex) -> list[Segment]:
        """Returns this site's share of an adapter, in the host's memory."""
        # A column has one part of every matrix. Neighbours that share their A, as stacked experts do, are one segment.
        columns = [[index.find(part) for part in parts] for parts in zip(*self.stack, strict=True)]
        widths = [part.size[0] for part in self.stack[0]]
        segments = []
        start = 0
        for sources, group in groupby(zip(columns, widths, strict=True), lambda each: _factors_of(each[0])):
            own_columns, own_widths = zip(*group, strict=True)
            if any(sources):
                segments.append(self._segment(own_columns, start, sum(own_widths)))
            start += sum(own_widths)
        return segments

    def _segment(self, columns: Sequence[Sequence[FactorMatch | None]], start: int, outputs: int) -> Segment:
        """Experts that have a lower rank than the others, or no update, are padded with zeros."""
        table = self.table
        max_rank = max(match.factors.rank for match in columns[0] if match)
        a = np.zeros((table.count, max_rank, table.inputs), np.float32)
        b = np.zeros((table.count, outputs, max_rank), np.float32)
        scales = np.zeros((table.count, max_rank), np.float32)
        for matrix, row in enumerate(zip(*columns, strict=True)):
            matches = list(filter(None, row))
            if matches:
                factors = matches[0].factors
                a[matrix, : factors.rank] = matches[0].sliced()[0]
                b[matrix, :, : factors.rank] = np.concatenate([match.sliced()[1] for match in matches])
                scales[matrix] = factors.scale
        return Segment.pack(torch.from_numpy(a), torch.from_numpy(b), torch.from_numpy(scales), start, table.dtype)


class AdapterSites:
    """All sites of one rank's network, and the slot of each row of the step that is running.

    The slots lie in fixed buffers, which a captured step reads anew at every replay.
    """

    def __init__(self, ops: Ops, num_slots: int, max_rows: int, dtype: torch.dtype) -> None:
        self.ops = ops
        self.num_slots = num_slots
        self.dtype = dtype
        self.sites: list[AdapterSite] = []
        self.row_slots = torch.full((max_rows,), NO_ADAPTER, dtype=torch.int32, device=ops.device)
        self.head_slots = self.row_slots.clone()
        # A draft model and a talker borrow the embedding and the head between steps, and get them without adapters.
        self.active = False
        self._without_site: dict[str, list[Part]] = {}

    @property
    def partly_covered(self) -> list[Part]:
        """The parts that a layer has packed without asking for a site. No adapter may update their weights."""
        return [part for parts in self._without_site.values() for part in parts]

    def note_packed(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self._without_site.setdefault(part.module, []).append(part)

    def add(self, stack: Sequence[Sequence[Part]], kind: SiteKind = "layer") -> AdapterSite:
        for part in stack[0]:
            if part in self._without_site.get(part.module, ()):
                self._without_site[part.module].remove(part)
        self.sites.append(AdapterSite(self, stack, kind))
        return self.sites[-1]

    @contextmanager
    def applying(self, row_slots: NDArray[np.int32], head_slots: NDArray[np.int32]) -> Iterator[None]:
        """Layers apply adapters in this block, and a step that is captured here goes on applying them."""
        for buffer, slots in (self.row_slots, row_slots), (self.head_slots, head_slots):
            if len(slots):
                buffer[: len(slots)].copy_(upload(slots, self.ops.device))
        self.active = True
        try:
            yield
        finally:
            self.active = False


def _factors_of(matches: Sequence[FactorMatch | None]) -> list[object]:
    return [match and match.factors for match in matches]
