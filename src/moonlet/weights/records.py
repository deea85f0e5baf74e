"""Reads a store's records past the page cache, which would hold a second copy and push other things out of memory."""

import fcntl
import os
import sys
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import EngineError
from moonlet.kernels.matrix import MatrixSpec

PAGE = 4096  # a direct read's offset, length and address must be multiples of this

Bytes = NDArray[np.uint8]


class DirectFile:
    """A store that is open for direct reads. Replacing or deleting the file does no harm."""

    def __init__(self, path: Path, published_path: Path) -> None:
        """The two paths differ while the store is being written."""
        self.descriptor = os.open(path, os.O_RDONLY)
        self._published_path = published_path
        weakref.finalize(self, os.close, self.descriptor)
        with suppress(OSError):  # not every file system allows direct reads
            if sys.platform == "darwin":
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)
            else:
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def drop_from_page_cache(self, start: int) -> None:
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, start, 0, os.POSIX_FADV_DONTNEED)

    def delete(self) -> None:
        """Makes the next start write the store again, unless another has replaced it already."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self.descriptor), self._published_path.stat()):
                self._published_path.unlink()


@dataclass(frozen=True)
class Records:
    """The records of one entry of a store, such as the experts of one layer."""

    file: DirectFile
    specs: Sequence[MatrixSpec]  # the matrices in each record
    start: int
    stride: int
    checksums: Sequence[int]
    _checked_at: dict[int, int] = field(default_factory=dict)  # the file's ctime when each record was found intact

    def read(self, number: int, out: Bytes) -> None:
        """May be called from any thread. A record is checked when first read, and again if the file has changed."""
        try:
            count = os.preadv(self.file.descriptor, [out.data], self.start + number * self.stride)
            ctime = os.fstat(self.file.descriptor).st_ctime_ns
        except OSError as error:
            raise EngineError(f"An expert could not be read from disk ({error.strerror}).") from None
        needs_check = self._checked_at.get(number) != ctime
        if count < self.stride or (needs_check and checksum(out) != self.checksums[number]):
            self.file.delete()
            raise EngineError("An expert on disk is damaged. The next start writes the packed weights again.")
        self._checked_at[number] = ctime


def checksum(record: Bytes) -> int:
    """Returns the CRC-32 of the pages' sums. A CRC of every byte would take three times as long as reading them."""
    page_sums = record.view(np.uint64).reshape(-1, PAGE // 8).sum(1)
    return zlib.crc32(page_sums.data)
