"""Which readers a checkpoint needs."""

from collections.abc import Callable

from moonlet.errors import LoadError
from moonlet.weights.checkpoint import Config
from moonlet.weights.readers import block_fp8, compressed_tensors, floats
from moonlet.weights.source import Reader

# By `quant_method`. Each takes the `quantization_config`, and gives a reader or else what it is that it cannot read.
_METHODS: dict[str, Callable[[Config], Reader | str]] = {
    "compressed-tensors": compressed_tensors.reader,
    "fp8": block_fp8.reader,
}
_SUPPORTED = "moonlet reads symmetric int4 and int8 compressed-tensors (pack-quantized) and block-scaled fp8"


def quantization_of(config: Config) -> Config:
    """The `quantization_config`, wherever it is nested."""
    nested = (quantization_of(value) for value in config.values() if isinstance(value, dict))
    return config.get("quantization_config") or next(filter(None, nested), {})


def readers_for(quantization: Config) -> list[Reader]:
    """A format that we lack is refused by name."""
    if not quantization:
        return [floats.read]
    method = quantization.get("quant_method") or quantization.get("quant_algo") or "an unnamed format"
    reader = _METHODS[method](quantization) if method in _METHODS else f"quantized as {method}"
    if isinstance(reader, str):
        raise LoadError(f"This checkpoint is {reader}; {_SUPPORTED}.")
    return [reader, floats.read]
