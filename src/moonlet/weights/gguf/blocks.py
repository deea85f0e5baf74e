"""Takes ggml's blocks apart, without computing a weight.

Each function takes `[blocks, bytes]`, and gives the tensors of a `Matrix` with one row for each block. Those that
have to widen give `codes` and the other arguments of `Matrix.from_codes`.
"""

import torch
from torch import Tensor

from moonlet.weights.gguf.bits import fields, in_order, numbers

Parts = dict[str, Tensor]


def q4_0(blocks: Tensor) -> Parts:
    """IQ4_NL has the same layout."""
    scale, codes = blocks.split([2, 16], 1)
    return {"values": in_order(codes, 4, 16), "scales": numbers(scale)}


def q4_1(blocks: Tensor) -> Parts:
    scale, lowest, codes = blocks.split([2, 2, 16], 1)
    return {"values": in_order(codes, 4, 16), "scales": numbers(scale), "offsets": -numbers(lowest)}


def q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return {"values": in_order(low, 4, 16), "high": numbers(high, torch.uint8), "scales": numbers(scale)}


def q5_1(blocks: Tensor) -> Parts:
    scale, lowest, high, low = blocks.split([2, 2, 4, 16], 1)
    codes = {"values": in_order(low, 4, 16), "high": numbers(high, torch.uint8)}
    return {**codes, "scales": numbers(scale), "offsets": -numbers(lowest)}


def q8_0(blocks: Tensor) -> Parts:
    scale, levels = blocks.split([2, 32], 1)
    return {"values": numbers(levels, torch.int8), "scales": numbers(scale)}


def q2_k(blocks: Tensor) -> Parts:
    scales, codes, supers = blocks.split([16, 64, 4], 1)
    return {"values": in_order(codes, 2, 32), "scales": numbers(scales, torch.uint8), **_supers(supers)}


def q3_k(blocks: Tensor) -> Parts:
    high, low, rest, scale = blocks.split([32, 64, 12, 2], 1)
    *nibbles, tops = (numbers(four, torch.int32) for four in rest.split(4, 1))  # sixteen scales, four in a word
    fours = [nibbles[n % 2] >> n // 2 * 4 & 0x0F0F0F0F | (tops >> 2 * n & 0x03030303) << 4 for n in range(4)]
    codes = {"values": in_order(low, 2, 32), "high": in_order(high, 1, 32)}
    return {**codes, "scales": torch.cat(fours, 1).view(torch.int8) - 32, "super_scales": numbers(scale)}


def q4_k(blocks: Tensor) -> Parts:
    supers, scales, codes = blocks.split([4, 12, 128], 1)
    return {"values": in_order(codes, 4, 32), **_six_bit_scales(scales), **_supers(supers)}


def q5_k(blocks: Tensor) -> Parts:
    supers, scales, high, low = blocks.split([4, 12, 32, 128], 1)
    return {"values": in_order(low, 4, 32), "high": in_order(high, 1, 32), **_six_bit_scales(scales), **_supers(supers)}


def q6_k(blocks: Tensor) -> Parts:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = {"values": in_order(low, 4, 64), "high": in_order(high, 2, 32)}
    return {**codes, "scales": numbers(scales, torch.int8), "super_scales": numbers(scale)}


def iq4_xs(blocks: Tensor) -> Parts:
    scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], 1)
    scales = (fields(low_scales, 4) | fields(high_scales, 2) << 4).view(torch.int8) - 32
    return {"values": in_order(codes, 4, 16), "scales": scales, "super_scales": numbers(scale)}


def mxfp4(blocks: Tensor) -> Parts:
    exponent, codes = blocks.split([1, 16], 1)
    return {"values": in_order(codes, 4, 16), "scales": numbers(exponent, torch.float8_e8m0fnu)}


def nvfp4(blocks: Tensor) -> Parts:
    scales, codes = blocks.split([4, 32], 1)
    scales = numbers(scales, torch.uint8) & 127  # they have no sign, and e4m3's NaN means 0
    return {"values": in_order(codes, 4, 8), "scales": (scales * (scales != 127)).view(torch.float8_e4m3fn)}


def tq2_0(blocks: Tensor) -> Parts:
    """The zero point is 1. With codes and scale mirrored, it is the usual 2."""
    codes, scale = blocks.split([64, 2], 1)
    return {"values": ~in_order(codes, 2, 32), "scales": -numbers(scale)}


def tq1_0(blocks: Tensor) -> Parts:
    """A byte is a fraction of 256, whose digits in base 3 are TQ2_0's codes."""
    *runs, scale = blocks.split([32, 16, 4, 2], 1)
    shifted = [run * 3**digit for run, digits in zip(runs, (5, 5, 4), strict=True) for digit in range(digits)]
    return {"codes": 3 - (torch.cat(shifted, dim=1).short() * 3 >> 8).byte(), "scales": -numbers(scale)}


def _supers(data: Tensor) -> Parts:
    return {"super_scales": numbers(data[:, :2]), "super_minimums": numbers(data[:, 2:])}


def _six_bit_scales(data: Tensor) -> Parts:
    """Unpacks eight scales and eight minimums from twelve bytes.

    The first eight bytes hold four of each in their low 6 bits. The other four of each have their low nibbles in the
    last four bytes, and their top 2 bits in the top of the first eight.
    """
    scales, minimums, rest = (numbers(four, torch.int32) for four in data.split(4, 1))

    def eight(first: Tensor, nibbles: Tensor) -> Tensor:
        return torch.cat((first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030), 1).view(torch.int8)

    return {"scales": eight(scales, rest), "offsets": eight(minimums, rest >> 4)}
