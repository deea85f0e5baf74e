// The innermost loops of every matrix product: a few tokens against one strip of weights.
//
// A panel is `lanes` rows of the matrix, interleaved so that each lane of a vector works on its own
// output and no horizontal sum is needed. A unit is what one lane loads at a time:
//
//   panel:  | row 0 | row 1 | ... | row lanes-1 | row 0 | row 1 | ...
//           |<------------ unit 0 ------------->|<------ unit 1 -----
//
//   float32, float16   one input
//   bfloat16           two inputs, widened by one shift and one mask
//   int16              two inputs
//   int8               four inputs, each stored as value + 128
//   int4               eight inputs, lowest nibble first, each stored as value + 8
//
// A strip is four panels of consecutive rows. Matrices are padded with rows of zeros to whole strips.
// Values are laid out [panel of its strip][strip][unit][lane], so that a run of strips is four long
// streams far apart. One core reads that a quarter faster than one stream, or than four short ones.
// Integer formats have one scale per row and group of inputs (256 for int16, else 32), laid out
// [strip][group][panel][lane]. A matrix is one run of bytes: its values, and then its scales.
#pragma once

#include "blocks.h"
#include "team.h"

namespace moonlet {

constexpr int strip_panels = 4, strip_rows = strip_panels * lanes;

// Where a strip's first panel starts, and its scales.
struct Place {
  const char *values, *scales;
};

// A stack of matrices of one shape: a layer's experts, or one matrix per head, or just one.
struct Weight {
  const char* values;
  const char* scales;
  Type type, scale_type;
  int64_t strips, inputs;  // of each matrix
  int64_t stream_bytes;    // from a panel to the next of its strip
  int64_t panel_bytes, scale_bytes;  // from a strip to the next
  int64_t matrix_bytes;    // from a matrix to the next
  int64_t integer_inputs;  // whether activations are rounded to blocks
  int64_t hadamard;           // and go through the Hadamard transform before that

  Place at(int64_t matrix, int64_t strip) const {
    return {values + matrix * matrix_bytes + strip * panel_bytes, scales + matrix * matrix_bytes + strip * scale_bytes};
  }
};

using Strip = Floats[strip_panels];

// Six tokens by two panels keep 12 sums, 2 weights and an activation in 16 registers. That is more
// than the 8 to 10 independent sums that two FMA units with a latency of 4 or 5 need.
constexpr int tile_tokens = 6;

// A tile takes the whole strip at once when `sums_per_panel` leave room for the operands.
constexpr int panels_for(int sums_per_panel) { return sums_per_panel * strip_panels <= registers * 3 / 4 ? strip_panels : 2; }

template <int Bytes> INLINE void prefetch(const char* at) {
  UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(at + line, 0, 2);
}

constexpr int64_t near_bytes = 8 * sizeof(Ints);

// How far ahead of `offset` in a strip of `size` bytes a tile fetches, when the next strip starts `jump` bytes on.
// A large tile has the time to bring in all of the next. A small one only stays a little ahead of the hardware.
template <int Tokens, int64_t Near = near_bytes> INLINE int64_t lead(int64_t offset, int64_t size, int64_t jump) {
  if (Tokens > 2 || size < Near) return jump;
  return offset + Near < size ? Near : Near + jump - size;
}

template <Type> struct Unit;

template <> struct Unit<Type::float32> {
  static constexpr int inputs = 1, bytes = 4;
  static INLINE Floats value(const char* at, int) { return load((const float*)at); }
};

template <> struct Unit<Type::float16> {
  static constexpr int inputs = 1, bytes = 2;
  static INLINE Floats value(const char* at, int) { return load((const Float16*)at); }
};

template <> struct Unit<Type::bfloat16> {
  static constexpr int inputs = 2, bytes = 4;
  static INLINE Floats value(const char* at, int i) {
    return (Floats)(i ? read<Words>(at) & 0xffff0000 : read<Words>(at) << 16);
  }
};

template <> struct Unit<Type::int8> {
  static constexpr int inputs = 4, bytes = 4;
  static INLINE Floats value(const char* at, int i) { return to_floats((read<Ints>(at) >> 8 * i & 255) - 128); }
};

template <> struct Unit<Type::int4> {
  static constexpr int inputs = 8, bytes = 4;
  static INLINE Floats value(const char* at, int i) { return to_floats((read<Ints>(at) >> 4 * i & 15) - 8); }
};

// float32 activations against weights of any format, widened in registers.
template <Type type, class Scale, int Tokens> struct FloatTile {
  static void run(const Weight& weight, Place strip, Place next, const void* const* rows, Strip* out) {
    using U = Unit<type>;
    constexpr int Panels = panels_for(Tokens), unit_bytes = U::bytes * lanes;
    const int64_t inputs = weight.inputs, panel_bytes = inputs / U::inputs * unit_bytes;
    const int64_t jump = next.values - strip.values, stream = weight.stream_bytes;
    const float* x[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const float*)rows[t];

    for (int first = 0; first < strip_panels; first += Panels) {
      const char *start = strip.values + first * stream, *at = start;
      Floats sums[Tokens][Panels] = {};
      for (int64_t k = 0; k < inputs; k += U::inputs, at += unit_bytes) {
        const char* coming = at + lead<Tokens>(at - start, panel_bytes, jump);
        UNROLL for (int p = 0; p < Panels; p++) prefetch<unit_bytes>(coming + p * stream);
        UNROLL for (int i = 0; i < U::inputs; i++) {
          Floats w[Panels];
          UNROLL for (int p = 0; p < Panels; p++) {
            w[p] = U::value(at + p * stream, i);
            if constexpr (type >= Type::int8) w[p] *= load((const Scale*)strip.scales + k / group_size * strip_rows + (first + p) * lanes);
          }
          UNROLL for (int t = 0; t < Tokens; t++) {
            Floats input = splat(x[t][k + i]);
            UNROLL for (int p = 0; p < Panels; p++) add_product(sums[t][p], w[p], input);
          }
          forget_loads();
        }
      }
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = sums[t][p];
    }
  }
};

}  // namespace moonlet
