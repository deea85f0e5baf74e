"""A rank's cache as pages of plain bytes, whatever its tensors hold and wherever they are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moonlet.kernels.transfer import Download, upload
from moonlet.worker.tiers.tier import Bytes


class CachePages:
    """On a GPU the copies are queued in order with the steps, and the host does not wait for them."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        self._words: list[Tensor] = []
        self.device, self.page_bytes, self.layout = views[0].device, 0, ""
        self.add(views)

    def add(self, views: Sequence[Tensor]) -> None:
        """More that is kept under the same page numbers, as `Backend.page_views` gives it."""
        self._words += (view.view(torch.int64) for view in views)  # indexing copies one element at a time
        self.page_bytes += sum(view[0].nbytes for view in views)
        self.layout += "".join(f"{view.dtype}{list(view.shape[1:])}" for view in views)

    def read_pages(self, pages: Sequence[int]) -> Download:
        """`[pages, page_bytes]`"""
        index = upload(pages, self.device)
        return Download(torch.cat([words[index].flatten(1) for words in self._words], 1).view(torch.uint8))

    def write_pages(self, pages: Sequence[int], data: Bytes) -> None:
        index, rows = (upload(each, self.device) for each in (pages, data.view("int64")))
        widths = [math.prod(words.shape[1:]) for words in self._words]
        for words, columns in zip(self._words, rows.split(widths, 1), strict=True):
            words[index] = columns.unflatten(1, words.shape[1:])
