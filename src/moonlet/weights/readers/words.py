"""Unsigned codes that are packed into int32 words, lowest bits first. A code may straddle two words."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.quantization.scheme import INTEGER_BITS


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def bits_of(module: str, words: int, codes: int) -> int:
    bits = 32 * words // codes
    if bits not in INTEGER_BITS or codes * bits % 8:
        raise LoadError(f"{module} has {words} words for {codes} weights, a format that moonlet does not read.")
    return bits


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` codes of each row, one in each byte."""
    run_bytes = math.lcm(bits, 8) // 8  # the shortest run of bytes that holds a whole number of codes
    data = _as_bytes(words)
    runs = F.pad(data, (0, -data.shape[1] % run_bytes)).unflatten(1, (-1, run_bytes))

    def code_at(first_bit: int) -> Tensor:
        byte, shift = divmod(first_bit, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        return code

    codes = torch.stack([code_at(first_bit) for first_bit in range(0, 8 * run_bytes, bits)], dim=-1)
    return codes.flatten(1)[:, :count] & (2**bits - 1)


def matrix_of(format: WeightFormat, words: Tensor, inputs: int, scales: Tensor, **others: Tensor) -> Matrix:
    """`words` has a row for each output. Codes of 2 and 4 bits are already laid out as a `Matrix` has them."""
    if format.bits in (2, 4):
        return Matrix(format, _as_bytes(words)[:, : inputs * format.bits // 8], scales, **others)
    return Matrix.from_codes(format, unpack(words, format.bits, inputs), scales, **others)


def checked_groups(module: str, g_idx: Tensor, groups: int) -> Tensor:
    """Returns `g_idx` as a `Matrix` has it. It is checked because kernels index memory with it."""
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise LoadError(f"The g_idx of {module} names a group that it does not have; download the model again.")
    return g_idx.short()[None]


def _as_bytes(words: Tensor) -> Tensor:
    return words.contiguous()[..., None].view(torch.uint8).flatten(1)
