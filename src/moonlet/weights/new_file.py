"""Writes a cache file so that it appears whole or not at all, and so that a killed writer leaves nothing for long.

On Linux's local file systems the file has no name until it is complete, so the kernel frees it however the process
ends. Elsewhere it is called `tmp*.partial` and has a lock beside it, by which a later start tells that it is abandoned.
"""

import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_READ_ONLY = 0o400  # servers map the file, so it must only ever be replaced, and never written to again
_OWN_FILES = Path("/proc/self/fd")


class NewFile:
    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self._lock: FileLock | None = None
        descriptor = _open_nameless(destination.parent)
        if descriptor is None:
            self.path = destination.with_name(f"tmp{uuid.uuid4().hex}.partial")
            self._lock = _lock_of(self.path)
            with suppress(OSError, NotImplementedError):  # not every file system has locks
                self._lock.acquire()
            descriptor = os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_RDWR, _READ_ONLY)
        else:
            self.path = _OWN_FILES / str(descriptor)
        self.file = os.fdopen(descriptor, "r+b")

    def allocate(self, size: int) -> None:
        self.file.truncate(size)
        if sys.platform == "linux":  # this shows the ranks that start beside this one how much room is really left
            os.posix_fallocate(self.file.fileno(), 0, size)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        self.file.seek(offset)
        self.file.write(data)
        self.file.flush()

    def publish(self) -> None:
        """Puts the file at its destination. Whoever has the old one open or mapped keeps the old contents."""
        if self._lock:
            self.path.replace(self._destination)
            return
        self._destination.unlink(missing_ok=True)
        with suppress(FileExistsError):  # another start has just published its own
            # Python follows the link in /proc only when it is given a descriptor, which an absolute path ignores.
            os.link(self.path, self._destination, src_dir_fd=self.file.fileno(), follow_symlinks=True)

    def close(self) -> None:
        """Discards the file, unless it has been published."""
        with suppress(OSError):
            self.file.close()
        if self._lock:
            with suppress(OSError):
                _remove(self.path)
            self._lock.release()


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob("tmp*.partial"):
        with suppress(OSError, NotImplementedError), _lock_of(path):  # the lock raises at once if its writer lives
            _remove(path)


def _open_nameless(folder: Path) -> int | None:
    if sys.platform == "linux" and _OWN_FILES.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, _READ_ONLY)
    return None


def _lock_of(partial: Path) -> FileLock:
    return FileLock(partial.with_suffix(".lock"), timeout=0)


def _remove(partial: Path) -> None:
    partial.unlink(missing_ok=True)
    partial.with_suffix(".lock").unlink(missing_ok=True)
