"""Tensors in safetensors files.

Each tensor is mapped by itself and unmapped when dropped. Memory therefore stays near the size of
one tensor, where mapping a file would hold a whole shard, and a slice reads only its own pages.
"""

import io
import json
import math
import mmap
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import index
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.weights.files import Files

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LARGEST_HEADER = 10**8  # the format's own limit


class SafetensorsEntry(NamedTuple):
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


def read_headers(
    files: Files, shards: Sequence[str], weight_map: Mapping[str, str] | None = None
) -> dict[str, SafetensorsEntry]:
    """Where several shards hold a tensor, the index's `weight_map` says which is meant."""
    with ThreadPoolExecutor(8) as pool:  # they may come from the Hub
        headers = dict(zip(shards, pool.map(partial(_header, files), shards), strict=True))
    entries = {name: entry for header in headers.values() for name, entry in header.items()}
    meant = ((name, headers.get(shard, {})) for name, shard in (weight_map or {}).items())
    return entries | {name: header[name] for name, header in meant if name in header}


def _header(files: Files, shard: str) -> dict[str, SafetensorsEntry]:
    with files.open(shard) as file:
        if (start := file.read(8)) == b"version ":
            raise LoadError(f"{shard} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder.")
        length = int.from_bytes(start, "little")
        text, file_size = file.read(length if length <= _LARGEST_HEADER else 0), file.seek(0, io.SEEK_END)

    path, entries = files.folder / shard, {}
    try:
        for name, fields in json.loads(text).items():
            if name == "__metadata__":
                continue
            if fields["dtype"] not in _DTYPES:
                raise LoadError(f"{name} is stored as {fields['dtype']}, which moonlet does not read.")
            first, last = map(index, fields["data_offsets"])
            entries[name] = entry = SafetensorsEntry(
                path, 8 + length + first, _DTYPES[fields["dtype"]], tuple(fields["shape"])
            )
            if first < 0 or entry.size != last - first:
                raise ValueError
            if entry.offset + entry.size > file_size:
                raise LoadError(f"{shard} is cut off at {file_size:,} bytes; download it again.")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise LoadError(f"{shard} is cut off or is not a safetensors file; download it again.") from None
    return entries
