"""Unsigned codes packed into int32 words, lowest bits first. A code may straddle two words."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def bits_of(module: str, words: int, codes: int) -> int:
    bits = 32 * words // codes
    if bits not in (2, 3, 4, 5, 6, 8) or codes * bits % 8:
        raise LoadError(f"{module} has {words} words for {codes} weights, a format that moonlet does not read.")
    return bits


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, a byte for each."""
    run = math.lcm(bits, 8) // 8  # of bytes, that no code leaves
    data = _bytes(words)
    runs = F.pad(data, (0, -data.shape[1] % run)).unflatten(1, (-1, run))

    def code(byte: int, shift: int) -> Tensor:
        low = runs[..., byte] >> shift
        return low | runs[..., byte + 1] << 8 - shift if shift + bits > 8 else low

    codes = torch.stack([code(*divmod(start, 8)) for start in range(0, 8 * run, bits)], dim=-1)
    return codes.flatten(1)[:, :count] & 2**bits - 1


def matrix_of(format: WeightFormat, words: Tensor, inputs: int, scales: Tensor, **others: Tensor) -> Matrix:
    """From a row of words for each output. Codes of 2 and 4 bits are laid out as a `Matrix` has them."""
    if format.bits in (2, 4):
        return Matrix(format, _bytes(words)[:, : inputs * format.bits // 8], scales, **others)
    return Matrix.from_codes(format, unpack(words, format.bits, inputs), scales, **others)


def checked_groups(module: str, g_idx: Tensor, groups: int) -> Tensor:
    """As a `Matrix` has them. Kernels index with these."""
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise LoadError(f"The g_idx of {module} names a group that it does not have; download the model again.")
    return g_idx.short()[None]


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous()[..., None].view(torch.uint8).flatten(1)
