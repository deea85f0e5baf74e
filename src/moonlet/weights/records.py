"""Reads a store's records past the page cache, which would hold a second copy and push out what else is in memory."""

import contextlib
import fcntl
import os
import sys
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import EngineError
from moonlet.kernels.matrix import MatrixSpec

PAGE = 4096  # a direct read's offset, length and address are multiples of this

Bytes = NDArray[np.uint8]


class DirectFile:
    """Renaming or deleting the file does it no harm. `home` is where the next start would find it."""

    def __init__(self, path: Path, home: Path) -> None:
        self.descriptor, self._home = os.open(path, os.O_RDONLY), home
        weakref.finalize(self, os.close, self.descriptor)
        with contextlib.suppress(OSError):  # not every file system allows it
            if sys.platform == "darwin":
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)
            else:
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def forget(self, start: int) -> None:
        """Let what was written from there on leave the page cache."""
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, start, 0, os.POSIX_FADV_DONTNEED)

    def condemn(self) -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self.descriptor), self._home.stat()):
                self._home.unlink()


@dataclass(frozen=True)
class Records:
    file: DirectFile
    specs: Sequence[MatrixSpec]  # of the matrices in each
    start: int
    stride: int
    checksums: Sequence[int]
    _checked: dict[int, int] = field(default_factory=dict)  # the file's time of change when each was found sound

    def read(self, number: int, out: Bytes) -> None:
        """From any thread. A record is checked when it is first read, and again if the file has changed."""
        try:
            count = os.preadv(self.file.descriptor, [out.data], self.start + number * self.stride)
            changed = os.fstat(self.file.descriptor).st_ctime_ns
        except OSError as error:
            raise EngineError(f"An expert could not be read from disk ({error.strerror}).") from None
        if count < self.stride or (self._checked.get(number) != changed and checksum(out) != self.checksums[number]):
            self.file.condemn()
            raise EngineError("An expert on disk is damaged. The next start writes the packed weights again.")
        self._checked[number] = changed


def checksum(record: Bytes) -> int:
    """The CRC-32 of the sum of each page. That of all bytes would take three times as long as reading them."""
    return zlib.crc32(record.view(np.uint64).reshape(-1, PAGE // 8).sum(1).data)
