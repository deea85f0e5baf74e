"""The stored formats. Each reader is asked in turn whether a module's tensors are its own."""

from functools import partial

from moonlet.weights.readers import awq, eight_bits, floats, fp4, gptq, pack_quantized
from moonlet.weights.readers.scheme import Scheme
from moonlet.weights.source import FormatReader


def readers_for(scheme: Scheme) -> list[FormatReader]:
    formats = (gptq, awq, fp4, pack_quantized, eight_bits, floats)
    return [partial(format.read, scheme) for format in formats]
