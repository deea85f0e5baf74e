"""The config of compressed-tensors, which llm-compressor writes."""

import re
from dataclasses import replace

from moonlet.kernels.formats import ROW, WeightFormat
from moonlet.weights.config_schema import JsonConfig, OneOrMoreNames, PositiveInt, as_list
from moonlet.weights.quantization.scheme import (
    FP8,
    INTEGER_BITS,
    MXFP4,
    NVFP4,
    BlockShape,
    GroupSize,
    QuantizationConfig,
    Scheme,
    declared_sizes,
    narrowest,
    unsupported,
)

_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
_FOLDED_LOCATIONS = ("weight_input", "weight_output")  # a rotation that is folded into the weights needs nothing more


class CompressedWeights(JsonConfig):
    type: str = "int"
    num_bits: PositiveInt = 8
    symmetric: bool = True
    group_size: GroupSize | None = None
    block_structure: BlockShape | None = None

    def weight_format(self) -> WeightFormat:
        size = self.block_structure[1] if self.block_structure else max(self.group_size or ROW, ROW)
        if self.type == "int" and self.num_bits in INTEGER_BITS:
            return WeightFormat(self.num_bits, group_size=size, offsets=None if self.symmetric else "zero")
        if self.type == "float" and self.num_bits == 8:
            return replace(FP8, group_size=size)
        if self.type == "float" and self.num_bits == 4:
            return NVFP4 if size == NVFP4.group_size else MXFP4
        raise unsupported(f"compressed-tensors with {self.type}{self.num_bits} weights")


class CompressedGroup(JsonConfig):
    weights: CompressedWeights | None = None
    format: str | None = None


class SparsityConfig(JsonConfig):
    format: str = "dense"


class TransformTarget(JsonConfig):
    location: str | None = None


class TransformGroup(JsonConfig):
    apply: list[TransformTarget] = []


class TransformConfig(JsonConfig):
    config_groups: dict[str, TransformGroup] = {}


class CompressedTensorsConfig(QuantizationConfig):
    format: str | None = None
    config_groups: dict[str, CompressedGroup] = {}
    ignore: OneOrMoreNames | None = None
    sparsity_config: SparsityConfig | None = None
    transform_config: TransformConfig | None = None

    def scheme(self) -> Scheme:
        self._check_supported()
        weights = [group.weights for group in self.config_groups.values() if group.weights]
        formats = [each.weight_format() for each in weights]
        return Scheme(
            group_sizes=declared_sizes(format.group_size for format in formats),
            block_rows=next((each.block_structure[0] for each in weights if each.block_structure), 128),
            format=narrowest(formats),
            unquantized=tuple(map(_pattern_of, as_list(self.ignore))),
        )

    def _check_supported(self) -> None:
        if self.sparsity_config and self.sparsity_config.format != "dense":
            raise unsupported(f"compressed-tensors with the sparse format {self.sparsity_config.format}")
        for transform in self.transform_config.config_groups.values() if self.transform_config else ():
            if any(target.location not in _FOLDED_LOCATIONS for target in transform.apply):
                raise unsupported("compressed-tensors with transforms of activations")
        for group in self.config_groups.values():
            format = group.format or self.format
            if group.weights and format not in _FORMATS:
                raise unsupported(f"compressed-tensors in the format {format}")


def _pattern_of(target: str) -> str:
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"
