"""From packed weights to a tile of floats, in registers, for every `WeightFormat`. `arrangement` draws the layout.

Nothing here moves a value between threads: Triton then reads the packed words straight in the tensor cores' order.
`F` is a `Packed`'s layout.
"""

from typing import Any

import triton
import triton.language as tl

_BOTH = tl.constexpr(0x10001)  # times a mask, it is that mask in both halves of a word


@triton.jit
def load_tile(at: tl.tensor, live: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """`SIZE` columns from `start` of the `live` rows at `at`, with zeros from `END` on."""
    columns = start + tl.arange(0, SIZE)[None, :]
    inside = live[:, None] if END % SIZE == 0 else live[:, None] & (columns < END)
    return tl.load(at[:, None] + columns, inside, 0)


@triton.jit
def weights(
    w: tl.tuple,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    F: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The `step`th `DEPTH` inputs of some rows of one matrix of a stack."""
    if w.scales is None:
        tile = load_tile(w.main + (matrix * F.ROWS + rows) * F.INPUTS, live, step * DEPTH, DEPTH, F.INPUTS)
    else:
        WORKING: tl.constexpr = DTYPE if F.PAIRED else tl.float32
        RUN: tl.constexpr = min(F.RUN, DEPTH)
        levels = _levels(w, matrix * F.ROWS + rows, live, step, F, DEPTH, WORKING)
        inputs = step * DEPTH + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        inside = live[:, None] if F.INPUTS % DEPTH == 0 else live[:, None] & (inputs < F.INPUTS)
        scales, offsets = _groups(w, matrix, rows[:, None], inputs, inside, F)
        tile = tl.reshape(levels, (rows.shape[0], DEPTH // RUN, RUN))

        # The integers are exact in 16 bits up to here, so a weight is rounded once, at the product.
        if F.LEVELS == "integers":
            BIAS: tl.constexpr = -128.0 if F.BITS == 8 else _unit(WORKING)
            if F.OFFSETS == "zero":
                tile -= (offsets + BIAS).to(WORKING)[:, :, None]
            elif F.OFFSETS == "minimum":
                tile -= BIAS
            elif F.BITS < 8:
                tile -= BIAS + (1 << F.BITS - 1)
        elif F.LEVELS == "e2m1":
            tile *= _exponent_gap(WORKING, 1)
        elif F.LEVELS == "e4m3":  # its scales are small, so they can take the factor
            scales *= _exponent_gap(WORKING, 7)
        tile *= scales.to(WORKING)[:, :, None]
        if F.OFFSETS == "minimum":
            tile -= offsets.to(WORKING)[:, :, None]
        tile = tl.reshape(tile, (rows.shape[0], DEPTH))
        if not F.PAIRED and tl.bfloat16 == DTYPE:  # an MI300 takes five instructions to round, with a test for NaN
            tile = ((tile.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return tile.to(DTYPE)


@triton.constexpr_function
def _unit(dtype: Any) -> float:
    """The float whose last bit counts 1. An integer in its low bits adds itself, which is quicker than converting."""
    return float(2**dtype.fp_mantissa_width)


@triton.constexpr_function
def _half(dtype: Any) -> Any:
    """The 16-bit float as whose lowest exponents, subnormals included, a smaller float is read."""
    return dtype if dtype.primitive_bitwidth == 16 else tl.float16


@triton.constexpr_function
def _exponent_gap(dtype: Any, bias: int) -> float:
    """The factor that a smaller float then lacks."""
    return 2.0 ** ((dtype.exponent_bias if dtype.primitive_bitwidth == 16 else 15) - bias)


@triton.jit
def _levels(
    w: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    F: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Integer codes of under 8 bits come with `_unit` added, and small floats without their `_exponent_gap`."""
    pairs = _pairs(w.main, rows, live, step, F.LOW_BITS, F.LOW_SPAN, F, DEPTH)
    if F.HIGH_BITS:
        high = _pairs(w.high, rows, live, step, F.HIGH_BITS, F.HIGH_SPAN, F, DEPTH) << F.LOW_BITS
        pairs = high ^ ((high ^ pairs) & ((1 << F.LOW_BITS) - 1) * _BOTH)
    MASK: tl.constexpr = (1 << F.BITS) - 1

    if F.LEVELS == "table":
        codes = _halves(pairs & MASK * _BOTH).to(tl.int32)
        eight = tl.where(codes < 8, tl.full((), F.TABLE_LOW, tl.int64), tl.full((), F.TABLE_HIGH, tl.int64))
        levels = (eight >> (codes & 7) * 8).to(tl.int8).to(DTYPE)
    elif F.LEVELS != "integers":
        SHIFT: tl.constexpr = _half(DTYPE).fp_mantissa_width - (1 if F.LEVELS == "e2m1" else 3)
        bits = (pairs & (MASK >> 1) * _BOTH) << SHIFT | (pairs & (1 << F.BITS - 1) * _BOTH) << 16 - F.BITS
        levels = _halves(bits).to(_half(DTYPE), bitcast=True).to(DTYPE)
    elif F.BITS == 8:  # a bfloat16 has room for 7 bits, and the eighth counts -128
        levels = _plus_unit(pairs, 0x7F, F, DTYPE) - _plus_unit(pairs, 0x80, F, DTYPE)
    else:
        levels = _plus_unit(pairs, MASK, F, DTYPE)
    return levels


@triton.jit
def _plus_unit(pairs: tl.tensor, MASK: tl.constexpr, F: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    UNIT: tl.constexpr = (0x4300 if tl.bfloat16 == DTYPE else 0x6400) * _BOTH
    if tl.float32 == DTYPE:
        bits = _halves(pairs & MASK * _BOTH).to(tl.int32) | 0x4B000000
    elif F.PTX:  # the assembler would make two instructions of the two constants
        CODE: tl.constexpr = _mask_and_set(MASK * _BOTH, UNIT)
        low, high = tl.inline_asm_elementwise(CODE, "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1)
        bits = tl.interleave(low, high)
    else:
        bits = _halves(pairs & MASK * _BOTH | UNIT)
    return bits.to(DTYPE, bitcast=True)


@triton.constexpr_function
def _mask_and_set(mask: int, bits: int) -> str:
    return f"{{ .reg .b32 t; lop3.b32 t, $2, {mask}, {bits}, 0xEA; mov.b32 {{$0, $1}}, t; }}"


@triton.jit
def _pairs(
    plane: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    F: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`[rows, DEPTH / 2]` words, each with an input's code at the bottom of one half and the next in the other."""
    ROW: tl.constexpr = F.INPUTS * BITS // 32
    words = load_tile(plane + rows * ROW, live, step * (DEPTH * BITS // 32), DEPTH * BITS // 32, ROW)
    for halving in tl.static_range(4):
        if 8 >> halving >= BITS:
            words = tl.join(words, words >> (8 >> halving))
    PAIRS: tl.constexpr = min(F.PAIRS, 16 // BITS)
    words = tl.reshape(words, (rows.shape[0], DEPTH // SPAN, SPAN * BITS // 32, 16 // BITS // PAIRS, PAIRS))
    return tl.reshape(tl.permute(words, (0, 1, 3, 2, 4)), (rows.shape[0], DEPTH // 2))


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _groups(
    w: tl.tuple, matrix: tl.tensor, rows: tl.tensor, inputs: tl.tensor, inside: tl.tensor, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The whole scales at some inputs, and the zero points or whole minimums if there are any, as float32."""
    if w.g_idx is None:
        groups = _quotient(inputs, F.GROUP_SIZE)
    else:
        groups = tl.load(w.g_idx + (matrix * F.ROWS + rows) // F.SCATTERED_ROWS * F.INPUTS + inputs, inside, 0)
    at = matrix * (F.GROUPS * F.ROWS) + (groups.to(tl.int32) * F.ROWS + rows)
    stored = tl.load(w.scales + at, inside, 0)
    if F.SCALES == "nibbles":
        scales = (stored & 15).to(tl.float32)
        offsets = (stored >> 4 & 15).to(tl.float32)
    else:
        SCALES: tl.constexpr = F.SCALES
        scales = _widened(stored, SCALES)
        offsets = scales
        if w.offsets is not None:
            OFFSETS: tl.constexpr = F.SCALES if F.OFFSETS == "minimum" else None
            offsets = _widened(tl.load(w.offsets + at, inside, 0), OFFSETS)
    if w.super_scales is not None:
        at = matrix * (F.INPUTS // F.SUPER_SIZE * F.ROWS) + (_quotient(inputs, F.SUPER_SIZE) * F.ROWS + rows)
        scales *= tl.load(w.super_scales + at, inside, 0).to(tl.float32)
        if w.super_minimums is not None:
            offsets *= tl.load(w.super_minimums + at, inside, 0).to(tl.float32)
    return scales * F.TABLE_STEP if F.LEVELS == "table" else scales, offsets


@triton.jit
def _quotient(x: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Without a sign, this is a shift."""
    return (x.to(tl.uint32) // DIVISOR).to(tl.int32)


@triton.jit
def _widened(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "e4m3":  # as the lowest exponents of a float16; the mask clears the copy of the sign
        stored = (stored.to(tl.int16) << 7 & -0x4001).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif KIND == "e8m0":
        stored = ((stored.to(tl.int32) & 255) << 23).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)
