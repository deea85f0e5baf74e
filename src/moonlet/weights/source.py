"""Where a loader gets its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moonlet.errors import LoadError
from moonlet.kernels.matrix import GROUP_SIZE, Matrix
from moonlet.weights.formats import from_fp8, from_packed
from moonlet.weights.sources.safetensors import Entry

Shape = tuple[int, ...]

# The type of a `Matrix`'s values, which tells its format.
INT8, INT4 = torch.int8, torch.uint8
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Source(ABC):
    """The `check` methods look at headers only. A module is a tensor's name without `.weight`."""

    made_up = False  # then all experts are alike, and there is nothing to check

    @abstractmethod
    def check_tensor(self, name: str, shape: Shape) -> torch.dtype: ...

    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> Tensor: ...

    @abstractmethod
    def check_matrix(self, module: str, shape: Shape) -> torch.dtype:
        """The type of the values that `matrix` will return."""

    @abstractmethod
    def matrix(self, module: str, shape: Shape) -> Matrix:
        """The module's weights with all dimensions after the first as the inputs."""

    def unquantized(self) -> "Source":
        """The source for weights that quantizing tools leave alone. Only made-up weights need telling."""
        return self

    def ignore(self, prefix: str) -> None:  # noqa: B027
        """Declare that tensors whose names start so are not needed."""

    def check_all_used(self) -> None:  # noqa: B027
        """Raise if there is a tensor that was neither asked for nor ignored."""


class Stored(Source):
    """A checkpoint's tensors. One that is missing, misshapen or left over is an error.

    A matrix's format is told by the tensors that are there. Configs' lists of what was left unquantized are incomplete.
    """

    def __init__(self, entries: Mapping[str, Entry], quantization: Mapping[str, Any] | None = None) -> None:
        self._fp8_block: Any = (quantization or {}).get("weight_block_size")
        self._entries = entries
        self._unused = set(entries)
        self._ignored: set[str] = set()

    def check_tensor(self, name: str, shape: Shape) -> torch.dtype:
        return self._entry(name, shape, FLOATS).dtype

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return self._entry(name, shape, FLOATS).read()

    def check_matrix(self, module: str, shape: Shape) -> torch.dtype:
        values, scales = self._stored_as(module, shape)
        if values.dtype == torch.int32:
            return INT4 if values.shape[1] * 8 == shape[1] else INT8
        return torch.float32 if scales else values.dtype

    def matrix(self, module: str, shape: Shape) -> Matrix:
        values, scales = self._stored_as(module, shape)
        if scales is None:
            return Matrix(values.read().flatten(1))
        if values.dtype == torch.int32:
            return from_packed(values.read(), scales.read(), shape[1])
        return from_fp8(values.read(), scales.read(), self._fp8_block)

    def ignore(self, prefix: str) -> None:
        self._ignored.add(prefix)

    def check_all_used(self) -> None:
        lengths = {len(prefix) for prefix in self._ignored}  # there may be tens of thousands, of a few lengths
        if left := sorted(name for name in self._unused if not any(name[:n] in self._ignored for n in lengths)):
            others = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
            raise LoadError(f"The checkpoint holds {left[0]}{others}, which its config.json does not explain.")

    def _stored_as(self, module: str, shape: Shape) -> tuple[Entry, Entry | None]:
        """The values and their scales."""
        if packed := self._entries.get(f"{module}.weight_packed"):
            rows, inputs = shape[0], shape[-1]
            scales = self._entries.get(f"{module}.weight_scale")
            groups = scales.shape[-1] if scales and scales.shape else 1
            if inputs % (groups * GROUP_SIZE):
                raise LoadError(f"{module} has {groups} groups for {inputs} inputs; moonlet needs multiples of 32.")
            words = inputs // 4 if packed.shape[1:] == (inputs // 4,) else inputs // 8
            self._unused.discard(f"{module}.weight_shape")
            values = self._entry(f"{module}.weight_packed", (rows, words), (torch.int32,))
            return values, self._entry(f"{module}.weight_scale", (rows, groups), FLOATS)
        if self._fp8_block and f"{module}.weight_scale_inv" in self._entries:
            blocks = tuple(-(-size // block) for size, block in zip(shape, self._fp8_block, strict=True))
            values = self._entry(f"{module}.weight", shape, (torch.float8_e4m3fn,))
            return values, self._entry(f"{module}.weight_scale_inv", blocks, FLOATS)
        return self._entry(f"{module}.weight", shape, FLOATS), None

    def _entry(self, name: str, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise LoadError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if entry.shape != shape:
            raise LoadError(f"{name} has shape {list(entry.shape)}, but config.json calls for {list(shape)}.")
        if entry.dtype not in dtypes:
            raise LoadError(f"{name} is stored as {entry.dtype}, a format that moonlet does not read.")
        self._unused.discard(name)
        return entry
