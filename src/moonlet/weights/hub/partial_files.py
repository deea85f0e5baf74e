"""Removes the partial files that an interrupted download leaves in the Hub client's cache.

The client writes to `blobs/HASH.RANDOM.incomplete`, which it never resumes, and removes only if Python unwinds.
Its early versions write to `blobs/HASH.incomplete` and do resume that, so such a file is kept until its blob exists.

A process that gets a signal removes its own partial files before it goes. For one that is killed outright, this
module runs as a program that waits for its end. If that is killed too, as in a container, the next start cleans up.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from filelock import FileLock

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LOCK_SECONDS = 1  # a dying process closes its pipe and releases its locks in no fixed order


def partial_files(repository_folder: Path) -> list[Path]:
    return list(repository_folder.glob("blobs/*.incomplete"))


def remove_abandoned(repository_folder: Path, lock_seconds: float = 0) -> None:
    """Removes the partial files that nobody is writing. The client holds a blob's lock while it downloads it."""
    locks = repository_folder.parent / ".locks" / repository_folder.name
    for path in partial_files(repository_folder):
        blob = path.name.partition(".")[0]
        if _is_resumable(path) and not path.with_name(blob).exists():
            continue
        with suppress(OSError, NotImplementedError), FileLock(locks / f"{blob}.lock", timeout=lock_seconds):
            path.unlink()


@contextmanager
def removed_on_signal(repository_folder: Path, interrupted: threading.Event) -> Iterator[None]:
    """In this block, a signal sets `interrupted`, removes this process's partial files, and has its usual effect."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    previous = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def handle(number: int, frame: FrameType | None) -> None:
        interrupted.set()
        _remove_own(repository_folder)
        signal.signal(number, previous[signal.Signals(number)])
        signal.raise_signal(number)

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def removed_on_death(repository_folder: Path) -> Iterator[None]:
    """Starts this module as a program, in a session of its own, so that a signal to our process group spares it."""
    command = [sys.executable, "-P", __file__, str(repository_folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    ) as cleaner:
        try:
            yield
        finally:
            cleaner.kill()


def _remove_own(repository_folder: Path) -> None:
    import psutil

    open_files = {Path(file.path).name for file in psutil.Process().open_files()}
    for path in partial_files(repository_folder):
        if path.name in open_files and not _is_resumable(path):
            path.unlink(missing_ok=True)


def _is_resumable(path: Path) -> bool:
    return path.suffixes == [".incomplete"]


if __name__ == "__main__":
    os.read(0, 1)  # returns when the parent has gone
    remove_abandoned(Path(sys.argv[1]), _LOCK_SECONDS)
