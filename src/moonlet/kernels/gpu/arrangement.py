"""How weights lie on a GPU. Quantized ones take the bytes of their `Matrix`, in another order.

Codes are arranged so that one shift and one mask of a 32-bit word give two neighbouring inputs, each in its own half,
and so that a thread needs only whole words. Four words make a span. Of 4-bit codes, that is 32 inputs:

                  low half          high half
    word 0     0   8  16  24  |  1   9  17  25
    word 1     2  10  18  26  |  3  11  19  27      and so on, where a thread takes one pair at a time

Whatever a group has (scales, offsets) is stored `[groups, outputs]`, which a tile reads in whole lines.
Both Triton's kernels and the floor read this layout, so either can take over from the other at any call.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix, pack_codes, unpack_codes
from moonlet.kernels.reference import Stack

_BY_GROUP = ("scales", "offsets", "super_scales", "super_minimums")


@dataclass(frozen=True)
class Arranged(Stack):
    adjacent_pairs: int  # See `Card.adjacent_pairs`.

    def matrix(self, index: int) -> Matrix:
        tensors = super().matrix(index).tensors
        for name, bits in code_bits(self.format).items():
            tensors[name] = pack_codes(self.codes(tensors[name], bits), bits).view(tensors[name].dtype)
        return Matrix(self.format, **tensors)

    def codes(self, rows: Tensor, bits: int) -> Tensor:
        """Returns a byte for each code in some `rows` of the values or the high bits, in the order of the inputs."""
        words, runs, pairs = _span_shape(bits, self.inputs, self.adjacent_pairs)
        codes = unpack_codes(rows.view(torch.uint8).flatten(0, -2), bits)
        in_order = codes.reshape(-1, words, 2, runs, pairs).permute(0, 3, 1, 4, 2)
        return in_order.reshape(*rows.shape[:-1], self.inputs)


def arrange(device: torch.device, matrices: Iterable[Matrix], count: int, gated: bool, adjacent_pairs: int) -> Arranged:
    def room(name: str, like: Tensor) -> Tensor:
        if name in _BY_GROUP:
            return torch.empty((count, *like.shape[::-1]), dtype=like.dtype, device=device).transpose(1, 2)
        return torch.empty((count, *like.shape), dtype=like.dtype, device=device)

    for index, matrix in zip(range(count), matrices, strict=True):
        if index == 0:
            tensors = {name: room(name, each) for name, each in matrix.tensors.items()}
        for name, each in _arranged_tensors(matrix.to(device), adjacent_pairs).items():
            tensors[name][index].copy_(each)
    assert not matrix.format.hadamard
    outputs = len(matrix.values) // (2 if gated else 1)
    return Arranged(matrix.format, tensors, gated, outputs, matrix.inputs, adjacent_pairs)


def code_bits(format: WeightFormat) -> dict[str, int]:
    """Returns the bits that a weight has in each tensor of codes."""
    planes = {"values": format.low_bits, "high": format.high_bits}
    return {name: bits for name, bits in planes.items() if bits and format.quantized}


def span(bits: int, inputs: int) -> int:
    """Returns the inputs in a span. It has fewer than four words, which is slower, only if rows would need padding."""
    return math.gcd(128 // bits, inputs)


def _span_shape(bits: int, inputs: int, adjacent_pairs: int) -> tuple[int, int, int]:
    """Returns the words in a span, the runs of adjacent pairs in a word, and the pairs in a run."""
    pairs = min(adjacent_pairs, 16 // bits)
    return span(bits, inputs) * bits // 32, 16 // bits // pairs, pairs


def _arranged_tensors(matrix: Matrix, adjacent_pairs: int) -> dict[str, Tensor]:
    tensors = matrix.tensors
    for name, bits in code_bits(matrix.format).items():
        words, runs, pairs = _span_shape(bits, matrix.inputs, adjacent_pairs)
        codes = unpack_codes(tensors[name].view(torch.uint8), bits)
        arranged = codes.reshape(-1, runs, words, pairs, 2).permute(0, 2, 4, 1, 3)
        tensors[name] = pack_codes(arranged.reshape(-1, matrix.inputs), bits).view(tensors[name].dtype)
    return tensors
