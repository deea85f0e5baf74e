"""Memory for weights, caches and activations, taken from the operating system directly."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_REGION = 256 * 2**20
_LEAST_KEPT_BYTES = 2**20
_TOO_MANY_BYTES_TO_KEEP = 16 * 2**20


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take up memory only once they are written."""
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


class BlockPool:
    """Uninitialized tensors whose memory is reused as soon as Python drops them."""

    def __init__(self, spares: int | None = None) -> None:
        """It keeps so many unused blocks of each size, or else all of them."""
        self._unused: defaultdict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=spares))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        unused = self._unused[size.bit_length()]
        block = unused.pop() if unused else _new_block(2 ** size.bit_length())
        lease = block[:size]
        weakref.finalize(lease, unused.append, block)
        return torch.frombuffer(lease, dtype=dtype).view(shape)


class Activations:
    """Like `torch.empty`, but with few page faults.

    The C library gives large blocks back to the system, so a long prompt's activations would be new memory in every
    layer. Faulting that in takes longer than the light ops that write it. So a few blocks are kept, and those that are
    too large to keep at least lie on huge pages.
    """

    def __init__(self) -> None:
        self._pool = BlockPool(spares=4)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_KEPT_BYTES:
            return torch.empty(shape, dtype=dtype)
        if size < _TOO_MANY_BYTES_TO_KEEP:
            return self._pool.empty(shape, dtype)
        return torch.frombuffer(_new_block(size), dtype=dtype).view(shape)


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


def _new_block(size: int) -> np.ndarray:
    """It starts on a cache line. From 4 MiB on, NumPy asks Linux for huge pages."""
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size]


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
