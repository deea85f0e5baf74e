"""Hands a network its weights by name: sliced, quantized and packed one matrix at a time.

A network is built twice. The first time its loader only surveys: it checks every name and shape
against the headers and adds up the memory, so that a fault shows before the long wait.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import GROUP_SIZE, Matrix
from moonlet.weights.rank import Rank
from moonlet.weights.source import FLOATS, INT4, INT8, Shape, Source

ALL = slice(None)
_BITS = {INT8: 8, INT4: 4}


@dataclass(frozen=True)
class Part:
    """Some rows and inputs of a stored matrix."""

    module: str
    shape: Shape
    outputs: slice = field(default_factory=lambda: ALL)
    inputs: slice = field(default_factory=lambda: ALL)
    index: int | None = None  # which matrix, when the tensor stacks one per expert
    transposed: bool = False

    @property
    def size(self) -> tuple[int, int]:
        rows, *inputs = self.shape if self.index is None else self.shape[1:]
        size = len(range(rows)[self.outputs]), len(range(math.prod(inputs))[self.inputs])
        return size[::-1] if self.transposed else size

    @property
    def keeps_groups(self) -> bool:
        """Whether its inputs are whole quantization groups of the stored matrix."""
        return not (self.transposed or (self.inputs.start or 0) % GROUP_SIZE or (self.inputs.stop or 0) % GROUP_SIZE)


class Piece(NamedTuple):
    """The bytes of one weight."""

    held: int
    proper: int  # without what widening or a second copy adds
    read: float  # for a decoded token, on average


@dataclass(frozen=True)
class Loader:
    source: Source
    ops: Ops
    dtype: torch.dtype | None = None  # for float weights; None keeps 16-bit ones and narrows float32
    quantized: torch.dtype | None = None  # INT8 or INT4, for the float matrices that allow it
    rank: Rank = field(default_factory=Rank)
    surveying: bool = False
    report: Callable[[Piece], object] = lambda piece: None
    use: float = 1.0  # the share of these weights that a decoded token reads
    again: bool = False  # these weights are a second copy
    prefix: str = ""

    def at(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def unquantized(self) -> "Loader":
        return replace(self, source=self.source.unquantized(), quantized=None)

    def at_least_int8(self) -> "Loader":
        return replace(self, quantized=self.quantized and INT8)

    def finer(self) -> "Loader":
        """One step up: int8 for int4, and floats for int8."""
        return replace(self, quantized=INT8 if self.quantized == INT4 else None)

    def exact(self) -> "Loader":
        """For weights that must keep every stored bit."""
        return replace(self.unquantized(), dtype=torch.float32)

    @property
    def estimating(self) -> bool:
        return self.surveying and self.source.made_up

    def used(self, share: float) -> "Loader":
        return replace(self, use=self.use * share)

    def copied(self) -> "Loader":
        return replace(self, again=True)

    def alone(self) -> "Loader":
        """For a part that is not split, and that decoding text does not read."""
        return replace(self, rank=Rank(), use=0)

    def skip(self, *parts: Part) -> None:
        """Leave these matrices to other ranks."""
        self.ignore(*(f"{part.module}." for part in parts))

    def ignore(self, *names: str) -> None:
        for name in names:
            self.source.ignore(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small tensor, such as a norm's weight or a bias, in float32."""
        stored = self.source.check_tensor(self.prefix + name, shape)
        self._report(4 * math.prod(shape), stored.itemsize * math.prod(shape))
        if self.surveying:
            return torch.zeros(()).expand(shape)
        return self.source.tensor(self.prefix + name, shape).to(self.ops.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int, tokens: slice = ALL) -> Tensor:
        """An embedding table as it is stored. On a CPU it stays in its file, and only rows in use take memory."""
        stored, table = self.source.check_tensor(self.prefix + name, shape), torch.zeros(()).expand(shape)[tokens]
        self.used(0)._report(stored.itemsize * table.numel())
        return table if self.surveying else self.source.tensor(self.prefix + name, shape)[tokens].to(self.ops.device)

    def pack(self, *stack: Sequence[Part], gated: bool = False, count: int | None = None) -> Any:
        """A weight for the backend. Each matrix of the stack is the rows of its parts, joined.

        An estimate may give just one, and a `count`.
        """
        sizes = [part.size for part in stack[0]]
        rows, inputs = sum(size[0] for size in sizes), sizes[0][1]
        stored = self._stored([part for parts in stack for part in parts])
        dtype, alike = self._format(stored, stack[0][0]), len(stored) == 1
        bits = _BITS[dtype] + 16 / GROUP_SIZE if dtype in _BITS else 8 * dtype.itemsize

        def matrix(parts: Sequence[Part]) -> Matrix:
            self._report(int(rows * inputs * bits / 8))
            joined = Matrix.join([self._convert(part, dtype, alike).to(self.ops.device) for part in parts])
            return replace(joined, exact=self.dtype == torch.float32)

        if self.surveying:
            return self._report(int(rows * inputs * bits / 8) * (count or len(stack)))
        return self.ops.pack(map(matrix, stack), len(stack), gated)

    def _report(self, held: int, proper: int | None = None) -> None:
        self.report(Piece(held, 0 if self.again else proper or held, held * self.use))

    def format_of(self, part: Part) -> torch.dtype:
        """What `pack` holds this in."""
        return self._format(self._stored([part]), part)

    def _format(self, stored: set[torch.dtype], first: Part) -> torch.dtype:
        # Formats only differ in unusual checkpoints; float32 holds any of them without loss.
        dtype = next(iter(stored)) if len(stored) == 1 else torch.float32
        if dtype not in FLOATS:
            if first.keeps_groups:
                return dtype  # quantized on disk, and never requantized
            dtype = torch.float32
        elif self.quantized and first.size[1] % GROUP_SIZE == 0:
            return self.quantized
        if self.dtype == torch.float32:
            return dtype  # widening happens in registers, so 16 stored bits lose nothing
        return self.dtype or (torch.bfloat16 if dtype == torch.float32 else dtype)

    def _stored(self, parts: Sequence[Part]) -> set[torch.dtype]:
        return {self.source.check_matrix(self.prefix + part.module, part.shape) for part in parts}

    def _convert(self, part: Part, dtype: torch.dtype, alike: bool) -> Matrix:
        """Unless all parts of the stack are stored `alike`, all are converted, so that they end in one form."""
        matrix = self.source.matrix(self.prefix + part.module, part.shape)
        if part.index is not None:
            matrix = Matrix(matrix.values[part.index].view(part.shape[1:]))
        if matrix.scales is not None and not part.keeps_groups:
            matrix = Matrix(matrix.cut(part.outputs, ALL).float()).cut(ALL, part.inputs)
        else:
            matrix = matrix.cut(part.outputs, part.inputs)
        if matrix.values.dtype == dtype and alike and not part.transposed:
            return matrix
        weights = matrix.values if matrix.scales is None else matrix.float()
        weights = weights.T if part.transposed else weights
        return self.ops.quantize_weights(weights, _BITS[dtype]) if dtype in _BITS else Matrix(weights.to(dtype))
