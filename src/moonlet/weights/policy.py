"""Which format each weight gets, and which place. The loader and the planner both ask here."""

from collections.abc import Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, NamedTuple

import torch

from moonlet.config.engine import EngineConfig
from moonlet.kernels.formats import FLOAT32, GROUP_SIZE, INT4, INT5, INT8, WeightFormat
from moonlet.kernels.interface import CPU_DEFAULT, EXACT, Precision

QUANTIZED: dict[str | None, WeightFormat] = {"int8": INT8, "int4": INT4}  # by --quantization


class Placement(NamedTuple):
    memory: Literal["gpu", "ram", "disk"]  # where a weight lives
    backend: Literal["cpu", "gpu"]  # whose kernels multiply it


ON_CPU, ON_DISK = Placement("ram", "cpu"), Placement("disk", "cpu")


class Offload(NamedTuple):
    """Which of a rank's routed experts do not live with the rest of it."""

    cpu_layers: int = 0  # the CPU multiplies those of the first so many layers
    cache_bytes: int = 0  # if any, they are on disk, and this much of them is in RAM


class Role(Enum):
    """What a network says of a weight."""

    LINEAR = auto()
    EXPERT = auto()
    ATTENTION = auto()  # beside experts, where it is a small part of the weights and every token meets it
    VALUES = auto()  # attention's: about 3% of a layer's active weights, but on Granite a third of what int4 loses
    SENSITIVE = auto()  # it needs int8 at least
    ESTIMATE = auto()  # a coarser copy of a sensitive weight, where reading that first pays
    ROUTER = auto()  # a rounding error changes which experts run, so it keeps every bit
    TOWER = auto()
    UNQUANTIZED = auto()

    @property
    def stored_as_floats(self) -> bool:
        """Quantizing tools leave these alone."""
        return self in (Role.ROUTER, Role.TOWER, Role.UNQUANTIZED)


@dataclass(frozen=True)
class Policy:
    home: Placement = ON_CPU  # of the cache and the activations
    precision: Precision = CPU_DEFAULT
    dtype: torch.dtype | None = None  # for float weights; None keeps 16-bit ones and narrows float32
    quantization: WeightFormat | None = None  # for the float matrices that allow it
    quantize_towers: bool = False
    offload: Offload = Offload()  # noqa: RUF009, since it is a tuple

    @classmethod
    def of(cls, settings: EngineConfig, gpu: bool) -> "Policy":
        """Triton's interpreter stands for a GPU's backend, except that it cannot multiply bfloat16."""
        home = Placement("gpu" if gpu else "ram", "gpu" if gpu or settings.device.kernels == "triton" else "cpu")
        dtype = None if settings.model.dtype == "auto" else getattr(torch, settings.model.dtype)
        precision = EXACT if dtype == torch.float32 else CPU_DEFAULT
        if home.backend == "gpu":
            narrow = dtype if dtype in (torch.float16, torch.float32) else torch.bfloat16 if gpu else torch.float16
            precision = Precision(narrow, narrow if settings.cache.kv_cache_dtype == "auto" else torch.float8_e4m3fn)
        elif precision != EXACT and settings.cache.kv_cache_dtype != "auto":
            precision = precision._replace(cache=torch.float8_e4m3fn)  # the backend takes int8 where that suits
        return cls(home, precision, dtype, QUANTIZED.get(settings.model.quantization), settings.model.quantize_towers)

    def placement(self, layer: int | None = None) -> Placement:
        """`layer` is given for routed experts. Their format is that of their home, so they give its results."""
        if layer is None or layer >= self.offload.cpu_layers:
            return self.home
        return ON_DISK if self.offload.cache_bytes else ON_CPU

    def format(self, role: Role, stored: Set[WeightFormat], inputs: int, border: int, run: int) -> WeightFormat:
        """For a stack of matrices that are `stored` so.

        Their inputs are cut at multiples of `border`, and their outputs are joined at multiples of `run`.
        """
        if any(each.quantized for each in stored):  # on disk, and never again
            format = FLOAT32
            if role is not Role.ROUTER:
                format = WeightFormat.holding({each.divisible(run, border) for each in stored})
            if format.quantized:
                return format
        else:
            format = WeightFormat.holding(stored)
            rounds_inputs = self.home.backend == "cpu" and self.precision != EXACT
            if inputs % GROUP_SIZE == 0 and (rounded := self._quantized(role, rounds_inputs)):
                return replace(rounded, hadamard=rounds_inputs)
        dtype = format.dtype
        if role is Role.ROUTER or self.dtype == torch.float32:
            return WeightFormat.floats(dtype, exact=True)  # widening happens in registers, so 16 bits lose nothing
        return WeightFormat.floats(self.dtype or (torch.bfloat16 if dtype == torch.float32 else dtype))

    def _quantized(self, role: Role, rounds_inputs: bool) -> WeightFormat | None:
        if role.stored_as_floats:
            return INT8 if role is Role.TOWER and self.quantize_towers else None
        if role is Role.ATTENTION and self.quantization == INT4 and rounds_inputs:
            return INT5
        if role is Role.VALUES:
            return INT8 if self.quantization == INT4 else None
        if role is Role.SENSITIVE or (role is Role.ESTIMATE and not rounds_inputs):
            return self.quantization and INT8
        return self.quantization
