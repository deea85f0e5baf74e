"""Picks the typed config of a quantizing tool by its `quant_method`."""

from dataclasses import replace
from typing import Any

from moonlet.weights.config_schema import JsonConfig, parse_config
from moonlet.weights.quantization.calibrated import CALIBRATED, CalibratedConfig
from moonlet.weights.quantization.compressed_tensors import CompressedTensorsConfig
from moonlet.weights.quantization.floats import Fp8Config, ModelOptConfig, Mxfp4Config, QuarkConfig
from moonlet.weights.quantization.integers import AutoRoundConfig, AwqConfig, GptqConfig
from moonlet.weights.quantization.scheme import QuantizationConfig, Scheme, unsupported

_CONFIGS: dict[str, type[QuantizationConfig]] = {
    "auto-round": AutoRoundConfig,
    "awq": AwqConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "fp8": Fp8Config,
    "gptq": GptqConfig,
    "modelopt": ModelOptConfig,
    "mxfp4": Mxfp4Config,
    "quark": QuarkConfig,
}
_OTHER_SPELLINGS = {"intel/auto-round": "auto-round", "auto_round": "auto-round"}


class _Method(JsonConfig):
    quant_method: str = ""


def scheme_of(quantization: Any, file: str = "config.json", path: str = "quantization_config") -> Scheme:
    """`file` and `path` say where the quantization config came from, for error messages."""
    if not quantization:
        return Scheme()
    method = parse_config(quantization, _Method, file, path).quant_method.lower()
    if not method and "quant_algo" in quantization:  # ModelOpt does not always name itself
        method = "modelopt"
    method = _OTHER_SPELLINGS.get(method, method)
    if method == CALIBRATED:
        original = parse_config(quantization, CalibratedConfig, file, path).original
        return replace(scheme_of(original, file, f"{path}.original"), method=method, format=None)
    if method not in _CONFIGS:
        raise unsupported(f"quantized as {method or 'an unnamed format'}")
    config = parse_config(quantization, _CONFIGS[method], file, path)
    return replace(config.scheme(), method=method)
