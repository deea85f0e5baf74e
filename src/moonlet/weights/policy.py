"""Decides each weight's format and where it lives. The loader and the planner both ask here."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, NamedTuple

import torch

from moonlet.config.engine import EngineConfig
from moonlet.kernels.formats import E2M1, FLOAT32, GROUP_SIZE, INT4, INT5, INT8, WeightFormat, for_rounded_activations
from moonlet.kernels.interface import CPU, CPU_DEFAULT, EXACT, Precision
from moonlet.kernels.platform import Platform

# The values of --quantization that quantize while loading.
QUANTIZED: dict[str | None, WeightFormat] = {"int8": INT8, "int4": INT4}


class Placement(NamedTuple):
    memory: Literal["gpu", "ram", "disk"]  # where a weight lives
    backend: Literal["cpu", "gpu"]  # whose kernels multiply it

    @classmethod
    def on(cls, platform: Platform) -> "Placement":
        return cls("gpu" if platform.is_gpu else "ram", "gpu" if platform.gpu_kernels else "cpu")


ON_CPU = Placement("ram", "cpu")
ON_DISK = Placement("disk", "cpu")


class Offload(NamedTuple):
    """Says which of a rank's routed experts do not live with the rest of its weights."""

    cpu_layers: int = 0  # the CPU multiplies the experts of this many layers, from the first
    cache_bytes: int = 0  # if this is set, those experts are on disk, with a cache of this size in RAM


class Role(Enum):
    """What a weight is used for, which decides how far it may be quantized."""

    LINEAR = auto()
    EXPERT = auto()
    ATTENTION = auto()  # in a mixture of experts, where it is a small part of the weights but used by every token
    VALUES = auto()  # attention's v_proj: 3% of a layer's active weights, but on Granite a third of what int4 loses
    SENSITIVE = auto()  # needs at least int8
    ESTIMATE = auto()  # a coarser copy of a sensitive weight, which is read first where that pays
    ROUTER = auto()  # keeps every bit, since a rounding error changes which experts run
    ENCODER = auto()  # of images or audio
    UNQUANTIZED = auto()

    @property
    def stored_as_floats(self) -> bool:
        """Whether quantizing tools leave such a weight alone."""
        return self in (Role.ROUTER, Role.ENCODER, Role.UNQUANTIZED)


class FormatChoice(NamedTuple):
    format: WeightFormat
    quantizes: bool  # the stored values are rounded to the format; otherwise it holds them as they are


