"""Packed weights on disk, by name, so that the next start only has to map them.

A store is a cache: one that is stale, damaged or gone is written again. `store_files` describes its layout.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Packer
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.weights.mapping import MappedFile
from moonlet.weights.new_file import NewFile
from moonlet.weights.records import PAGE, DirectFile, Records, checksum
from moonlet.weights.store_files import encode_index, read_index
from moonlet.weights.units import size

log = logging.getLogger(__name__)

_SPARE_DISK = 2 * 2**30  # a cache must not be what fills the disk


class StoreEntry(NamedTuple):
    name: str
    specs: tuple[MatrixSpec, ...]  # the matrices in one record
    records: int  # one for each expert, or a single one


class WeightStore:
    """Use it in a `with` block, and ask for every entry. A new file takes the old one's place when the block ends."""

    def __init__(
        self, path: Path, origin: str, key: str, packer: Packer, entries: Sequence[StoreEntry], on_disk: int = 0
    ) -> None:
        """`key` covers whatever else decides the weights. The last `on_disk` entries are read on demand, not mapped."""
        self._path = path
        self._origin = origin
        self._packer = packer
        self._key = hashlib.sha256(ascii((key, packer.version, entries)).encode()).hexdigest()

        num_mapped = len(entries) - on_disk
        self._mapped_entries = entries[:num_mapped]
        self.on_disk = entries[num_mapped:]
        offsets = list(accumulate((entry.records * self.stride(entry) for entry in entries), initial=0))
        self._offsets = {entry.name: offset for entry, offset in zip(entries, offsets, strict=False)}
        self._mapped_bytes = offsets[num_mapped]
        self._total_bytes = offsets[-1]

        self._checksums: dict[str, list[int]] = {}
        self._new_file: NewFile | None = None  # set while the store is being written
        self._direct_file: DirectFile | None = None
        self._mapping = self._open_existing() or self._create()  # None if the disk has failed

    def __enter__(self) -> "WeightStore":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if self._new_file and not failure:
                index = {"origin": self._origin, "key": self._key, "checksums": self._checksums}
                self._new_file.write_at(self._total_bytes, encode_index(index))
                self._new_file.publish()
        except OSError as error:
            self._give_up(error)
        finally:
            self._close_new_file()

    def stride(self, entry: StoreEntry) -> int:
        """Returns the bytes from one record to the next, which are whole pages."""
        record_bytes = sum(map(self._packer.nbytes, entry.specs))
        return -(-record_bytes // PAGE) * PAGE

    def weights(self, entry: StoreEntry, records: Iterable[Sequence[Matrix]]) -> list[Any] | None:
        """Returns a weight for each spec, or None if the disk fails.

        `records` is consumed only if the store is being written, and then one record at a time.
        """
        self._write(entry, records)
        if not self._mapping:
            return None
        return stacks(self._packer, entry.specs, self._records_in(self._mapping, entry))

    def records(self, entry: StoreEntry, records: Iterable[Sequence[Matrix]]) -> Records:
        """Is like `weights`, for an entry that stays on disk."""
        self._write(entry, records)
        assert self._direct_file
        self._direct_file.drop_from_page_cache(self._mapped_bytes)
        offset = self._offsets[entry.name]
        return Records(self._direct_file, entry.specs, offset, self.stride(entry), self._checksums[entry.name])

    def _write(self, entry: StoreEntry, records: Iterable[Sequence[Matrix]]) -> None:
        if not (self._mapping and self._new_file):
            return
        stride = self.stride(entry)
        buffer = torch.empty(stride, dtype=torch.uint8)
        parts = _split_by_spec(self._packer, entry.specs, buffer)
        self._checksums[entry.name] = []
        for number, matrices in enumerate(records):
            buffer.zero_()
            for matrix, spec, part in zip(matrices, entry.specs, parts, strict=True):
                self._packer.write(matrix, spec.gated, part)
            self._checksums[entry.name].append(checksum(buffer.numpy()))
            offset = self._offsets[entry.name] + number * stride
            if offset < self._mapped_bytes:
                self._mapping.fault_in(offset, stride)
            try:
                self._new_file.write_at(offset, buffer.numpy().data)
            except OSError as error:
                self._give_up(error)
                return

    def _open_existing(self) -> MappedFile | None:
        """Checks the records that are mapped. Those that stay on disk are checked when they are read."""
        with suppress(OSError, ValueError, KeyError), self._path.open("rb") as file:
            index = read_index(file)
            if index.get("key") != self._key or file.seek(0, os.SEEK_END) < self._total_bytes:
                return None
            mapping = self._map(self._path)
            self._checksums = index["checksums"]

            def is_intact(entry: StoreEntry) -> bool:
                records = self._records_in(mapping, entry).numpy()
                return [checksum(record) for record in records] == self._checksums[entry.name]

            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                if all(pool.map(is_intact, self._mapped_entries)):
                    return mapping
        return None

    def _create(self) -> MappedFile | None:
        self._direct_file = None  # while it is open, the old file keeps its room on the disk
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            if shutil.disk_usage(self._path.parent).free < self._total_bytes + _SPARE_DISK:
                raise OSError("the disk is nearly full")
            self._new_file = NewFile(self._path)
            self._new_file.allocate(self._total_bytes)
            return self._map(self._new_file.path)  # the mapping shows what is written later
        except OSError as error:
            self._give_up(error)
            return None

    def _map(self, path: Path) -> MappedFile:
        self._direct_file = DirectFile(path, self._path) if self.on_disk else None
        return MappedFile(path, self._mapped_bytes or PAGE)

    def _records_in(self, mapping: MappedFile, entry: StoreEntry) -> Tensor:
        """Returns `[records, stride]` bytes."""
        start = self._offsets[entry.name]
        return mapping.data[start : start + entry.records * self.stride(entry)].view(entry.records, -1)

    def _give_up(self, error: OSError) -> None:
        self._mapping = None
        self._close_new_file()
        if self.on_disk:
            raise LoadError(
                f"Experts on disk need {size(self._total_bytes)} in {self._path.parent}, and could not be written "
                f"({error}); --weight-cache-dir names another folder."
            ) from None
        log.warning(f"The weights were not cached for the next start: {error}.")

    def _close_new_file(self) -> None:
        if self._new_file:
            self._new_file.close()
            self._new_file = None


def stacks(packer: Packer, specs: Sequence[MatrixSpec], records: Tensor, *places: Tensor) -> list[Any]:
    """Returns a backend's weight for each spec, as a view of `[records, stride]` bytes."""
    parts = _split_by_spec(packer, specs, records)
    return [packer.weight(spec, part, *places) for spec, part in zip(specs, parts, strict=True)]


def _split_by_spec(packer: Packer, specs: Sequence[MatrixSpec], records: Tensor) -> Sequence[Tensor]:
    sizes = [packer.nbytes(spec) for spec in specs]
    return records[..., : sum(sizes)].split(sizes, dim=-1)
