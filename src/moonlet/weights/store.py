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
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Packer
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.weights.mapping import MappedFile
from moonlet.weights.records import PAGE, DirectFile, Records, checksum
from moonlet.weights.store_files import ending, read_index
from moonlet.weights.units import size

log = logging.getLogger(__name__)

_SPARE_DISK = 2 * 2**30  # a cache must not be what fills the disk


class Entry(NamedTuple):
    name: str
    specs: tuple[MatrixSpec, ...]  # of the matrices in one record
    records: int


class WeightStore:
    """Use it in a `with` block, and ask for every entry: a new file takes the old one's place at the end."""

    def __init__(
        self, path: Path, origin: str, key: str, packer: Packer, entries: Sequence[Entry], on_disk: int = 0
    ) -> None:
        """`key` stands for all else that decides the weights. The last `on_disk` entries are never mapped."""
        self._path, self._origin, self._packer = path, origin, packer
        self._key = hashlib.sha256(ascii((key, packer.version, entries)).encode()).hexdigest()
        borders = [*accumulate((entry.records * self.stride(entry) for entry in entries), initial=0)]
        self._starts = {entry.name: start for entry, start in zip(entries, borders, strict=False)}
        self._in_memory, self.on_disk = entries[: len(entries) - on_disk], entries[len(entries) - on_disk :]
        self._mapped_end, self._end = borders[len(self._in_memory)], borders[-1]
        self._checksums: dict[str, list[int]] = {}
        self._new: IO[bytes] | None = None
        self._direct: DirectFile | None = None
        self._mapped = self._open() or self._create()

    def __enter__(self) -> "WeightStore":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if not (file := self._new):
            return
        try:
            with file:
                if self._mapped and not failure:
                    file.seek(self._end)
                    file.write(ending({"origin": self._origin, "key": self._key, "checksums": self._checksums}))
                    file.flush()
                    Path(file.name).replace(self._path)
        except OSError as error:
            self._give_up(error)
        self._discard()
        if self._mapped:
            self._mapped.guard()

    def stride(self, entry: Entry) -> int:
        """From a record to the next."""
        return -(-sum(map(self._packer.nbytes, entry.specs)) // PAGE) * PAGE

    def weights(self, entry: Entry, records: Iterable[Sequence[Matrix]]) -> list[Any] | None:
        """A stack for each spec, or None if the disk fails. `records` is read only for a new file, one at a time."""
        self._write(entry, records)
        return stacks(self._packer, entry.specs, self._data(self._mapped, entry)) if self._mapped else None

    def records(self, entry: Entry, records: Iterable[Sequence[Matrix]]) -> Records:
        """Likewise, for an entry that stays on disk."""
        self._write(entry, records)
        assert self._direct
        self._direct.forget(self._mapped_end)
        start, checksums = self._starts[entry.name], self._checksums[entry.name]
        return Records(self._direct, entry.specs, start, self.stride(entry), checksums)

    def _write(self, entry: Entry, records: Iterable[Sequence[Matrix]]) -> None:
        if not ((mapped := self._mapped) and (file := self._new)):
            return
        record, self._checksums[entry.name] = torch.empty(self.stride(entry), dtype=torch.uint8), []
        parts = _parts(self._packer, entry.specs, record)
        for number, matrices in enumerate(records):
            record.zero_()
            for matrix, spec, out in zip(matrices, entry.specs, parts, strict=True):
                self._packer.write(matrix, spec.gated, out)
            self._checksums[entry.name].append(checksum(record.numpy()))
            if (start := self._starts[entry.name] + number * len(record)) < self._mapped_end:
                mapped.fault_in(start, len(record))
            try:
                file.seek(start)
                file.write(record.numpy().data)
                file.flush()
            except OSError as error:
                self._give_up(error)
                return

    def _open(self) -> MappedFile | None:
        """Records that stay on disk are checked when they are read."""
        with contextlib.suppress(OSError, ValueError, KeyError), self._path.open("rb") as file:
            if (index := read_index(file)).get("key") != self._key or file.seek(0, os.SEEK_END) < self._end:
                return None
            (mapped := self._map(self._path)).guard()
            self._checksums = index["checksums"]

            def sound(entry: Entry) -> bool:
                return [*map(checksum, self._data(mapped, entry).numpy())] == self._checksums[entry.name]

            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                return mapped if all(pool.map(sound, self._in_memory)) else None
        return None

    def _create(self) -> MappedFile | None:
        try:
            self._direct = None  # or the old file would keep its room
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
            return self._map(Path(self._new.name))  # it shows what is written later
        except OSError as error:
            self._give_up(error)
            return None

    def _map(self, path: Path) -> MappedFile:
        self._direct = DirectFile(path, self._path) if self.on_disk else None
        return MappedFile(path, self._mapped_end or PAGE)

    def _data(self, file: MappedFile, entry: Entry) -> Tensor:
        return file.data[self._starts[entry.name] :][: entry.records * self.stride(entry)].view(entry.records, -1)

    def _give_up(self, error: OSError) -> None:
        self._mapped = None
        if self.on_disk:
            self._discard()
            raise LoadError(
                f"Experts on disk need {size(self._end)} in {self._path.parent}, and could not be written ({error}); "
                "--weight-cache-dir names another folder."
            ) from None
        log.warning(f"The weights were not cached for the next start: {error}.")

    def _discard(self) -> None:
        if self._new:
            with contextlib.suppress(OSError):
                Path(self._new.name).unlink(missing_ok=True)


def stacks(packer: Packer, specs: Sequence[MatrixSpec], records: Tensor, *places: Tensor) -> list[Any]:
    """A weight for each spec, from `[records, bytes]`."""
    return [packer.weight(*pair, *places) for pair in zip(specs, _parts(packer, specs, records), strict=True)]


def _parts(packer: Packer, specs: Sequence[MatrixSpec], records: Tensor) -> Sequence[Tensor]:
    sizes = [packer.nbytes(spec) for spec in specs]
    return records[..., : sum(sizes)].split(sizes, dim=-1)