@dataclass(frozen=True)
class Policy:
    platform: Platform = field(default_factory=lambda: Platform(CPU))
    precision: Precision = CPU_DEFAULT
    dtype: torch.dtype | None = None  # for float weights; None keeps 16-bit ones and narrows float32
    quantization: WeightFormat | None = None  # the most bits for the matrices that may be quantized
    quantize_encoders: bool = False
    offload: Offload = field(default_factory=Offload)
    is_implied: bool = False  # `quantization` comes from a calibrated checkpoint, and not from a flag

    @classmethod
    def of(cls, settings: EngineConfig, gpu: bool) -> "Policy":
        """A plan may be for a GPU that this machine does not have."""
        platform = Platform.of(torch.device("cuda") if gpu else CPU, settings.device.kernels)
        dtype = None if settings.model.dtype == "auto" else getattr(torch, settings.model.dtype)
        precision = _precision(platform, dtype, eight_bit_cache=settings.cache.kv_cache_dtype != "auto")
        quantization = QUANTIZED.get(settings.model.quantization)
        return cls(platform, precision, dtype, quantization, settings.model.quantize_towers)

    def for_calibrated(self) -> "Policy":
        """Whatever `moonlet quantize` has not stored, such as the head's int4 copy, is made as under int4."""
        if self.quantization or self.precision == EXACT:
            return self
        return replace(self, quantization=INT4, is_implied=True)

    @property
    def home(self) -> Placement:
        """Where the KV cache, the activations and all weights that are not offloaded are."""
        return Placement.on(self.platform)

    @property
    def adapter_dtype(self) -> torch.dtype:
        """Beside int4, 16-bit adapters would be a third of what a CPU's batch reads, and int8 rounds far less."""
        if self.platform.gpu_kernels or self.precision == EXACT:
            return self.precision.activations
        return torch.int8 if self.quantization == INT4 else torch.bfloat16

    def placement(self, expert_layer: int | None = None) -> Placement:
        """`expert_layer` is given for routed experts. Moving them changes neither their format nor the results."""
        if expert_layer is None or expert_layer >= self.offload.cpu_layers:
            return self.home
        return ON_DISK if self.offload.cache_bytes else ON_CPU

    def choose_format(
        self, role: Role, stored: Set[WeightFormat], inputs: int, input_step: int, output_step: int
    ) -> FormatChoice:
        """Chooses one format for a stack of matrices that are stored in the formats `stored`.

        Their inputs are cut at multiples of `input_step`, and their outputs joined at multiples of `output_step`.
        A stored format is kept without loss, unless --quantization asks for less.
        """
        if not any(each.quantized for each in stored):
            lossless = WeightFormat.holding(stored)
        elif role is Role.ROUTER:
            lossless = FLOAT32
        else:
            lossless = WeightFormat.holding({each.divisible(output_step, input_step) for each in stored})

        if any(each.hadamard for each in stored) and not self._rounds_activations and inputs % GROUP_SIZE == 0:
            return self._without_hadamard(role)
        limit = self._quantized_format(role)
        if limit and inputs % GROUP_SIZE == 0 and _exceeds(lossless, limit):
            return FormatChoice(for_rounded_activations(limit) if self._rounds_activations else limit, quantizes=True)
        if lossless.quantized:
            return FormatChoice(lossless, quantizes=False)
        return FormatChoice(self._float_format(role, lossless.dtype), quantizes=False)

    @property
    def _rounds_activations(self) -> bool:
        """A CPU multiplies quantized weights by int8 activations, unless it is to be exact."""
        return not self.platform.gpu_kernels and self.precision != EXACT

    def _without_hadamard(self, role: Role) -> FormatChoice:
        """Only kernels that round activations also transform them. For others, the weights are transformed back.

        They then lie on no grid. int8 keeps what calibration has gained, and rounding to 4 bits again loses it.
        """
        limit = None if self.is_implied else self._quantized_format(role)
        if limit is None and self.precision == EXACT:
            return FormatChoice(self._float_format(role, torch.float32), quantizes=False)
        return FormatChoice(limit or INT8, quantizes=True)

    def _float_format(self, role: Role, stored: torch.dtype) -> WeightFormat:
        if role is Role.ROUTER or self.dtype == torch.float32:
            return WeightFormat.floats(stored, exact=True)  # kernels widen in registers, so 16 bits lose nothing
        return WeightFormat.floats(self.dtype or (torch.bfloat16 if stored == torch.float32 else stored))

    def _quantized_format(self, role: Role) -> WeightFormat | None:
        if role.stored_as_floats:
            return INT8 if role is Role.ENCODER and self.quantize_encoders else None
        if self.quantization is None:
            return None
        if role is Role.ATTENTION and self.quantization == INT4 and self._rounds_activations:
            return INT5
        if role is Role.VALUES:
            return INT8 if self.quantization == INT4 else None
        if role is Role.SENSITIVE or (role is Role.ESTIMATE and not self._rounds_activations):
            return INT8
        return self.quantization


def _exceeds(stored: WeightFormat, limit: WeightFormat) -> bool:
    """FP8 is not int8, and FP4 is not int4, so these are quantized again too when the flag names their width."""
    is_float = stored.fp8 or stored.table == E2M1
    return stored.bits > limit.bits or (is_float and stored.bits == limit.bits)


def _precision(platform: Platform, dtype: torch.dtype | None, eight_bit_cache: bool) -> Precision:
    if platform.gpu_kernels:
        if dtype not in (torch.float16, torch.float32):
            dtype = torch.bfloat16 if platform.is_gpu else torch.float16  # Triton's interpreter has no bfloat16
        return Precision(dtype, torch.float8_e4m3fn if eight_bit_cache else dtype)
    if dtype == torch.float32:
        return EXACT
    if eight_bit_cache:
        return CPU_DEFAULT._replace(cache=torch.float8_e4m3fn)  # the backend takes int8 instead where that suits
    return CPU_DEFAULT
