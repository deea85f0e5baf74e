"""A GGUF file's tensors, and views that undo how the converter rearranged their rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moonlet.kernels.formats import ROW, WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.gguf.header import TensorInfo
from moonlet.weights.gguf.types import TYPES
from moonlet.weights.part import ALL, Shape, flattened
from moonlet.weights.source import StoredMatrix
from moonlet.weights.sources.safetensors import FileTensor

_WEIGHTS_PER_READ = 2**23  # unpacking takes a few bytes of memory for each weight


class GgufTensor(ABC):
    """A tensor that can be read by rows in its stored format, or whole as floats."""

    shape: Shape
    format: WeightFormat

    @abstractmethod
    def matrix(self, rows: slice) -> Matrix: ...

    def stored(self) -> StoredMatrix:
        return StoredMatrix(self.format, self.matrix)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.format.quantized else self.format.dtype

    def read(self) -> Tensor:
        matrix = self.matrix(ALL)
        return (matrix.float() if self.format.quantized else matrix.values).reshape(self.shape)


@dataclass
class View(GgufTensor):
    """Some rows of one tensor in the file, in any order."""

    record: TensorInfo
    shape: Shape
    format: WeightFormat
    stored_rows: Callable[[Tensor], Tensor] | None = None  # maps this view's row numbers to those in the file
    scale: "View | None" = None

    @classmethod
    def of(cls, record: TensorInfo) -> "View":
        return cls(record, record.shape, TYPES[record.type].format)

    def scaled(self, scale: "View") -> "View":
        """Adds NVFP4's second scale, of which each matrix of a stack has one."""
        return replace(self, format=replace(self.format, super_size=ROW, super_dtype=torch.float32), scale=scale)

    def matrix(self, rows: slice) -> Matrix:
        count, inputs = flattened(self.shape)
        numbers = range(count)[rows]
        step = max(1, _WEIGHTS_PER_READ // inputs) if self.format.quantized else count
        return Matrix.join([self._read(numbers[at : at + step]) for at in range(0, len(numbers), step)])

    def stored(self) -> StoredMatrix:
        on_disk = self.record.type.name, 8 * self.record.nbytes / math.prod(self.record.shape)
        return StoredMatrix(self.format, self.matrix, on_disk if self.format.quantized else None)

    def split(self, *sizes: int) -> list["View"]:
        """Splits the rows into runs of these sizes. In a stack, every matrix is split."""
        axis = 1 if len(self.shape) == 3 else 0
        whole = sum(sizes)

        def piece(start: int, size: int) -> View:
            shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
            return self._with_row_map(lambda rows: rows // size * whole + start + rows % size, shape)

        return [piece(sum(sizes[:n]), size) for n, size in enumerate(sizes)]

    def permuted(self, order: Tensor) -> "View":
        """Returns a view whose nth row is row `order[n]` of this one."""
        return self._with_row_map(order.__getitem__, self.shape)

    def _with_row_map(self, rows: Callable[[Tensor], Tensor], shape: Shape) -> "View":
        inner = self.stored_rows or (lambda rows: rows)
        return replace(self, shape=shape, stored_rows=lambda numbers: inner(rows(numbers)))

    @property
    def row_bytes(self) -> FileTensor:
        """The whole tensor in the file, as the bytes of each row."""
        record = self.record
        num_rows = math.prod(record.shape) // flattened(self.shape)[1]
        return FileTensor(record.path, record.offset, torch.uint8, (num_rows, record.nbytes // num_rows))

    def _read(self, rows: range) -> Matrix:
        data = self.row_bytes.read()
        numbers = torch.arange(rows.start, rows.stop)
        if self.stored_rows:
            numbers = self.stored_rows(numbers)
            data = data.index_select(0, numbers)
        else:
            data = data[rows.start : rows.stop]
        return self.unpacked(data, numbers)

    def unpacked(self, data: Tensor, numbers: Tensor) -> Matrix:
        """`data` are those rows of `row_bytes` that have these numbers."""
        record = self.record
        unpack = TYPES[record.type].unpack
        if not unpack:
            return Matrix(self.format, data.view(self.format.dtype))
        parts = {name: part.reshape(len(data), -1) for name, part in unpack(data.view(-1, record.block_bytes)).items()}
        if self.scale:
            scales = self.scale.read().view(-1, 1)
            parts["super_scales"] = scales[numbers * len(scales) // self.row_bytes.shape[0]]
        return Matrix.from_codes(self.format, **parts) if "codes" in parts else Matrix(self.format, **parts)


class OffsetGain(GgufTensor):
    """A norm's gain in Gemma or Qwen3.5. The checkpoint has its distance from one, and the converter adds the one."""

    format = WeightFormat.floats(torch.float32)

    def __init__(self, view: View) -> None:
        self._view = view
        self.shape = view.shape

    def matrix(self, rows: slice) -> Matrix:
        return Matrix.of(self._view.read().float().view(self.shape[0], -1)[rows] - 1)


class JoinedRows(GgufTensor):
    """Small tensors, concatenated along their rows."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self.shape = sum(view.shape[0] for view in views), *views[0].shape[1:]
        self.format = WeightFormat.holding({view.format for view in views})

    def matrix(self, rows: slice) -> Matrix:
        return Matrix.join([view.matrix(ALL).widen(self.format) for view in self._views]).cut(rows, ALL)


class StackedFrames(GgufTensor):
    """A patch embedding's kernel, `[outputs, channels, frames, height, width]`, which GGUF stores frame by frame."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self.shape = *views[0].shape[:2], len(views), *views[0].shape[2:]
        self.format = WeightFormat.holding({WeightFormat.floats(view.dtype) for view in views})

    def matrix(self, rows: slice) -> Matrix:
        return Matrix.of(torch.stack([view.read().to(self.dtype) for view in self._views], dim=2).flatten(1)[rows])
