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
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.source import Shape, Source, StoredMatrix, StoredTensor

_DEVIATION = 0.02
_ROW_STEP = 37  # each row of a tensor starts this much further along the random numbers
_START_OFFSETS = 2**20
_NEVER_QUANTIZED = ".*(lm_head|embed)"


class Dummy(Source):
    """Every tensor is a strided view of one run of random numbers.

    Generating billions of numbers would take minutes, and the kernels cannot tell the difference.
    """

    def __init__(self, scheme: Scheme | None, seed: int, device: torch.device = CPU) -> None:
        scheme = scheme or Scheme()
        self._seed = seed
        self._device = device
        self._quantized_format = scheme.format
        self._noise: dict[torch.dtype, Tensor] = {}
        self._unquantized_modules = []
        for pattern in (_NEVER_QUANTIZED, *scheme.unquantized):
            with contextlib.suppress(re.error):
                self._unquantized_modules.append(re.compile(pattern))

    def unquantized(self) -> "Dummy":
        source = copy.copy(self)
        source._quantized_format = None
        return source

    def tensor(self, name: str, shape: Shape) -> StoredTensor:
        def read() -> Tensor:
            if len(shape) == 1 and name.endswith("weight"):  # a norm's gain
                return torch.ones(shape)
            return self._random(name, math.prod(shape[:-1]), shape[-1], torch.bfloat16).reshape(shape)

        return SimpleNamespace(dtype=torch.bfloat16, shape=shape, read=read)

    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        format = self._format_of(module, shape)
        return StoredMatrix(format, lambda rows: self._matrix(module, format, *flattened(shape)).cut(rows, ALL))

    def _format_of(self, module: str, shape: Shape) -> WeightFormat:
        has_whole_groups = len(shape) in (2, 3) and shape[-1] % GROUP_SIZE == 0
        is_excluded = any(pattern.match(module) for pattern in self._unquantized_modules)
        if self._quantized_format and has_whole_groups and not is_excluded:
            return self._quantized_format
        return WeightFormat.floats(torch.bfloat16)

    def _matrix(self, module: str, format: WeightFormat, outputs: int, inputs: int) -> Matrix:
        if not format.quantized:
            return Matrix(format, self._random(module, outputs, inputs, format.dtype))
        tensors = {}
        for name, (shape, dtype) in format.tensors(outputs, inputs).items():
            if name in ("values", "high"):
                tensors[name] = self._random(module, *shape, dtype if format.fp8 else torch.uint8).view(dtype)
            elif name == "scales":
                # Scales have either sign. Otherwise the levels' mean of -1/2 would bias every output the same way.
                tensors[name] = (self._random(module, *shape, torch.float32) / _level_deviation(format)).to(dtype)
            else:
                value = 2 ** (format.bits - 1) if name == "offsets" else 1
                tensors[name] = torch.full(shape, value, device=self._device).to(dtype)
        return Matrix(format, **tensors)

    def _random(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        needed = _START_OFFSETS + rows * _ROW_STEP + width
        if len(self._noise.get(dtype, ())) < needed:
            generator = torch.Generator().manual_seed(self._seed)
            if dtype == torch.uint8:
                noise = torch.randint(256, (needed,), generator=generator, dtype=dtype)
            else:
                noise = torch.randn(needed, generator=generator) * _DEVIATION
            self._noise[dtype] = noise.to(self._device, dtype)
        start = zlib.crc32(name.encode()) % _START_OFFSETS
        return self._noise[dtype].as_strided((rows, width), (_ROW_STEP, 1), start)


def _level_deviation(format: WeightFormat) -> float:
    """Returns the standard deviation of the levels that random codes stand for."""
    if format.fp8:
        return _DEVIATION
    return 3 if format.table else 2**format.bits / math.sqrt(12)
