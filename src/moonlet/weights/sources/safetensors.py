"""Tensors in safetensors files.

Each tensor is mapped by itself and unmapped when dropped. Memory therefore stays near the size of
one tensor, where mapping a file would hold a whole shard, and a slice reads only its own pages.
"""

import io
import json
import math
import mmap
import operator
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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


class FileTensor(NamedTuple):
    """A tensor that lies in a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        padding = self.offset % mmap.ALLOCATIONGRANULARITY  # a mapping must start on a page
        with self.path.open("rb") as file:
            mapping = mmap.mmap(
                file.fileno(), padding + self.size, access=mmap.ACCESS_COPY, offset=self.offset - padding
            )
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=padding)
        if padding % self.dtype.itemsize:  # the format does not promise alignment, and torch needs it
            data = data.clone()
        return data.view(self.dtype).view(self.shape)


def read_headers(
    files: Files, shards: Sequence[str], weight_map: Mapping[str, str] | None = None
) -> dict[str, FileTensor]:
    """Where several shards hold a tensor, the index's `weight_map` says which one is meant."""
    with ThreadPoolExecutor(8) as pool:  # the headers may come from the Hub
        headers = dict(zip(shards, pool.map(partial(_read_header, files), shards), strict=True))
    tensors = {name: tensor for header in headers.values() for name, tensor in header.items()}
    for name, shard in (weight_map or {}).items():
        if name in headers.get(shard, ()):
            tensors[name] = headers[shard][name]
    return tensors


def _read_header(files: Files, shard: str) -> dict[str, FileTensor]:
    """A file starts with the length of its JSON header in 8 bytes. The tensors' offsets count from the header's end."""
    with files.open(shard) as file:
        start = file.read(8)
        if start == b"version ":
            raise LoadError(f"{shard} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder.")
        length = int.from_bytes(start, "little")
        text = file.read(length) if length <= _LARGEST_HEADER else b""
        file_size = file.seek(0, io.SEEK_END)

    path = files.folder / shard
    tensors = {}
    try:
        for name, fields in json.loads(text).items():
            if name != "__metadata__":
                tensors[name] = _parse_tensor(name, fields, path, data_start=8 + length)
        data_end = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise LoadError(f"{shard} is cut off or is not a safetensors file; download it again.") from None
    if data_end > file_size:
        raise LoadError(f"{shard} is cut off at {file_size:,} bytes; download it again.")
    return tensors


def _parse_tensor(name: str, fields: Any, path: Path, data_start: int) -> FileTensor:
    if fields["dtype"] not in _DTYPES:
        raise LoadError(f"{name} is stored as {fields['dtype']}, which moonlet does not read.")
    first, last = map(operator.index, fields["data_offsets"])
    tensor = FileTensor(path, data_start + first, _DTYPES[fields["dtype"]], tuple(fields["shape"]))
    if first < 0 or tensor.size != last - first:
        raise ValueError("the offsets do not match the shape")
    return tensor
