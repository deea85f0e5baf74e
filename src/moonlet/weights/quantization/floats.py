"""The configs of the tools that write FP8 and FP4: DeepSeek's block FP8, gpt-oss's MXFP4, ModelOpt and Quark."""

from dataclasses import replace
from typing import Any

from msgspec import field

from moonlet.kernels.formats import ROW
from moonlet.weights.config_schema import JsonConfig, OneOrMoreNames
from moonlet.weights.quantization.scheme import (
    FP8,
    MXFP4,
    NVFP4,
    BlockShape,
    QuantizationConfig,
    Scheme,
    declared_sizes,
    narrowest,
    patterns_containing,
    patterns_of_globs,
    unsupported,
)

_USUAL_BLOCK = 128
_MODELOPT_FORMATS = {
    "NVFP4": NVFP4,
    "NVFP4_AWQ": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": replace(FP8, group_size=_USUAL_BLOCK),
}
_QUARK_FORMATS = {"fp4": MXFP4, "fp8_e4m3": FP8}


class Fp8Config(QuantizationConfig):
    weight_block_size: BlockShape | None = None
    modules_to_not_convert: OneOrMoreNames | None = None
    ignored_layers: OneOrMoreNames | None = None

    def scheme(self) -> Scheme:
        rows, size = self.weight_block_size or (1, ROW)
        return Scheme(
            group_sizes=declared_sizes([size]),
            block_rows=rows,
            format=replace(FP8, group_size=size),
            unquantized=patterns_containing(self.modules_to_not_convert or self.ignored_layers),
        )


class Mxfp4Config(QuantizationConfig):
    """gpt-oss's, in which only the experts are quantized."""

    def scheme(self) -> Scheme:
        return Scheme(format=MXFP4, unquantized=(r"(?!.*\.experts\.)",))


class ModelOptLayer(JsonConfig):
    quant_algo: str | None = None


class ModelOptConfig(QuantizationConfig):
    quant_algo: str | None = None
    quantized_layers: dict[str, ModelOptLayer] = {}  # set if the layers have different formats
    ignore: OneOrMoreNames | None = None
    exclude_modules: OneOrMoreNames | None = None

    def scheme(self) -> Scheme:
        named = [layer.quant_algo for layer in self.quantized_layers.values()] or [self.quant_algo]
        algorithms = sorted({name.upper() for name in named if name})
        for algorithm in algorithms:
            if algorithm not in _MODELOPT_FORMATS:
                raise unsupported(f"ModelOpt's {algorithm}")
        return Scheme(
            group_sizes=frozenset([_USUAL_BLOCK]),
            format=narrowest(_MODELOPT_FORMATS[algorithm] for algorithm in algorithms),
            unquantized=patterns_of_globs(self.ignore or self.exclude_modules),
        )


class QuarkWeights(JsonConfig):
    dtype: str


class QuarkLayer(JsonConfig):
    weight: QuarkWeights | list[Any] | None = None  # a list describes quantization in stages


class QuarkConfig(QuantizationConfig):
    global_quant_config: QuarkLayer = field(default_factory=QuarkLayer)
    layer_quant_config: dict[str, QuarkLayer] = {}
    exclude: OneOrMoreNames | None = None

    def scheme(self) -> Scheme:
        formats = []
        for layer in self.global_quant_config, *self.layer_quant_config.values():
            if not layer.weight:
                continue
            dtype = layer.weight.dtype if isinstance(layer.weight, QuarkWeights) else "quantization in stages"
            if dtype not in _QUARK_FORMATS:
                raise unsupported(f"Quark's {dtype}")
            formats.append(_QUARK_FORMATS[dtype])
        return Scheme(
            group_sizes=frozenset([_USUAL_BLOCK]),
            format=formats[0] if formats else None,
            unquantized=patterns_of_globs(self.exclude),
        )
