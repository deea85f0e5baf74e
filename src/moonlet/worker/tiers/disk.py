"""Pages in a folder, which several processes may share and anyone may delete at any time.

pages-UID/NAME.page   the page's bytes, then the CRC-32 of its name and those. Its time of change is its stamp
pages-UID/used        the bytes of all pages. Whoever adds or evicts pages holds this file's lock
pages-UID/partial     the page that is being written
"""

import errno
import fcntl
import logging
import math
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from moonlet.common.errors import LoadError
from moonlet.worker.tiers.tier import TRIMMED, Bytes, Label, PageTier

log = logging.getLogger(__name__)

_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_SPARE_DISK = 2 * 2**30  # a cache must not be what fills the disk
_UNKNOWN = 2**62  # bytes in use. That is over any size, so the next write counts them


class DiskTier(PageTier):
    name = "disk"
    overhead = 4

    def __init__(self, folder: str, size: int) -> None:
        super().__init__(size)
        self._folder = Path(folder).expanduser().absolute() / f"pages-{os.geteuid()}"
        try:
            self._make_folder()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise LoadError(f"Cannot use --prefix-cache-dir {folder}: {error.strerror}.") from None

    def read(self, label: Label, out: Bytes) -> bool:
        path = self._path(label.name)
        try:
            with path.open("rb") as file:
                whole = os.fstat(file.fileno()).st_uid == os.geteuid() and file.readinto(out.data) == len(out)
                sound = whole and file.read(self.overhead + 1) == _checksum(label.name, out)
        except OSError as error:
            if error.errno != errno.EIO:  # nothing says that the page is at fault
                return False
            sound = False
        if sound:
            self.touch(label)
        else:
            log.warning(f"{path} is damaged, and is computed again.")
            with suppress(OSError):
                path.unlink()
        return sound

    def touch(self, label: Label) -> bool:
        with suppress(OSError):
            os.utime(self._path(label.name), ns=(label.stamp, label.stamp))
            return True
        return False

    def _exclusively(self, change: Callable[[], None]) -> None:
        try:
            self._make_folder()
            with self._lock, open(self._folder / "used", "r+b", buffering=0, opener=_private) as count:
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(count, fcntl.LOCK_EX)
                self._used = int.from_bytes(count.read(8)) or _UNKNOWN
                os.pwrite(count.fileno(), _UNKNOWN.to_bytes(8), 0)  # it stays so if this process is killed
                try:
                    change()
                finally:
                    os.pwrite(count.fileno(), max(0, self._used).to_bytes(8), 0)
        except OSError as error:
            # A folder that is deleted just now is made again for the next pages.
            if self.writable and not isinstance(error, FileNotFoundError):
                log.warning(f"Pages are not written to {self._folder} for now: {error.strerror}.")
                self.writable = False

    def _contents(self) -> Sequence[tuple[Label, int]]:
        contents = []
        for path in self._folder.glob("*.page"):
            with suppress(FileNotFoundError):
                status = path.stat()
                contents.append((Label(status.st_mtime_ns, path.stem), status.st_size))
        return contents

    def _put(self, label: Label, data: Bytes) -> None:
        """Nothing waits for the disk: after a power cut, the checksum finds what did not reach it."""
        try:
            self._write_file(label, data)
        except OSError as error:
            # A quota, or a limit on the number of files, does not show in the disk's free space.
            if error.errno not in _NO_ROOM or not self._evict_oldest(label.stamp):
                raise
            self._write_file(label, data)
        self.writable = True

    def _evict_oldest(self, stamp: int) -> bool:
        """Removes a tenth of the pages, but none newer than `stamp`. Returns whether it removed any."""
        contents = sorted(self._contents())
        count = math.ceil((1 - TRIMMED) * len(contents))
        oldest = [(label, size) for label, size in contents[:count] if label.stamp <= stamp]
        for label, size in oldest:
            self._remove(label.name)
            self._used -= size
        return bool(oldest)

    def _free_bytes(self) -> int:
        disk = shutil.disk_usage(self._folder)
        spare = min(_SPARE_DISK, disk.total // 20)
        return min(self.size - self._used, disk.free - spare)

    def _report_full(self) -> None:
        if self._free_bytes() < self.size - self._used:
            raise OSError(errno.ENOSPC, "the disk is nearly full")

    def _write_file(self, label: Label, data: Bytes) -> None:
        partial = self._folder / "partial"
        with open(partial, "wb", opener=_private) as file:
            file.writelines([data.data, _checksum(label.name, data)])
        os.utime(partial, ns=(label.stamp, label.stamp))
        partial.replace(self._path(label.name))

    def _remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.page"

    def _make_folder(self) -> None:
        """A page gives its prompt away, and even its name confirms a guess at it."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except FileExistsError as error:
            os.lstat(error.filename)  # A folder that was deleted in the middle of that call gives the same error.
            raise
        status = self._folder.lstat()
        if status.st_uid != os.geteuid():
            raise OSError(errno.EACCES, f"{self._folder.name} belongs to another user")
        if status.st_mode & 0o077:  # Kubernetes opens a volume to the pod's group each time that it is mounted
            self._folder.chmod(0o700)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _checksum(name: str, data: Bytes) -> bytes:
    return zlib.crc32(data.data, zlib.crc32(name.encode())).to_bytes(4)
