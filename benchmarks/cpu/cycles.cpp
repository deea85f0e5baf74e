// The tiles whose inner loops `cycles.py` counts. It reads each row's title from this file, and finds the tile by its name.
#include "../../src/moonlet/kernels/cpu/native/matmul.h"

using namespace moonlet;

#define TILE(name, title, ...) \
  extern "C" __attribute__((flatten)) void name(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) { \
    __VA_ARGS__(weight, strip, next, rows, out); \
  }

using Kept = RowScaledTile<SpreadCodes<false>, Reading::kept>;

TILE(bytes_int4_1, "int4, 1 token", RowScaledTile<Codes<4>, Reading::packed>::run<1>)
TILE(bytes_int4_4, "int4, 4 tokens", RowScaledTile<Codes<4>, Reading::packed>::run<4>)
TILE(bytes_int4_small, "int4 prompts, small tile", Kept::run<tile_tokens>)
TILE(bytes_int4_large, "int4 prompts, large tile", Kept::run<large_tile_tokens>)
TILE(bytes_q4_0_4, "Q4_0, 4 tokens", ByteTile<Codes<4>, Float16>::run<4>)
TILE(bytes_q4_0, "Q4_0 prompts", ByteTile<SpreadCodes<false>, float>::run<integer_tile_tokens>)
TILE(bytes_q4_k_1, "Q4_K, 1 token", KQuantTile<Codes<4>>::run)
TILE(bytes_q4_k, "Q4_K prompts", ByteTile<SpreadCodes<false>, Folded>::run<integer_tile_tokens>)
TILE(bytes_int8, "int8 prompts", ByteTile<Codes<8>, BFloat16>::run<integer_tile_tokens>)
#ifdef __AVX2__
TILE(shorts_fp8_1, "FP8, 1 token", ShortTile<RecodedFp8>::run<1>)
TILE(shorts_16_bit, "16-bit and FP8 prompts", ShortTile<StoredShorts>::run<tile_tokens>)
#endif
