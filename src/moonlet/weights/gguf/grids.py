"""The IQ1, IQ2 and IQ3 types, whose blocks name runs of weights in a grid.

No kernel looks runs up. A grid has few distinct values, though, so each weight gets a code of its own, which
takes more memory and loses nothing. The functions are as those of `blocks`.
"""

from functools import cache
from typing import Any

import torch
from gguf import quants
from torch import Tensor

from moonlet.weights.gguf.bits import fields, numbers
from moonlet.weights.gguf.blocks import Parts


def _signed(*sizes: float) -> tuple[float, ...]:
    """A table in which the highest bit of a code is its sign."""
    return (*sizes, *(-size for size in sizes))


IQ1_M_TABLE = (-7.0, 1.0, 9.0, 0.0, -9.0, -1.0, 7.0, 0.0)  # in eighths: -1, 0 and 1, moved up by one, or down
IQ2_TABLE = _signed(*quants.IQ2_XXS.grid_map, 0)
IQ3_XXS_TABLE = _signed(*quants.IQ3_XXS.grid_map)
IQ3_S_TABLE = _signed(*quants.IQ3_S.grid_map)

_EVEN = torch.tensor([seven | seven.bit_count() % 2 << 7 for seven in range(128)])  # seven signs imply the eighth
_BITS = fields(torch.arange(256).byte()[:, None], 1).view(torch.int64).flatten()  # each of a byte's in a byte


def iq1_s(blocks: Tensor) -> Parts:
    """A group's levels are 8 * code - 7 eighths, or the mirror image of those."""
    scale, low, rest = blocks.split([2, 32, 16], 1)
    words = numbers(rest, torch.int16)
    codes = _runs(quants.IQ1_S, low, fields(words, 3, 4)).unflatten(1, (-1, 32))
    codes = torch.where(words[..., None] < 0, 2 - codes, codes)
    parts = _parts(codes, words >> 12 & 7, numbers(scale).float() / 8)
    odd = parts["scales"] * (words >> 15 | 1)
    return parts | {"scales": 8 * odd, "offsets": 7 * odd, "super_minimums": parts["super_scales"]}


def iq1_m(blocks: Tensor) -> Parts:
    low, rest, scales = blocks.split([32, 16, 8], 1)
    nibbles, words = fields(rest, 4), numbers(scales, torch.int16)
    codes = _runs(quants.IQ1_S, low, nibbles & 7).unflatten(1, (-1, 8)) | (nibbles >> 3 << 2)[..., None]
    tops = (words >> 12 & 15) << torch.arange(0, 16, 4)  # the super scale is the top nibbles of the four words
    scale = tops.sum(1, keepdim=True).short().view(torch.float16)
    return _parts(codes, fields(words, 3, 4), scale.float() / 8)


def iq2_xxs(blocks: Tensor) -> Parts:
    scale, groups = blocks.split([2, 64], 1)
    low, rest = groups.unflatten(1, (-1, 2, 4)).unbind(2)
    words = numbers(rest.flatten(1), torch.int32)
    codes = _with_signs(_runs(quants.IQ2_XXS, low.flatten(1)), _EVEN[fields(words, 7, 4)], bit=2)
    return _parts(codes, words >> 28 & 15, numbers(scale).float() / 8)


def iq2_xs(blocks: Tensor) -> Parts:
    scale, runs, scales = blocks.split([2, 64, 8], 1)
    words = numbers(runs, torch.int16).int()
    codes = _with_signs(_runs(quants.IQ2_XS, words & 511), _EVEN[words >> 9 & 127], bit=2)
    return _parts(codes, fields(scales, 4), numbers(scale).float() / 8)


def iq2_s(blocks: Tensor) -> Parts:
    scale, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], 1)
    codes = _with_signs(_runs(quants.IQ2_S, low, fields(high, 2)), signs, bit=2)
    return _parts(codes, fields(scales, 4), numbers(scale).float() / 8)


def iq3_xxs(blocks: Tensor) -> Parts:
    scale, low, rest = blocks.split([2, 64, 32], 1)
    words = numbers(rest, torch.int32)
    codes = _with_signs(_runs(quants.IQ3_XXS, low), _EVEN[fields(words, 7, 4)], bit=3)
    return _parts(codes, words >> 28 & 15, numbers(scale).float() / 4)


def iq3_s(blocks: Tensor) -> Parts:
    scale, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], 1)
    codes = _with_signs(_runs(quants.IQ3_S, low, fields(high, 1)), signs, bit=3)
    return _parts(codes, fields(scales, 4), numbers(scale))


def _parts(codes: Tensor, scales: Tensor, super_scale: Tensor) -> Parts:
    """All of these types count a group's scale in odd numbers."""
    return {"codes": codes.flatten(1), "scales": 2 * scales + 1, "super_scales": super_scale}


def _runs(type: Any, low: Tensor, high: Tensor | None = None) -> Tensor:
    """The codes of the runs with these numbers, `high` being their bits from the ninth on."""
    index = low.int() if high is None else low.int() | high.int() << 8
    return _grid(type).index_select(0, index.flatten()).view(torch.uint8).view(len(low), -1)


def _with_signs(codes: Tensor, signs: Tensor, bit: int) -> Tensor:
    """Each of `signs` has a bit for each of eight codes."""
    return codes | (_BITS << bit).index_select(0, signs.int().flatten()).view(torch.uint8).view_as(codes)


@cache
def _grid(type: Any) -> Tensor:
    """Each run as one integer, whose bytes say which of the type's values each weight has."""
    type.init_grid()
    codes = torch.searchsorted(torch.tensor(type.grid_map).float(), torch.tensor(type.grid[0, 0])).byte()
    return codes.view(torch.int64 if codes.shape[1] == 8 else torch.int32).flatten()
