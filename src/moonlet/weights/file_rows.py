"""Reads single rows of a matrix where the checkpoint's files have them.

Reads go through the page cache, which then keeps the rows that are used most for as long as memory is free. A mapping
would do the same, but a failed read there would end the process.
"""

import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.weights.sources.safetensors import FileTensor

RowNumbers = NDArray[np.int64]


class _OpenFile:
    """Deleting the file, or renaming another into its place, does no harm. Writing into it would."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._version = self._current_version()
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise EngineError(f"{self.path.name} was changed while the model reads its table from it; start again.")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class FileRows:
    def __init__(self, shards: Sequence[FileTensor]) -> None:
        """The shards have the matrix's rows in order, and agree in their type and width."""
        files = {path: _OpenFile(path) for path in {shard.path for shard in shards}}
        self._files = [files[shard.path] for shard in shards]
        self._dtype = shards[0].dtype
        self._row_bytes = shards[0].shape[1] * self._dtype.itemsize
        self._first_rows = np.cumsum([0, *(shard.shape[0] for shard in shards[:-1])])
        self._offsets = np.array([shard.offset for shard in shards])

    def shards_of(self, rows: RowNumbers) -> RowNumbers:
        return np.searchsorted(self._first_rows, rows, side="right") - 1

    def prefetch(self, rows: RowNumbers) -> None:
        """Has the system start all the reads at once, and does not wait for them."""
        if sys.platform == "linux":
            with suppress(OSError):  # It is only advice, and `read` reports what is really wrong.
                for file, offset in self._places(rows):
                    os.posix_fadvise(file.descriptor, offset, self._row_bytes, os.POSIX_FADV_WILLNEED)

    def read(self, rows: RowNumbers) -> Tensor:
        places = list(self._places(rows))
        try:
            data = bytearray().join([os.pread(file.descriptor, self._row_bytes, offset) for file, offset in places])
            for file in {file for file, _ in places}:
                file.check_unchanged()
        except OSError as error:
            raise EngineError(f"A row of the model's table could not be read from disk ({error.strerror}).") from None
        if len(data) < len(rows) * self._row_bytes:
            raise EngineError("A row of the model's table could not be read from disk (its file ends too soon).")
        return torch.frombuffer(data, dtype=self._dtype).view(len(rows), -1)

    def _places(self, rows: RowNumbers) -> Iterator[tuple[_OpenFile, int]]:
        shards = self.shards_of(rows)
        offsets = self._offsets[shards] + (rows - self._first_rows[shards]) * self._row_bytes
        return zip([self._files[shard] for shard in shards.tolist()], offsets.tolist(), strict=True)
