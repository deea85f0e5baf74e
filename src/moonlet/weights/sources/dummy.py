"""Random weights in the formats that a config implies, for benchmarks and for planning without the files."""

import contextlib
import copy
import math
import re
import zlib
from types import SimpleNamespace

import torch
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE, WeightFormat
from moonlet.kernels.interface import CPU
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import ALL, flattened
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.source import Shape, Source, StoredMatrix, StoredTensor

_DEVIATION = 0.02
_ROW_STEP = 37
_OFFSETS = 2**20


class Dummy(Source):
    """Every tensor is a window on one run of random numbers, each row a little further along it.

    Drawing billions of numbers would take minutes, and the kernels cannot tell the difference.
    """

    def __init__(self, scheme: Scheme | None, seed: int, device: torch.device = CPU) -> None:
        scheme = scheme or Scheme()
        self._seed, self._device, self._packed = seed, device, scheme.format
        self._noise: dict[torch.dtype, Tensor] = {}
        self._left_alone = []
        for pattern in (".*(lm_head|embed)", *scheme.left_alone):
            with contextlib.suppress(re.error):
                self._left_alone.append(re.compile(pattern))

    def unquantized(self) -> "Dummy":
        plain = copy.copy(self)
        plain._packed = None
        return plain

    def tensor(self, name: str, shape: Shape) -> StoredTensor:
        def read() -> Tensor:
            if len(shape) == 1 and name.endswith("weight"):  # a norm's gain
                return torch.ones(shape)
            return self._window(name, math.prod(shape[:-1]), shape[-1], torch.bfloat16).reshape(shape)

        return SimpleNamespace(dtype=torch.bfloat16, shape=shape, read=read)

    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        packable = len(shape) == 2 and shape[1] % GROUP_SIZE == 0
        packable = packable and not any(pattern.match(module) for pattern in self._left_alone)
        format = self._packed if self._packed and packable else WeightFormat.floats(torch.bfloat16)
        return StoredMatrix(format, lambda rows: self._matrix(module, format, *flattened(shape)).cut(rows, ALL))

    def _matrix(self, module: str, format: WeightFormat, outputs: int, inputs: int) -> Matrix:
        if not format.quantized:
            return Matrix(format, self._window(module, outputs, inputs, format.dtype))
        spread = _DEVIATION if format.fp8 else 3 if format.table else 2**format.bits / 12**0.5  # of the levels

        def made_up(name: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
            if name in ("values", "high"):
                return self._window(module, *shape, dtype if format.fp8 else torch.uint8).view(dtype)
            if name == "scales":  # of either sign, or the levels' mean of -1/2 would give every output the same lean
                return (self._window(module, *shape, torch.float32) / spread).to(dtype)
            return torch.full(shape, 2 ** (format.bits - 1) if name == "offsets" else 1, device=self._device).to(dtype)

        return Matrix(format, **{name: made_up(name, *kind) for name, kind in format.tensors(outputs, inputs).items()})

    def _window(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        needed = _OFFSETS + rows * _ROW_STEP + width
        if len(self._noise.get(dtype, ())) < needed:
            generator = torch.Generator().manual_seed(self._seed)
            if dtype == torch.uint8:
                self._noise[dtype] = torch.randint(256, (needed,), generator=generator, dtype=dtype).to(self._device)
            else:
                self._noise[dtype] = (torch.randn(needed, generator=generator) * _DEVIATION).to(self._device, dtype)
        return self._noise[dtype].as_strided((rows, width), (_ROW_STEP, 1), zlib.crc32(name.encode()) % _OFFSETS)
