"""Keeps repacked weights on disk, so that the next start only has to map them.

A file is the tensors of all `pack` calls in order, then a JSON index, then the index's length in 8
bytes. It is a cache: one that is stale, damaged or gone is simply written again.
"""

import contextlib
import json
import logging
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from moonlet.kernels.cpu.panels import Panels

log = logging.getLogger(__name__)

Pack = Callable[[Callable[[], Panels]], Panels]  # given the way to make the next weight, returns that weight

_SPARE_DISK = 2 * 2**30  # a cache must not be what fills the disk


@contextlib.contextmanager
def shelved(path: Path, key: str, size: int) -> Iterator[Pack]:
    """`key` stands for all that decides the weights, which take about `size` bytes."""
    if (found := _read(path, key)) is not None:
        weights = iter(found)
        yield lambda make: next(weights)
        return
    made: list[Panels] = []

    def make_and_note(make: Callable[[], Panels]) -> Panels:
        made.append(make())
        return made[-1]

    yield make_and_note
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if shutil.disk_usage(path.parent).free < size + _SPARE_DISK:
            raise OSError("the disk is nearly full")
        _write(path, key, made)
    except OSError as error:
        log.warning(f"The weights were not cached for the next start: {error}.")


def _read(path: Path, key: str) -> list[Panels] | None:
    try:
        with path.open("rb") as file:
            # Private, so that a reader's mistake can never reach the file.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE)
        end = len(mapped) - 8 - int.from_bytes(mapped[-8:], "little")
        index = json.loads(mapped[max(0, end) : -8])
        if index["key"] != key or zlib.crc32(memoryview(mapped)[:end]) != index["checksum"]:
            return None
        data = torch.frombuffer(mapped, dtype=torch.uint8)
        weights = [Panels(**record) for record in index["weights"]]
        return [
            replace(w, fields=tuple(data[slice(*f)] if isinstance(f, list) else f for f in w.fields)) for w in weights
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _write(path: Path, key: str, weights: list[Panels]) -> None:
    checksum = 0

    def place(file: IO[bytes], tensor: Tensor) -> list[int]:
        nonlocal checksum
        start, data = file.tell(), tensor.flatten().view(torch.uint8).numpy().data
        for piece in data, bytes(-len(data) % 64):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        return [start, start + len(data)]

    descriptor, temporary = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            records: list[dict[str, Any]] = [
                vars(w) | {"fields": [place(file, f) if isinstance(f, Tensor) else f for f in w.fields]}
                for w in weights
            ]
            index = json.dumps({"key": key, "checksum": checksum, "weights": records}).encode()
            file.write(index + len(index).to_bytes(8, "little"))
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
