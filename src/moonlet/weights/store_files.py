"""Where stores of packed weights are kept, and the index that ends each. Nothing here needs torch.

A store has three parts:

entries   each is a run of equal records that start on a page; a record is one matrix, or all those of one expert
index     JSON: the model's name, the store's key, and for each entry the checksums of its records
trailer   the index's SHA-256, and its length in 8 bytes
"""

import hashlib
import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from uuid import NAMESPACE_URL, uuid5

from moonlet.weights.new_file import remove_abandoned

_STORE_PATTERN = "[0-9a-f]" * 32 + ".store"
_DIGEST_BYTES = 32
_LENGTH_BYTES = 8
_LARGEST_INDEX = 10**8
_SECONDS_KEPT = 30 * 24 * 3600


class StoreFile(NamedTuple):
    path: Path
    size: int
    origin: str  # the `origin` of the checkpoint that it was made from


class StoreFolder:
    def __init__(self, weight_cache_dir: str | None) -> None:
        if weight_cache_dir:
            self.path = Path(weight_cache_dir).expanduser()
        else:
            self.path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moonlet"

    def use(self, identity: object) -> Path:
        """Returns the path of one store and marks it as used. Stores that have long gone unused are removed."""
        path = self.path / f"{uuid5(NAMESPACE_URL, ascii(identity)).hex}.store"
        with suppress(OSError):
            os.utime(path)
        for other in self.path.glob(_STORE_PATTERN):
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _SECONDS_KEPT:
                    other.unlink()
        self.remove_abandoned()
        return path

    def remove_abandoned(self) -> None:
        """Removes what starts that were killed had begun to write."""
        remove_abandoned(self.path)

    def stores(self) -> Iterator[StoreFile]:
        for path in self.path.glob(_STORE_PATTERN):
            with suppress(OSError), path.open("rb") as file:
                if origin := read_index(file).get("origin"):
                    yield StoreFile(path, path.stat().st_size, origin)


def encode_index(index: dict[str, Any]) -> bytes:
    """Returns the index followed by its trailer."""
    text = json.dumps(index).encode()
    return text + hashlib.sha256(text).digest() + len(text).to_bytes(_LENGTH_BYTES, "little")


def read_index(file: IO[bytes]) -> dict[str, Any]:
    """Returns an empty dict if the index is damaged."""
    file_size = file.seek(0, io.SEEK_END)
    trailer_start = file.seek(max(0, file_size - _DIGEST_BYTES - _LENGTH_BYTES))
    digest = file.read(_DIGEST_BYTES)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > min(trailer_start, _LARGEST_INDEX):
        return {}
    file.seek(trailer_start - length)
    text = file.read(length)
    return json.loads(text) if hashlib.sha256(text).digest() == digest else {}
