"""The folder of the stores of packed weights. A file's name tells whose it is."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from uuid import NAMESPACE_URL, uuid5

_DIGEST = "[0-9a-f]" * 16


class StoreFile(NamedTuple):
    path: Path
    size: int
    used: float


class CacheFolder(NamedTuple):
    path: Path

    @classmethod
    def at(cls, given: str | None) -> "CacheFolder":
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cls(Path(given).expanduser() if given else home / "moonlet")

    def store(self, origin: str, variant: object) -> Path:
        return self.path / f"{_digest(origin)}{_digest(variant)}.store"

    def stores(self, origin: str | None = None) -> Iterator[StoreFile]:
        """Of one model, or of all."""
        for path in self.path.glob(f"{_digest(origin) if origin else _DIGEST}{_DIGEST}.store"):
            with contextlib.suppress(FileNotFoundError):  # another start was quicker
                status = path.stat()
                yield StoreFile(path, status.st_size, status.st_mtime)


def _digest(value: object) -> str:
    return uuid5(NAMESPACE_URL, ascii(value)).hex[:16]
