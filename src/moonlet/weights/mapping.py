"""Tensors whose memory is backed by a file, so that only the pages in use take RAM."""

import ctypes
import mmap
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_ROWS_PER_WRITE = 1024
_FAULT_STRIDE = 2**20


def file_backed_copy(tensor: Tensor) -> Tensor:
    """Copies a tensor into a file without a name, which nobody else can change, or into RAM if there is no room."""
    with suppress(OSError, ValueError), tempfile.TemporaryFile() as file:
        for rows in tensor.split(_ROWS_PER_WRITE):
            file.write(rows.contiguous().view(torch.uint8).numpy().data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape)
    return tensor.clone(memory_format=torch.contiguous_format)


class MappedFile:
    """A file's bytes, or the first `length` of them, mapped read-only. Replacing or deleting the file does no harm."""

    def __init__(self, path: Path, length: int = 0) -> None:
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # not every system has huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        # torch takes only buffers that claim to be writable, so it is given a ctypes view that keeps the mapping alive.
        address = np.frombuffer(self._mapping, np.uint8).ctypes.data
        view = (ctypes.c_uint8 * len(self._mapping)).from_address(address)
        vars(view)["owner"] = self._mapping
        self.data = torch.frombuffer(view, dtype=torch.uint8)

    def fault_in(self, start: int, size: int) -> None:
        """Touches a range before it is written to the file, because only pages that a mapping faults in are huge."""
        for offset in *range(start, start + size, _FAULT_STRIDE), start + size - 1:
            self._mapping[offset]
