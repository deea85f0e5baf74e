"""The configs of GPTQ, AWQ and AutoRound."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from moonlet.kernels.formats import ROW, WeightFormat
from moonlet.weights.config_schema import JsonConfig, OneOrMoreNames, PositiveInt
from moonlet.weights.quantization.scheme import (
    INTEGER_BITS,
    MXFP4,
    NVFP4,
    GroupSize,
    QuantizationConfig,
    Scheme,
    declared_sizes,
    patterns_containing,
    unsupported,
)

_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_AUTO_ROUND_FLOATS = {"mx_fp": MXFP4, "nv_fp": NVFP4}  # by the start of `data_type`


class ModuleOverrides(JsonConfig):
    """Settings for some modules. What is not set here is as for the rest."""

    group_size: GroupSize | list[GroupSize] | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None


class IntegerConfig(QuantizationConfig):
    """The keys that the three tools share. `w_bit` and `q_group_size` are AutoAWQ's older spellings."""

    bits: PositiveInt | None = None
    w_bit: PositiveInt = 4
    group_size: GroupSize | None = None
    q_group_size: GroupSize = 128
    sym: bool = False
    modules_to_not_convert: OneOrMoreNames | None = None

    @property
    def weight_bits(self) -> int:
        return self.bits or self.w_bit

    def shared_scheme(self, overrides: Sequence[ModuleOverrides] = ()) -> Scheme:
        if self.weight_bits not in INTEGER_BITS:
            raise unsupported(f"quantized to {self.weight_bits} bits")
        size = self.group_size or self.q_group_size
        symmetric = self.sym and all(each.sym is not False for each in overrides)
        return Scheme(
            group_sizes=declared_sizes([size, *(each.group_size for each in overrides)]),
            symmetric=symmetric,
            format=WeightFormat(self.weight_bits, torch.float16, max(size, ROW), offsets=None if symmetric else "zero"),
            unquantized=patterns_containing(self.modules_to_not_convert),
        )


class GptqConfig(IntegerConfig):
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    desc_act: bool = True
    static_groups: bool = False
    dynamic: dict[str, ModuleOverrides | bool | str] = {}  # by pattern; one that starts with "-:" excludes modules

    def scheme(self) -> Scheme:
        format = "marlin" if self.is_marlin_format else self.checkpoint_format or self.format or "gptq"
        if format.lower() not in _GPTQ_VERSIONS:
            raise unsupported(f"GPTQ in the format {format}")
        overrides = [each for each in self.dynamic.values() if isinstance(each, ModuleOverrides)]
        return replace(
            self.shared_scheme(overrides),
            gptq_version=_GPTQ_VERSIONS[format.lower()],
            desc_act=any(map(self._scatters_groups, [ModuleOverrides(), *overrides])),
            unquantized=tuple(pattern.removeprefix("-:") for pattern in self.dynamic if pattern.startswith("-:")),
        )

    def _scatters_groups(self, overrides: ModuleOverrides) -> bool:
        desc_act = self.desc_act if overrides.desc_act is None else overrides.desc_act
        static_groups = self.static_groups if overrides.static_groups is None else overrides.static_groups
        return desc_act and not static_groups


class AwqConfig(IntegerConfig):
    version: str | None = None
    format: str | None = None

    def scheme(self) -> Scheme:
        layout = (self.version or self.format or "gemm").lower()
        if layout != "gemm":
            raise unsupported(f"AWQ in the layout {layout}")
        if self.weight_bits != 4:
            raise unsupported("AWQ of other than 4 bits")
        return self.shared_scheme()


class AutoRoundConfig(IntegerConfig):
    packing_format: str | None = None
    backend: str | None = None
    data_type: str = "int"
    extra_config: dict[str, ModuleOverrides | bool | str] = {}
    block_name_to_quantize: str | list[OneOrMoreNames] = ""
    rotation_config: Any = None
    hadamard_config: Any = None

    def scheme(self) -> Scheme:
        packing = self.packing_format or self.backend or "auto_round:auto_gptq"
        if "mlx" in packing:
            raise unsupported(f"AutoRound in the packing {packing}")
        if self.rotation_config or self.hadamard_config:
            raise unsupported("AutoRound with rotations")
        scheme = self.shared_scheme([each for each in self.extra_config.values() if isinstance(each, ModuleOverrides)])
        blocks = self.block_name_to_quantize or ""
        names = blocks.split(",") if isinstance(blocks, str) else map(str, blocks)
        outside_blocks = f"(?!{'|'.join(map(re.escape, names))})"
        return replace(
            scheme,
            gptq_version=1 if "gptq" in packing and "gptqmodel" not in packing else 2,
            format=_AUTO_ROUND_FLOATS.get(self.data_type[:5], scheme.format),
            unquantized=(outside_blocks,),
        )
