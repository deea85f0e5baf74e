"""The holder of all tensors that outlive a step. The cache manager decides what their page numbers mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.cache.spec import HiddenStateSpec, PagedSpec
from moonlet.kernels.interface import PAGE_SIZE, Ops, Paged
from moonlet.kernels.transfer import Download, upload

_WORD_BYTES = 8


@dataclass(frozen=True)
class HiddenStateCache:
    states: Tensor  # float32 [slots, hidden]

    @property
    def page_views(self) -> list[Tensor]:
        return [self.states.view(-1, PAGE_SIZE * self.states.shape[1])]


class StateCache:
    """All that is kept under one set of page numbers, which is all that a prefix hit brings.

    On a GPU its copies are queued in order with the steps, and the host does not wait for them.
    """

    def __init__(self, ops: Ops, num_pages: int) -> None:
        self.platform = ops.platform
        self.spare_page = num_pages  # The rows that pad a batch write and read here.
        self.page_bytes = 0
        self.layout = ""  # It describes the bytes of a page.
        self._ops = ops
        self._views: list[Tensor] = []
        self._plain_views: list[Tensor] = []  # Any bytes may be left in these.
        self._snapshot_words: list[Tensor] = []

    def allocate(self, specs: Sequence[PagedSpec | HiddenStateSpec]) -> list[Any]:
        """Returns a new cache for each spec, with undefined contents."""
        return [self._new_cache(spec) for spec in specs]

    def reserve_snapshots(self, state_bytes: int, num_pages: int) -> int:
        """Lets that many pages hold a snapshot of `state_bytes`, and returns the size that it has there.

        Snapshots lie in the caches that have been allocated so far. A draft model's come later and stay out of it,
        because it may write to a page after its sequence has lost it.
        """
        views = list(self._plain_views)
        missing_bytes = -(-state_bytes // num_pages) - sum(view[0].nbytes for view in views)
        if missing_bytes > 0:
            views.append(self._ops.empty((self.spare_page + 1, -(-missing_bytes // _WORD_BYTES)), torch.int64))
            self._add_view(views[-1])
        self._snapshot_words = [view.view(torch.int64) for view in views]
        self.layout += f"{state_bytes} in {num_pages}"
        return num_pages * sum(view[0].nbytes for view in views)

    def write_snapshot(self, pages: Sequence[int], data: Tensor) -> None:
        index = upload(pages, self._ops.device)
        for words, part in self._snapshot_parts(len(pages), data):
            words.index_copy_(0, index, part)

    def read_snapshot(self, pages: Sequence[int], out: Tensor) -> None:
        index = upload(pages, self._ops.device)
        for words, part in self._snapshot_parts(len(pages), out):
            torch.index_select(words, 0, index, out=part)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        source_index = upload(sources, self._ops.device)
        target_index = upload(targets, self._ops.device)
        for words in self._words():
            words[target_index] = words[source_index]

    def read_pages(self, pages: Sequence[int]) -> Download:
        """Returns their bytes as `[pages, page_bytes]`."""
        index = upload(pages, self._ops.device)
        columns = [words[index].flatten(1) for words in self._words()]
        return Download(torch.cat(columns, 1).view(torch.uint8))

    def write_pages(self, pages: Sequence[int], data: NDArray[np.uint8]) -> None:
        index = upload(pages, self._ops.device)
        rows = upload(data.view(np.int64), self._ops.device)
        all_words = self._words()
        widths = [math.prod(words.shape[1:]) for words in all_words]
        for words, columns in zip(all_words, rows.split(widths, 1), strict=True):
            words[index] = columns.unflatten(1, words.shape[1:])

    def _add_view(self, view: Tensor) -> None:
        self._views.append(view)
        self.page_bytes += view[0].nbytes
        self.layout += f"{view.dtype}{list(view.shape[1:])}"

    def _snapshot_parts(self, num_pages: int, data: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns each tensor of the cache with the part of a snapshot that it holds, as `[pages, ...]`."""
        parts = data.view(torch.int64).split([num_pages * words[0].numel() for words in self._snapshot_words])
        pairs = zip(self._snapshot_words, parts, strict=True)
        return [(words, part.view(num_pages, *words.shape[1:])) for words, part in pairs]

    def _words(self) -> list[Tensor]:
        """Indexing copies one element at a time, so the elements are made as wide as they can be."""
        return [view.view(torch.int64) for view in self._views]

    def _new_cache(self, spec: PagedSpec | HiddenStateSpec) -> Any:
        num_pages = self.spare_page + 1
        cache: Paged
        if isinstance(spec, HiddenStateSpec):
            cache = HiddenStateCache(self._ops.empty((num_pages * PAGE_SIZE, spec.width), torch.float32))
        else:
            cache = self._ops.new_cache(spec, num_pages)
        self._add_views(cache.page_views)
        if isinstance(spec, HiddenStateSpec) or not spec.extra_width:
            return cache
        extras = self._ops.empty((num_pages, PAGE_SIZE * spec.extra_width), self._extras_dtype())
        self._add_views([extras])
        return cache, extras

    def _add_views(self, views: Sequence[Tensor]) -> None:
        for view in views:
            self._add_view(view)
            # Kernels count on the scales of an integer cache being finite, even those of unused slots.
            if view.dtype == views[0].dtype:
                self._plain_views.append(view)

    def _extras_dtype(self) -> torch.dtype:
        if self._ops.cache_dtype.itemsize > 1:
            return self._ops.cache_dtype
        return torch.bfloat16 if self._ops.dtype == torch.bfloat16 else torch.float16
