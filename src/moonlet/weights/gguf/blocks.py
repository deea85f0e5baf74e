"""Takes ggml's blocks apart into codes and scales, without computing a weight.

Each function takes `[blocks, bytes]` and gives the arguments of `Matrix.from_codes`, one row for each block.
"""

import torch
from torch import Tensor

Parts = dict[str, Tensor]


def fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """A byte for each field. Each `run` bytes hold `run` fields in their lowest bits, then as many above, and so on."""
    word, ones = (torch.int64, 0x0101010101010101) if run % 8 == 0 else (torch.uint8, 1)  # eight bytes at a time
    words, mask = numbers(data, word).view(-1, run // word.itemsize), ones * (2**bits - 1)
    planes = [words >> shift & mask for shift in range(0, 8, bits)]
    return torch.cat(planes, dim=1).view(torch.uint8).view(len(data), -1)


def numbers(data: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """A copy, since blocks align nothing."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def q4_0(blocks: Tensor) -> Parts:
    """IQ4_NL too."""
    scale, codes = blocks.split([2, 16], 1)
    return {"codes": fields(codes, 4, 16), "scales": numbers(scale)}


def q4_1(blocks: Tensor) -> Parts:
    scale, lowest, codes = blocks.split([2, 2, 16], 1)
    return {"codes": fields(codes, 4, 16), "scales": numbers(scale), "offsets": -numbers(lowest)}


def q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return {"codes": fields(low, 4, 16) | fields(high, 1) << 4, "scales": numbers(scale)}


def q5_1(blocks: Tensor) -> Parts:
    scale, lowest, high, low = blocks.split([2, 2, 4, 16], 1)
    return {"codes": fields(low, 4, 16) | fields(high, 1) << 4, "scales": numbers(scale), "offsets": -numbers(lowest)}


def q8_0(blocks: Tensor) -> Parts:
    scale, levels = blocks.split([2, 32], 1)
    return {"codes": numbers(levels, torch.int8), "scales": numbers(scale)}


def q2_k(blocks: Tensor) -> Parts:
    scales, codes, supers = blocks.split([16, 64, 4], 1)
    return {"codes": fields(codes, 2, 32), "scales": scales & 15, "offsets": scales >> 4, **_supers(supers)}


def q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
    scales = (fields(low_scales, 4, 8) | fields(high_scales, 2, 4) << 4).view(torch.int8) - 32
    return {"codes": fields(low, 2, 32) | fields(high, 1, 32) << 2, "scales": scales, "super_scales": numbers(scale)}


def q4_k(blocks: Tensor) -> Parts:
    supers, scales, codes = blocks.split([4, 12, 128], 1)
    return {"codes": fields(codes, 4, 32), **_six_bit_scales(scales), **_supers(supers)}


def q5_k(blocks: Tensor) -> Parts:
    supers, scales, high, low = blocks.split([4, 12, 32, 128], 1)
    return {"codes": fields(low, 4, 32) | fields(high, 1, 32) << 4, **_six_bit_scales(scales), **_supers(supers)}


def q6_k(blocks: Tensor) -> Parts:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = fields(low, 4, 64) | fields(high, 2, 32) << 4
    return {"codes": codes, "scales": numbers(scales, torch.int8), "super_scales": numbers(scale)}


def iq4_xs(blocks: Tensor) -> Parts:
    scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], 1)
    scales = (fields(low_scales, 4) | fields(high_scales, 2) << 4).view(torch.int8) - 32
    return {"codes": fields(codes, 4, 16), "scales": scales, "super_scales": numbers(scale)}


def mxfp4(blocks: Tensor) -> Parts:
    exponent, codes = blocks.split([1, 16], 1)
    return {"codes": fields(codes, 4, 16), "scales": numbers(exponent, torch.float8_e8m0fnu)}


def nvfp4(blocks: Tensor) -> Parts:
    scales, codes = blocks.split([4, 32], 1)
    scales = (scales & 127) % 127  # they have no sign, and e4m3's NaN means 0
    return {"codes": fields(codes, 4, 8), "scales": scales.view(torch.float8_e4m3fn)}


def tq1_0(blocks: Tensor) -> Parts:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    *runs, scale = blocks.split([32, 16, 4, 2], 1)
    shifted = [run * 3**digit for run, digits in zip(runs, (5, 5, 4), strict=True) for digit in range(digits)]
    return _ternary((torch.cat(shifted, dim=1).short() * 3 >> 8).byte(), scale)


def tq2_0(blocks: Tensor) -> Parts:
    codes, scale = blocks.split([64, 2], 1)
    return _ternary(fields(codes, 2, 32), scale)


def _ternary(codes: Tensor, scale: Tensor) -> Parts:
    """The zero point is 1. Mirrored, it is the usual 2."""
    return {"codes": 3 - codes, "scales": -numbers(scale)}


def _supers(data: Tensor) -> Parts:
    both = numbers(data)
    return {"super_scales": both[:, :1], "super_minimums": both[:, 1:]}


def _six_bit_scales(data: Tensor) -> Parts:
    """Four scales, four minimums, and the nibbles of four more of each, whose high bits top the first eight bytes."""
    scales, minimums, rest = numbers(data, torch.int32).unbind(1)  # four at a time

    def eight(first: Tensor, nibbles: Tensor) -> Tensor:
        return torch.stack((first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030), 1).view(torch.int8)

    return {"scales": eight(scales, rest), "offsets": eight(minimums, rest >> 4)}
