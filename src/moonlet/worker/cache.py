"""The holder of all tensors that outlive a step. The cache manager decides what their page numbers mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.cache.spec import CacheSpec, HiddenStateSpec
from moonlet.kernels.interface import PAGE_SIZE, Ops
from moonlet.kernels.transfer import Download, upload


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

    def allocate(self, specs: Sequence[CacheSpec]) -> list[Any]:
        """Returns a new cache for each spec, with undefined contents."""
        caches = [self._new_cache(spec) for spec in specs]
        for cache in caches:
            for view in cache.page_views:
                self._views.append(view)
                self.page_bytes += view[0].nbytes
                self.layout += f"{view.dtype}{list(view.shape[1:])}"
        return caches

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

    def _words(self) -> list[Tensor]:
        """Indexing copies one element at a time, so the elements are made as wide as they can be."""
        return [view.view(torch.int64) for view in self._views]

    def _new_cache(self, spec: CacheSpec) -> Any:
        num_pages = self.spare_page + 1
        if isinstance(spec, HiddenStateSpec):
            return HiddenStateCache(self._ops.empty((num_pages * PAGE_SIZE, spec.width), torch.float32))
        return self._ops.new_cache(spec, num_pages)
