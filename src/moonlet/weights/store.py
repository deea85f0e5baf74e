"""Packed weights on disk, by name, so that the next start only has to map them.

It is a cache: one that is stale, damaged or gone is simply written again. `store_files` has the layout.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import Packer
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.weights.mapping import MappedFile
from moonlet.weights.store_files import ending, read_index

log = logging.getLogger(__name__)

_SPARE_DISK = 2 * 2**30  # a cache must not be what fills the disk
_PAGE = 4096


class Entry(NamedTuple):
    name: str
    specs: tuple[MatrixSpec, ...]  # of the matrices in one record
    records: int


class WeightStore:
    """Use it in a `with` block, and ask for every entry: a new file takes the old one's place at the end."""

    def __init__(self, path: Path, origin: str, key: str, packer: Packer, entries: Sequence[Entry]) -> None:
        """`key` stands for all else that decides the weights."""
        self._path, self._origin, self._packer = path, origin, packer
        self._key = hashlib.sha256(ascii((key, packer.version, entries)).encode()).hexdigest()
        sizes = {entry.name: entry.records * sum(map(packer.nbytes, entry.specs)) for entry in entries}
        *starts, self._end = accumulate((size + -size % _PAGE for size in sizes.values()), initial=0)
        self._index = {name: [start, size, 0] for (name, size), start in zip(sizes.items(), starts, strict=True)}
        self._new: IO[bytes] | None = None
        self._mapped = self._open(entries) or self._create()

    def __enter__(self) -> "WeightStore":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if not (file := self._new):
            return
        try:
            with file:
                if self._mapped and not failure:
                    file.seek(self._end)
                    file.write(ending({"origin": self._origin, "key": self._key, "entries": self._index}))
                    file.flush()
                    Path(file.name).replace(self._path)
        except OSError as error:
            self._give_up(error)
        with contextlib.suppress(OSError):
            Path(file.name).unlink(missing_ok=True)
        if self._mapped:
            self._mapped.guard()

    def weights(self, entry: Entry, records: Iterable[Sequence[Matrix]]) -> list[Any] | None:
        """A stack for each spec, or None if the disk fails. `records` is read only for a new file, one at a time."""
        sizes = [self._packer.nbytes(spec) for spec in entry.specs]
        if self._mapped and self._new:
            self._write(self._new, entry, sizes, records)
        if not self._mapped:
            return None
        start, size, _ = self._index[entry.name]
        data = _records(self._mapped, start, size, entry.records)
        return list(map(self._packer.weight, entry.specs, data.split(sizes, dim=1)))

    def _write(self, file: IO[bytes], entry: Entry, sizes: list[int], records: Iterable[Sequence[Matrix]]) -> None:
        place, record = self._index[entry.name], torch.empty(sum(sizes), dtype=torch.uint8)
        place[2] = 0
        for number, matrices in enumerate(records):
            for matrix, spec, out in zip(matrices, entry.specs, record.zero_().split(sizes), strict=True):
                self._packer.write(matrix, spec.gated, out)
            place[2] = _checksum(record, place[2])
            start = place[0] + number * len(record)
            if self._mapped:
                self._mapped.fault_in(start, len(record))
            try:
                file.seek(start)
                file.write(record.numpy().data)
                file.flush()
            except OSError as error:
                return self._give_up(error)
        return None

    def _open(self, entries: Sequence[Entry]) -> MappedFile | None:
        with contextlib.suppress(OSError, ValueError), self._path.open("rb") as file:
            if (index := read_index(file)).get("key") != self._key:
                return None
            (mapped := MappedFile(self._path)).guard()
            if len(mapped.data) < self._end:
                return None

            def sound(entry: Entry) -> bool:
                start, size, checksum = index["entries"][entry.name]
                records = _records(mapped, start, size, entry.records)
                return reduce(lambda so_far, record: _checksum(record, so_far), records, 0) == checksum

            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                return mapped if all(pool.map(sound, entries)) else None
        return None

    def _create(self) -> MappedFile | None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            if shutil.disk_usage(self._path.parent).free < self._end + _SPARE_DISK:
                raise OSError("the disk is nearly full")
            self._new = tempfile.NamedTemporaryFile(suffix=".partial", dir=self._path.parent, delete=False)  # noqa: SIM115
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(self._new, fcntl.LOCK_EX)
            self._new.truncate(self._end)
            if sys.platform == "linux":  # so that the ranks that start beside this one see what room is left
                os.posix_fallocate(self._new.fileno(), 0, self._end)
            return MappedFile(Path(self._new.name))  # it shows what is written later
        except OSError as error:
            self._give_up(error)
            return None

    def _give_up(self, error: OSError) -> None:
        log.warning(f"The weights were not cached for the next start: {error}.")
        self._mapped = None


def _records(file: MappedFile, start: int, size: int, count: int) -> Tensor:
    return file.data[start : start + size].view(count, -1)


def _checksum(record: Tensor, so_far: int) -> int:
    """The CRC-32 of the sum of each page. That of all bytes would take three times as long as reading them."""
    words = record.numpy().view(np.uint64)
    return zlib.crc32(np.add.reduceat(words, np.arange(0, len(words), _PAGE // 8)).data, so_far)
