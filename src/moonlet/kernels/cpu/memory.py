"""Memory for weights and caches, taken from the operating system directly."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_REGION = 256 * 2**20
_NUMPY_HUGE_BYTES = 4 * 2**20  # From this size on, NumPy asks Linux for huge pages.


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take up memory only once they are written."""
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def uninitialized(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, but a large tensor lies on huge pages.

    The C library gives large blocks back to the system, so a long prompt's activations are new memory in every layer.
    Faulting that in 4 KB at a time takes longer than the light ops that write it.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _NUMPY_HUGE_BYTES:
        return torch.empty(shape, dtype=dtype)
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return torch.frombuffer(block[start : start + size], dtype=dtype).view(shape)


class Arena:
    """Zeroed bytes, packed side by side on huge pages.

    Decoding streams through every weight once per token, and on 4 KB pages it would spend much of
    that time on address translation.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        if size > len(self._free):
            region = _map(max(size, _REGION) + _HUGE_PAGE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(region, dtype=torch.uint8)
            self._free = whole[-whole.data_ptr() % _HUGE_PAGE :]
        taken = self._free[:size]
        self._free = self._free[size + -size % 64 :]
        taken.zero_()  # so that all threads take the page faults, and not one while the others wait for it
        return taken.view(shape)


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
