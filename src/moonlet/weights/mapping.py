"""Memory that is backed by a file, and that nothing done to the file can change.

A plain mapping shows whatever is written to its file later, and ends the process with SIGBUS if the file is cut short.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_WATCH_SECONDS = 0.25
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


def sparsely_read(tensor: Tensor) -> Tensor:
    """A copy in a file without a name, so that only the pages that are read take memory. Without room, in memory."""
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryFile() as file:
        for rows in tensor.split(1024):
            file.write(rows.contiguous().view(torch.uint8).numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapped, dtype=tensor.dtype).view(tensor.shape)
    return tensor.clone(memory_format=torch.contiguous_format)


class MappedFile:
    """A file's bytes, or the first `length`, read-only. Renaming or deleting the file does them no harm."""

    def __init__(self, path: Path, length: int = 0) -> None:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, self._descriptor)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            mapped.madvise(mmap.MADV_HUGEPAGE)
        # torch takes only buffers that claim to be writable.
        view = (ctypes.c_uint8 * len(mapped)).from_address(np.frombuffer(mapped, np.uint8).ctypes.data)
        self._mapped = vars(view)["owner"] = mapped
        self.data = torch.frombuffer(view, dtype=torch.uint8)

    def fault_in(self, start: int, size: int) -> None:
        """Bytes that are first read through the mapping get huge pages, and those first written to the file do not."""
        for at in *range(start, start + size, 2**20), start + size - 1:
            self._mapped[at]

    def guard(self) -> None:
        """Makes whoever opens the file for writing wait, until the bytes have moved into this process's own memory.

        That takes a lease, which Linux grants to the file's owner, on a local disk.
        """
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the usual SIGIO would end the process
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                watched = weakref.ref(self._mapped), self._descriptor, self.data.data_ptr()
                threading.Thread(target=_watch, args=watched, name="moonlet-lease", daemon=True).start()


def _watch(alive: "weakref.ref[mmap.mmap]", descriptor: int, address: int) -> None:
    while (mapped := alive()) is not None:
        if fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            _privatize(address, len(mapped))
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return
        del mapped
        time.sleep(_WATCH_SECONDS)


def _privatize(address: int, length: int) -> None:
    """Swaps in a copy at the same address, in one step, since kernels are reading there."""
    libc, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t(length)
    libc.mmap.restype = pointer
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
    if copy != pointer(-1).value:
        libc.madvise(pointer(copy), size, mmap.MADV_HUGEPAGE)
        ctypes.memmove(copy, address, length)
        libc.mremap(pointer(copy), size, size, _MREMAP_TO_ADDRESS, pointer(address))
