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
//   int8               four inputs
//   int4               eight inputs, lowest nibble first, each stored as value + 8
//
// Integer formats have one scale per row and group of 32 inputs, laid out [panel][group][lane].
// A strip is four consecutive panels. Matrices are padded with rows of zeros to whole strips.
#pragma once

#include "op.h"

namespace moonlet {

constexpr int group_size = 32, strip_panels = 4, strip_rows = strip_panels * lanes;

// A stack of matrices of one shape: a layer's experts, or one matrix per head, or just one.
struct Weight {
  const char* values;
  const char* scales;
  Type type, scale_type;
  int64_t strips, inputs;  // of each matrix
  int64_t integer_inputs;  // whether activations are rounded to `Block`s

  INLINE Floats scale(int64_t panel, int64_t group) const {
    int64_t at = (panel * (inputs / group_size) + group) * lanes;
    return with_float_type(scale_type, [&](auto* element) { return load((decltype(element))scales + at); });
  }
};

// 32 activations rounded to int8. For int4 weights each run of eight is stored as its even
// positions and then its odd ones, which is how the nibbles come out of their bytes.
struct Block {
  int8_t values[group_size];
  float scale;
  int32_t offset;  // -8 * the sum of `values`, which undoes the nibbles' + 8
};

using Strip = Floats[strip_panels];

// Six tokens by two panels keep 12 sums, 2 weights and an activation in 16 registers. That is more
// than the 8 to 10 independent sums that two FMA units with a latency of 4 or 5 need.
constexpr int tile_tokens = 6;

// A tile takes the whole strip at once when `sums_per_panel` leave room for the operands.
constexpr int panels_for(int sums_per_panel) { return sums_per_panel * strip_panels <= registers * 3 / 4 ? strip_panels : 2; }

// Asks for the same place in the next strip, one cache line for each line that is read.
template <int Bytes> INLINE void prefetch_next_strip(const char* at, int64_t panel_bytes) {
  UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(at + strip_panels * panel_bytes + line, 0, 2);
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
  static INLINE Floats value(const char* at, int i) { return to_floats((Ints)(read<Words>(at) << (24 - 8 * i)) >> 24); }
};

template <> struct Unit<Type::int4> {
  static constexpr int inputs = 8, bytes = 4;
  static INLINE Floats value(const char* at, int i) { return to_floats((read<Ints>(at) >> 4 * i & 15) - 8); }
};

// float32 activations against weights of any format, widened in registers.
template <Type type, int Tokens> struct FloatTile {
  static void run(const Weight& weight, int64_t strip, const void* const* rows, Strip* out) {
    using U = Unit<type>;
    constexpr int Panels = panels_for(Tokens), unit_bytes = U::bytes * lanes;
    const int64_t inputs = weight.inputs, panel_bytes = inputs / U::inputs * unit_bytes;
    for (int first = 0; first < strip_panels; first += Panels) {
      const int64_t panel = strip * strip_panels + first;
      const char* at = weight.values + panel * panel_bytes;
      Floats sums[Tokens][Panels] = {};
      for (int64_t k = 0; k < inputs; k += U::inputs, at += unit_bytes) {
        UNROLL for (int p = 0; p < Panels; p++) prefetch_next_strip<unit_bytes>(at + p * panel_bytes, panel_bytes);
        UNROLL for (int i = 0; i < U::inputs; i++) {
          Floats w[Panels];
          UNROLL for (int p = 0; p < Panels; p++) {
            w[p] = U::value(at + p * panel_bytes, i);
            if constexpr (type >= Type::int8) w[p] *= weight.scale(panel + p, k / group_size);
          }
          UNROLL for (int t = 0; t < Tokens; t++) {
            Floats x = splat(((const float*)rows[t])[k + i]);
            UNROLL for (int p = 0; p < Panels; p++) sums[t][p] = fma(w[p], x, sums[t][p]);
          }
          forget_loads();
        }
      }
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = sums[t][p];
    }
  }

  // Loading a unit again for its next input is cheaper than the register that keeping it takes.
  static INLINE void forget_loads() { asm volatile("" ::: "memory"); }
};

// `Block`s against int8 or int4 weights. A group is summed in integers and scaled once.
template <Type type, int Tokens> struct IntegerTile {
  static constexpr bool nibbles = type == Type::int4;
  static constexpr int Panels = panels_for(2 * Tokens);
  static constexpr int group_bytes = group_size / Unit<type>::inputs * sizeof(Ints);

  // The `step`th four weights of every row in a group.
  static INLINE Ints four_weights(const char* group, int step) {
    if constexpr (nibbles) return (Ints)(read<Words>(group + step / 2 * sizeof(Ints)) >> step % 2 * 4 & 0x0f0f0f0f);
    else return read<Ints>(group + step * sizeof(Ints));
  }

  // Each 16-bit half of a lane gets 16 nibble products, at most 16 * 15 * 127 = 30480, so nibbles
  // widen once per group. Two byte products already fill 16 bits.
  static INLINE Ints add_products(Ints dots, Ints w, Ints x, int step) {
    if constexpr (nibbles) return step ? add_pairs(dots, unsigned_pair_products(w, x)) : unsigned_pair_products(w, x);
    else return step ? dots + join_pairs(signed_pair_products(w, x)) : join_pairs(signed_pair_products(w, x));
  }

  static void run(const Weight& weight, int64_t strip, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size, panel_bytes = groups * group_bytes;
    std::memset(out, 0, Tokens * sizeof(Strip));
    for (int first = 0; first < strip_panels; first += Panels) {
      const int64_t panel = strip * strip_panels + first;
      const char* at = weight.values + panel * panel_bytes;
      for (int64_t group = 0; group < groups; group++, at += group_bytes) {
        UNROLL for (int p = 0; p < Panels; p++) prefetch_next_strip<group_bytes>(at + p * panel_bytes, panel_bytes);
        Ints dots[Tokens][Panels] = {};
        UNROLL for (int step = 0; step < group_size / 4; step++) {
          Ints w[Panels];
          UNROLL for (int p = 0; p < Panels; p++) w[p] = four_weights(at + p * panel_bytes, step);
          UNROLL for (int t = 0; t < Tokens; t++) {
            Ints x = splat(read<int32_t>(((const Block*)rows[t])[group].values + 4 * step));
            UNROLL for (int p = 0; p < Panels; p++) dots[t][p] = in_order(add_products(dots[t][p], w[p], x, step));
          }
        }
        UNROLL for (int p = 0; p < Panels; p++) {
          Floats scale = weight.scale(panel + p, group);
          UNROLL for (int t = 0; t < Tokens; t++) {
            const Block& block = ((const Block*)rows[t])[group];
            Ints dot = nibbles ? join_pairs(dots[t][p]) + block.offset : dots[t][p];
            out[t][first + p] = fma(to_floats(dot), scale * block.scale, out[t][first + p]);
          }
        }
      }
    }
  }
};

using Tile = void (*)(const Weight&, int64_t strip, const void* const* rows, Strip* out);

template <template <Type, int> class Kind, Type type>
constexpr Tile tiles[tile_tokens] = {Kind<type, 1>::run, Kind<type, 2>::run, Kind<type, 3>::run,
                                     Kind<type, 4>::run, Kind<type, 5>::run, Kind<type, 6>::run};

// The tiles for this weight, indexed by token count - 1.
inline const Tile* tiles_for(const Weight& weight) {
  switch (weight.type) {
    case Type::float32: return tiles<FloatTile, Type::float32>;
    case Type::float16: return tiles<FloatTile, Type::float16>;
    case Type::bfloat16: return tiles<FloatTile, Type::bfloat16>;
    case Type::int8: return weight.integer_inputs ? tiles<IntegerTile, Type::int8> : tiles<FloatTile, Type::int8>;
    default: return weight.integer_inputs ? tiles<IntegerTile, Type::int4> : tiles<FloatTile, Type::int4>;
  }
}

}  // namespace moonlet
