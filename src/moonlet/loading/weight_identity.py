"""Tells weight files apart, so that pages on disk are served only to the weights that computed them."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from filelock import FileLock

log = logging.getLogger(__name__)

_HASHING_THREADS = 8
_SHA256_HEX_LENGTH = 64


def identify_files(paths: Sequence[Path], memo_folder: Path) -> list[str]:
    """Returns a string for each file, which changes whenever the file does.

    A file in the Hub's cache is known by the hash of its contents, so that machines can share pages. Its name is meant
    to be that hash, but saving through a snapshot's link overwrites it. So it is read once, and the hash is remembered
    in `memo_folder` for as long as the file stays untouched. Any other file is known by its path, size and times.
    """
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return list(pool.map(partial(_identify, memo_folder=memo_folder / f"hashes-{os.geteuid()}"), paths))


def _identify(link: Path, memo_folder: Path) -> str:
    path = link.resolve()
    stat = path.stat()
    status = ascii((str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    if path.parent.name != "blobs":
        return status
    memo = memo_folder / hashlib.sha256(status.encode()).hexdigest()
    try:
        memo_folder.mkdir(0o700, exist_ok=True)
        if memo_folder.lstat().st_uid != os.geteuid():  # Another user could plant a hash there.
            return status
        with FileLock(memo.with_suffix(".lock")):  # The ranks of one machine read the file only once between them.
            return _remembered_hash(memo) or _hash_and_remember(path, memo)
    except OSError as error:
        log.warning(f"The hash of {link.name} cannot be kept in {memo_folder} ({error.strerror}).")
        return status


def _remembered_hash(memo: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError, UnicodeDecodeError):
        digest = memo.read_text("ascii")
        if len(digest) == _SHA256_HEX_LENGTH:
            return digest
    return None


def _hash_and_remember(path: Path, memo: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    memo.write_text(digest, "ascii")
    return digest
