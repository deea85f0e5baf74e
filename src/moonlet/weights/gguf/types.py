"""The kernel format that holds each of ggml's types, without a second rounding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from torch import Tensor

from moonlet.kernels.formats import E2M1, WeightFormat
from moonlet.weights.gguf import blocks, grids


class TypeReader(NamedTuple):
    format: WeightFormat
    unpack: Callable[[Tensor], blocks.Parts] | None = None  # floats need none


def _plain(bits: int, group_size: int = 32, **fields: Any) -> WeightFormat:
    return WeightFormat(bits, torch.float16, group_size, **fields)


def _two_level(bits: int, group_size: int, **fields: Any) -> WeightFormat:
    return WeightFormat(bits, torch.int8, group_size, super_size=256, **fields)


def _grid(bits: int, group_size: int, **fields: Any) -> WeightFormat:
    """Its super scale is a fraction of the stored one, which float16 would round."""
    return _two_level(bits, group_size, super_dtype=torch.float32, **fields)


_NON_LINEAR = quants.IQ4_NL.kvalues

TYPES = {
    Type.F32: TypeReader(WeightFormat.floats(torch.float32)),
    Type.F16: TypeReader(WeightFormat.floats(torch.float16)),
    Type.BF16: TypeReader(WeightFormat.floats(torch.bfloat16)),
    Type.Q4_0: TypeReader(_plain(4), blocks.q4_0),
    Type.Q4_1: TypeReader(_plain(4, offsets="minimum"), blocks.q4_1),
    Type.Q5_0: TypeReader(_plain(5), blocks.q5_0),
    Type.Q5_1: TypeReader(_plain(5, offsets="minimum"), blocks.q5_1),
    Type.Q8_0: TypeReader(_plain(8), blocks.q8_0),
    Type.Q2_K: TypeReader(
        replace(_two_level(2, 16, offsets="minimum"), dtype=torch.uint8, nibble_scales=True), blocks.q2_k
    ),
    Type.Q3_K: TypeReader(_two_level(3, 16), blocks.q3_k),
    Type.Q4_K: TypeReader(_two_level(4, 32, offsets="minimum"), blocks.q4_k),
    Type.Q5_K: TypeReader(_two_level(5, 32, offsets="minimum"), blocks.q5_k),
    Type.Q6_K: TypeReader(_two_level(6, 16), blocks.q6_k),
    Type.IQ4_NL: TypeReader(_plain(4, table=_NON_LINEAR), blocks.q4_0),
    Type.IQ4_XS: TypeReader(_two_level(4, 32, table=_NON_LINEAR), blocks.iq4_xs),
    Type.MXFP4: TypeReader(WeightFormat(4, torch.float8_e8m0fnu, 32, table=E2M1), blocks.mxfp4),
    Type.NVFP4: TypeReader(WeightFormat(4, torch.float8_e4m3fn, 16, table=E2M1), blocks.nvfp4),
    Type.TQ2_0: TypeReader(_plain(2, 256), blocks.tq2_0),
    # No kernel takes the rest at their own size, so they are widened.
    Type.TQ1_0: TypeReader(_plain(2, 256), blocks.tq1_0),
    Type.IQ1_S: TypeReader(_grid(2, 32, offsets="minimum"), grids.iq1_s),
    Type.IQ1_M: TypeReader(_grid(3, 16, table=grids.IQ1_M_TABLE), grids.iq1_m),
    Type.IQ2_XXS: TypeReader(_grid(3, 32, table=grids.IQ2_TABLE), grids.iq2_xxs),
    Type.IQ2_XS: TypeReader(_grid(3, 16, table=grids.IQ2_TABLE), grids.iq2_xs),
    Type.IQ2_S: TypeReader(_grid(3, 16, table=grids.IQ2_TABLE), grids.iq2_s),
    Type.IQ3_XXS: TypeReader(_grid(4, 32, table=grids.IQ3_XXS_TABLE), grids.iq3_xxs),
    Type.IQ3_S: TypeReader(_two_level(4, 32, table=grids.IQ3_S_TABLE), grids.iq3_s),
}
