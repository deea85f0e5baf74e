"""Rearranges bit fields, in a few passes over whole tensors. All data are `[blocks, bytes]`."""

import torch
from torch import Tensor

_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}  # only to be moved

# By the bits of a field: the swaps that transpose each square of fields, in which a byte is a row.
# In each, the bits of the mask change places with those that lie the distance above them.
_TRANSPOSES = {
    4: [(4, 0x00F000F000F000F0)],
    2: [(6, 0x00CC00CC00CC00CC), (12, 0x0000F0F00000F0F0)],
    1: [(7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)],
}


def numbers(data: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """Reads the bytes as numbers. They are copied, since nothing in a block is aligned.

    NumPy moves each row as one item, which is several times as fast as torch.
    """
    return torch.from_numpy(data.numpy().view(f"V{data.shape[1]}").copy().view("u1")).view(dtype)


def in_order(data: Tensor, bits: int, run: int) -> Tensor:
    """Repacks ggml's fields as `Matrix` packs codes, with neighbours in one byte.

    In ggml, `run` bytes hold `run` fields in their lowest bits, the next as many in the bits above, and so on.
    """
    words = numbers(data, torch.int64)
    planes = 8 // bits
    for distance, mask in _TRANSPOSES[bits]:
        differing = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
        words.bitwise_xor_(differing).bitwise_xor_(differing << distance)
    squares = words.view(_OF_SIZE[planes])  # the nth byte of a square now belongs to the nth plane
    piece = run // planes
    unit = _OF_SIZE[min(piece, 16)]
    pieces = [(squares >> 8 * plane).byte().view(-1, piece).view(unit) for plane in range(planes)]
    return torch.cat(pieces, dim=1).view(torch.uint8).view(len(data), -1)


def fields(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """Unpacks the lowest `count` fields of each word. By default that is as many as a byte holds."""
    words = words.contiguous()
    return torch.stack([(words >> bits * n) & (2**bits - 1) for n in range(count or 8 // bits)], dim=-1).flatten(1)
