"""The readers of the stored formats. Each is asked in turn whether a module's tensors are its own."""

from functools import partial

from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.readers import awq, calibrated, eight_bits, floats, fp4, gptq, pack_quantized
from moonlet.weights.source import FormatReader


def readers_for(scheme: Scheme) -> list[FormatReader]:
    modules = (calibrated, gptq, awq, fp4, pack_quantized, eight_bits, floats)  # the last takes whatever is left
    return [partial(module.read, scheme) for module in modules]
