"""The files of packed weights: where they are kept, and the index that ends each. Nothing here needs torch.

entries   each is a run of equal records, which start on a page: one matrix, or all those of one expert
index     JSON: the model, the key, and for each entry's name the checksums of its records
trailer   the index's SHA-256, and its length in 8 bytes
"""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple
from uuid import NAMESPACE_URL, uuid5

_NAME = "[0-9a-f]" * 32
_TRAILER = 32 + 8
_LARGEST_INDEX = 10**8
_DAYS_KEPT = 30


class StoreFile(NamedTuple):
    path: Path
    size: int
    origin: str  # of its checkpoint


class StoreFolder:
    def __init__(self, given: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.path = Path(given).expanduser() if given else home / "moonlet"

    def use(self, identity: object) -> Path:
        """The place of one store. Others that have had their day are removed."""
        path = self.path / f"{uuid5(NAMESPACE_URL, ascii(identity)).hex}.store"
        with contextlib.suppress(OSError):
            os.utime(path)
        # No release reads `.weights` any more.
        outlived = {f"{_NAME}.store": _unused, "tmp*.partial": _abandoned, f"{_NAME}.weights": Path.is_file}
        for pattern, has_outlived in outlived.items():
            for other in self.path.glob(pattern):
                with contextlib.suppress(OSError):
                    if has_outlived(other):
                        other.unlink()
        return path

    def stores(self) -> Iterator[StoreFile]:
        for path in self.path.glob(f"{_NAME}.store"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                if origin := read_index(file).get("origin"):
                    yield StoreFile(path, path.stat().st_size, origin)


def ending(index: dict[str, Any]) -> bytes:
    text = json.dumps(index).encode()
    return text + hashlib.sha256(text).digest() + len(text).to_bytes(8, "little")


def read_index(file: IO[bytes]) -> dict[str, Any]:
    """Nothing if it is damaged."""
    end = file.seek(max(0, file.seek(0, io.SEEK_END) - _TRAILER))
    digest, length = file.read(32), int.from_bytes(file.read(8), "little")
    if length > min(end, _LARGEST_INDEX):
        return {}
    file.seek(end - length)
    text = file.read(length)
    return json.loads(text) if hashlib.sha256(text).digest() == digest else {}


def _unused(store: Path) -> bool:
    return time.time() - store.stat().st_mtime > _DAYS_KEPT * 24 * 3600


def _abandoned(partial: Path) -> bool:
    """The start that writes one holds its lock, until it ends or is killed."""
    with partial.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # raises while it is held
    return True
