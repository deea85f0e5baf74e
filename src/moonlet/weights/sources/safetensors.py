"""Tensors in safetensors files.

Each tensor is mapped by itself and unmapped when dropped. Memory therefore stays near the size of
one tensor, where mapping a file would hold a whole shard, and a slice reads only its own pages.
"""

import json
import math
import mmap
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.errors import LoadError
from moonlet.weights.files import Files

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Entry(NamedTuple):
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), skip + self.size, access=mmap.ACCESS_COPY, offset=self.offset - skip)
        data = torch.frombuffer(mapped, dtype=torch.uint8, offset=skip)
        return (data.clone() if skip % self.dtype.itemsize else data).view(self.dtype).view(self.shape)


def read_headers(files: Files, shards: Iterable[str]) -> dict[str, Entry]:
    with ThreadPoolExecutor(8) as pool:  # they may come from the Hub
        headers = pool.map(lambda shard: list(_header(files, shard)), shards)
        return {name: entry for header in headers for name, entry in header}


def _header(files: Files, shard: str) -> Iterator[tuple[str, Entry]]:
    with files.open(shard) as file:
        path, file_size = files.folder / shard, files.sizes[shard]
        start = file.read(8)
        if start == b"version ":
            raise LoadError(f"{path.name} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder.")
        length = int.from_bytes(start, "little")
        try:
            header = json.loads(file.read(length if length < file_size else 0))
        except ValueError:
            raise LoadError(f"{path.name} is cut off or is not a safetensors file; download it again.") from None

    header.pop("__metadata__", None)
    for name, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise LoadError(f"{name} is stored as {fields['dtype']}, which moonlet does not read.")
        entry = Entry(path, 8 + length + fields["data_offsets"][0], _DTYPES[fields["dtype"]], tuple(fields["shape"]))
        if entry.offset + entry.size > file_size:
            raise LoadError(f"{path.name} is cut off at {file_size:,} bytes; download it again.")
        yield name, entry
