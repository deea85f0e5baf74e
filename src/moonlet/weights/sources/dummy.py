"""Random weights in the formats that a config implies, for benchmarks and for planning without the files."""

import copy
import math
import re
import zlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.formats import GROUP_SIZE, WeightFormat
from moonlet.kernels.interface import CPU
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import ALL, flattened
from moonlet.weights.source import Shape, Source, StoredMatrix, StoredTensor

_DEVIATION = 0.02
_ROW_STEP = 37
_OFFSETS = 2**20


class Dummy(Source):
    """Every tensor is a window on one run of random numbers, each row a little further along it.

    Drawing billions of numbers would take minutes, and the kernels cannot tell the difference.
    """

    def __init__(self, quantization: Mapping[str, Any], seed: int, device: torch.device = CPU) -> None:
        self._seed, self._device = seed, device
        self._noise: dict[torch.dtype, Tensor] = {}
        groups = list(quantization.get("config_groups", {}).values())
        self._packed = WeightFormat(groups[0]["weights"]["num_bits"]) if groups else None
        patterns = [
            entry[3:] if entry.startswith("re:") else re.escape(entry) + "$"
            for entry in quantization.get("ignore") or []
        ]
        self._left_alone = re.compile("|".join(patterns) or "(?!)")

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
        packable = len(shape) == 2 and shape[1] % GROUP_SIZE == 0 and not self._left_alone.match(module)
        format = self._packed if self._packed and packable else WeightFormat.floats(torch.bfloat16)
        return StoredMatrix(format, lambda rows: self._matrix(module, format, *flattened(shape)).cut(rows, ALL))

    def _matrix(self, module: str, format: WeightFormat, outputs: int, inputs: int) -> Matrix:
        if not format.quantized:
            return Matrix(format, self._window(module, outputs, inputs, format.dtype))
        # Scales of either sign, or the values' mean of -1/2 would give every output the same lean.
        scales = self._window(module, outputs, inputs // GROUP_SIZE, format.dtype) * (12**0.5 / 2**format.bits)
        values = self._window(module, outputs, inputs * format.bits // 8, torch.uint8)
        return Matrix(format, values.view(format.values_dtype), scales)

    def _window(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        needed = _OFFSETS + rows * _ROW_STEP + width
        if len(self._noise.get(dtype, ())) < needed:
            generator = torch.Generator().manual_seed(self._seed)
            if dtype == torch.uint8:
                self._noise[dtype] = torch.randint(256, (needed,), generator=generator, dtype=dtype).to(self._device)
            else:
                self._noise[dtype] = (torch.randn(needed, generator=generator) * _DEVIATION).to(self._device, dtype)
        return self._noise[dtype].as_strided((rows, width), (_ROW_STEP, 1), zlib.crc32(name.encode()) % _OFFSETS)
