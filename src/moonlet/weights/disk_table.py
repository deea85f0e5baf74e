"""An embedding table that is too large to load. It stays in the checkpoint's files, in the format that it has there.

In safetensors it is `NAME.weight`, or `NAME.shard_0.weight` and so on. Its rows may be floats, FP8 with a
`weight_scale`, or NVFP4 with a `weight_scale` for every 16 values and a `weight_scale_2`. Those single numbers belong
to a shard or to the whole table. In a GGUF file it is one tensor of any type.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.matrix import Matrix
from moonlet.weights.file_rows import FileRows, RowNumbers
from moonlet.weights.gguf.tensors import View
from moonlet.weights.quantization.scheme import NVFP4
from moonlet.weights.source import FLOATS, FileSource, Source, StoredTensor
from moonlet.weights.sources.safetensors import FileTensor

_FP8 = torch.float8_e4m3fn
_NVFP4_GROUP = 16
_RANDOM_ROWS = 4096


class Table(Protocol):
    def prefetch(self, rows: RowNumbers) -> None:
        """Starts to fetch these rows, and does not wait for them."""

    def read(self, rows: RowNumbers) -> Tensor:
        """Returns float32 `[rows, width]` on the host."""


class StoredTable(NamedTuple):
    """What the files' headers say of a table. Only `open` needs the files themselves."""

    num_rows: int
    nbytes: int
    open: Callable[[], Table]


def find_table(source: Source, module: str, width: int, usual_rows: int) -> StoredTable:
    """`usual_rows` counts only for dummy weights, which have no headers."""
    if not isinstance(source, FileSource):
        random_rows = source.tensor(f"{module}.weight", (_RANDOM_ROWS, width))
        return StoredTable(usual_rows, usual_rows * width * random_rows.dtype.itemsize, partial(_Repeated, random_rows))

    shards = list(takewhile(source.has, (f"{module}.shard_{index}" for index in count()))) or [module]
    first_name = f"{shards[0]}.weight"
    first = source.entries.get(source.key(first_name))
    if isinstance(first, View):
        source.tensor(first_name, (first.shape[0], width))
        return StoredTable(first.shape[0], first.record.nbytes, partial(_GgufTable, first))

    dtype = source.dtype(first_name)
    is_nvfp4 = dtype == torch.uint8
    values = _plane(source, shards, "weight", width // 2 if is_nvfp4 else width, [*FLOATS, _FP8, torch.uint8])
    group_scales = _plane(source, shards, "weight_scale", width // _NVFP4_GROUP, [_FP8]) if is_nvfp4 else []
    factors = []
    if dtype not in FLOATS:
        name = "weight_scale_2" if is_nvfp4 else "weight_scale"
        factors = [_factor(source, f"{shard}.{name}", f"{module}.{name}") for shard in shards]
    num_rows = sum(shard.shape[0] for shard in values)
    nbytes = sum(shard.size for shard in (*values, *group_scales))
    return StoredTable(num_rows, nbytes, partial(ShardedTable, values, group_scales, factors))


class ShardedTable:
    def __init__(
        self,
        values: Sequence[FileTensor],
        group_scales: Sequence[FileTensor] = (),
        factors: Sequence[StoredTensor] = (),
    ) -> None:
        """Each argument has a tensor for every shard, or none."""
        self._values = FileRows(values)
        self._group_scales = FileRows(group_scales) if group_scales else None
        self._factors = torch.tensor([float(factor.read()) for factor in factors])

    def prefetch(self, rows: RowNumbers) -> None:
        self._values.prefetch(rows)
        if self._group_scales:
            self._group_scales.prefetch(rows)

    def read(self, rows: RowNumbers) -> Tensor:
        values = self._values.read(rows)
        if not len(self._factors):
            return values.float()
        factors = self._factors[self._values.shards_of(rows), None]
        if self._group_scales:
            return Matrix(NVFP4, values, self._group_scales.read(rows), super_scales=factors).float()
        return values.float() * factors


class _GgufTable:
    def __init__(self, view: View) -> None:
        self._view = view
        self._bytes = FileRows([view.row_bytes])

    def prefetch(self, rows: RowNumbers) -> None:
        self._bytes.prefetch(rows)

    def read(self, rows: RowNumbers) -> Tensor:
        return self._view.unpacked(self._bytes.read(rows), torch.from_numpy(rows)).float()


class _Repeated:
    """A few rows in memory, which stand for all."""

    def __init__(self, rows: StoredTensor) -> None:
        self._rows = rows.read().float().cpu()

    def prefetch(self, rows: RowNumbers) -> None:
        pass

    def read(self, rows: RowNumbers) -> Tensor:
        return self._rows[rows % len(self._rows)]


def _plane(
    source: FileSource, shards: Sequence[str], kind: str, width: int, dtypes: Sequence[torch.dtype]
) -> list[FileTensor]:
    """Returns one tensor of each shard, which has a row for each of the shard's. All have the first one's type."""
    tensors = []
    for shard in shards:
        tensor = source.tensor(f"{shard}.{kind}", (*source.shape(f"{shard}.weight")[:1], width), dtypes)
        assert isinstance(tensor, FileTensor)
        tensors.append(tensor)
        dtypes = [tensor.dtype]
    return tensors


def _factor(source: FileSource, *names: str) -> StoredTensor:
    """Returns the first of these tensors that is stored. It must be one number, in a shape of any rank."""
    for name in names:
        if source.dtype(name) and set(source.shape(name)) <= {1}:
            return source.tensor(name, source.shape(name))
    raise LoadError(f"{names[-1]} is missing or is not a single number, and moonlet reads no other quantized table.")
