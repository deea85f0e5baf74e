"""Packed weights on disk, by name, so that the next start only has to map them.

    entries   each starts on a page, and is a run of equal records: one matrix, or all those of one expert
    index     JSON: the key, and for each name its offset, its size and its CRC-32
    trailer   the index's SHA-256, and its length in 8 bytes

It is a cache: one that is stale, damaged or gone is simply written again.
"""

import contextlib
import hashlib
import json
import logging
import mmap
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from moonlet.kernels.interface import Packer
from moonlet.kernels.matrix import Matrix, MatrixSpec

log = logging.getLogger(__name__)

_SPARE_DISK = 2 * 2**30  # a cache must not be what fills the disk
_PAGE = 4096


class Entry(NamedTuple):
    name: str
    specs: tuple[MatrixSpec, ...]  # of the matrices in one record
    records: int


class WeightStore:
    """Use it in a `with` block, and ask for every entry: a new file takes the old one's place at the end."""

    def __init__(self, path: Path, key: str, packer: Packer, entries: Sequence[Entry]) -> None:
        """`key` stands for all else that decides the weights."""
        self._path, self._packer = path, packer
        self._key = hashlib.sha256(ascii((key, packer.version, entries)).encode()).hexdigest()
        sizes = {entry.name: entry.records * sum(map(packer.nbytes, entry.specs)) for entry in entries}
        *starts, self._end = accumulate((size + -size % _PAGE for size in sizes.values()), initial=0)
        self._index = {name: [start, size, 0] for (name, size), start in zip(sizes.items(), starts, strict=True)}
        self._new: IO[bytes] | None = None
        self._mapped = self._open() or self._create()

    def __enter__(self) -> "WeightStore":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if not (file := self._new):
            return
        try:
            if self._mapped and not failure:
                index = json.dumps({"key": self._key, "entries": self._index}).encode()
                file.seek(self._end)
                file.write(index + hashlib.sha256(index).digest() + len(index).to_bytes(8, "little"))
                file.flush()
                Path(file.name).replace(self._path)
        except OSError as error:
            self._give_up(error)
        finally:
            with contextlib.suppress(OSError):
                Path(file.name).unlink(missing_ok=True)
                file.close()

    def weights(self, entry: Entry, records: Iterable[Sequence[Matrix]]) -> list[Any] | None:
        """A stack for each spec, or None if the disk fails. `records` is read only for a new file, one at a time."""
        sizes = [self._packer.nbytes(spec) for spec in entry.specs]
        if self._mapped and self._new:
            self._write(self._new, entry, sizes, records)
        if not self._mapped:
            return None
        start, size, _ = self._index[entry.name]
        data = torch.frombuffer(self._mapped, dtype=torch.uint8, offset=start, count=size).view(entry.records, -1)
        return list(map(self._packer.weight, entry.specs, data.split(sizes, dim=1)))

    def _write(self, file: IO[bytes], entry: Entry, sizes: list[int], records: Iterable[Sequence[Matrix]]) -> None:
        place, record = self._index[entry.name], torch.empty(sum(sizes), dtype=torch.uint8)
        place[2] = 0
        for number, matrices in enumerate(records):
            for matrix, spec, out in zip(matrices, entry.specs, record.zero_().split(sizes), strict=True):
                self._packer.write(matrix, spec.gated, out)
            place[2] = zlib.crc32(record.numpy().data, place[2])
            try:
                file.seek(place[0] + number * len(record))
                file.write(record.numpy().data)
                file.flush()
            except OSError as error:
                return self._give_up(error)
        return None

    def _open(self) -> mmap.mmap | None:
        with contextlib.suppress(OSError, ValueError), self._path.open("rb") as file:
            # Private, so that a reader's mistake can never reach the file.
            data = memoryview(mapped := _map(file, mmap.ACCESS_COPY))
            text = data[-40 - int.from_bytes(data[-8:], "little") : -40]
            if hashlib.sha256(text).digest() != data[-40:-8] or (index := json.loads(bytes(text)))["key"] != self._key:
                return None
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                sound = pool.map(lambda at: zlib.crc32(data[at[0] : at[0] + at[1]]) == at[2], index["entries"].values())
                return mapped if all(sound) else None
        return None

    def _create(self) -> mmap.mmap | None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            if shutil.disk_usage(self._path.parent).free < self._end + _SPARE_DISK:
                raise OSError("the disk is nearly full")
            self._new = tempfile.NamedTemporaryFile(suffix=".partial", dir=self._path.parent, delete=False)  # noqa: SIM115
            self._new.truncate(self._end)
            return _map(self._new, mmap.ACCESS_WRITE)  # shared, so that it shows what is written later
        except OSError as error:
            self._give_up(error)
            return None

    def _give_up(self, error: OSError) -> None:
        log.warning(f"The weights were not cached for the next start: {error}.")
        self._mapped = None


def _map(file: IO[bytes], access: int) -> mmap.mmap:
    mapped = mmap.mmap(file.fileno(), 0, access=access)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped
