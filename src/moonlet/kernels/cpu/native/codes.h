// Unpacking quantized weights: codes into bytes, and scales and offsets into floats.
//
// A group of 32 codes of n bits takes n words in each lane: first those with the codes' low bits, and then,
// for 3, 5 and 6 bits, those with the others. Four consecutive inputs lie in the four bytes of a word, so
// that one shift and one mask give them. For 4 bits, the first word is:
//
//   byte          3         2         1         0
//   inputs    | 7 | 3 | | 6 | 2 | | 5 | 1 | | 4 | 0 |
#pragma once

#include <type_traits>

#include "blocks.h"
#include "weight.h"

namespace moonlet {

template <int Bits, bool Table = false> struct Codes {
  static constexpr int bits = Bits, high_bits = Bits == 6 ? 2 : Bits % 2, low_bits = Bits - high_bits, group_bytes = Bits * sizeof(Ints);
  static constexpr bool wide = Bits == 8 || Table;  // whether `four` fills its bytes
  static constexpr bool spread = false;

  // The `step`th four codes of every row in a group, or their entries in the table, as unsigned bytes.
  static INLINE Ints four(const char* group, int step, Ints table) {
    Words codes = field<low_bits, 0>(group, step);
    if constexpr (high_bits > 0) codes |= field<high_bits, low_bits>(group + low_bits * sizeof(Ints), step);
    return Table ? look_up(table, (Ints)codes) : (Ints)codes;
  }

 private:
  // Moved up to bit `To` of each byte.
  template <int Width, int To> static INLINE Words field(const char* words, int step) {
    const Words word = read<Words>(words + step * Width / 8 * sizeof(Ints));
    const int from = step * Width % 8;
    return (from >= To ? word >> (from - To) : word << (To - from)) & 0x01010101u * (((1 << Width) - 1) << To);
  }
};

// Calls `f` with the `Codes` of a weight.
template <class F> INLINE auto with_codes(const Coding& coding, F f) {
  if (coding.has_table()) return coding.bits == 3 ? f(Codes<3, true>{}) : f(Codes<4, true>{});
  switch (coding.bits) {
    case 2: return f(Codes<2>{});
    case 3: return f(Codes<3>{});
    case 4: return f(Codes<4>{});
    case 5: return f(Codes<5>{});
    case 6: return f(Codes<6>{});
    default: return f(Codes<8>{});
  }
}

inline bool is_wide(const Coding& coding) { return coding.bits == 8 || coding.has_table(); }

// Integer tiles scale each 32 inputs in this many parts. Codes of 6 bits need two, or their products would
// overflow 16 bits. Those of 2 and 3 bits mostly come in groups of 16, and are given no other tiles.
inline int parts_of(const Coding& coding) { return coding.group_shift == 4 || coding.bits < 4 || coding.bits == 6 ? 2 : 1; }

// One group of a panel: weight = (byte - zero) * scale - minimum.
struct Factors {
  Floats scale, zero, minimum;
};

// The same for integer tiles: weight = byte * scale - minimum.
struct Folded {
  Floats scale, minimum;
};

struct Nibbles { uint8_t bits; };  // a scale below a minimum

// Widens the scales of inputs [`begin`, `end`) for a panel and the next. `out` is [run of 2^`shift` inputs][panel of the strip].
template <class Scale, class Out>
void widen_scales(const Coding& coding, const char* record, int panel, int shift, int64_t begin, int64_t end, Out* out) {
  constexpr bool folding = std::is_same_v<Out, Folded>;
  const float bias = signed_dots && is_wide(coding) ? 128 : 0, usual_zero = coding.zero, step = coding.step;  // Arm's tiles subtract the bias
  const int64_t group_shift = coding.group_shift, column = panel * lanes;
  const char* offsets = record + coding.offsets_at;

  for (int64_t input = begin; input < end;) {
    const int64_t super = input >> coding.super_shift, stop = std::min(end, (super + 1) << coding.super_shift);
    auto super_factor = [&](int64_t start, int p) {
      if (!start) return splat(1.0f);
      const int64_t at = super * strip_rows + column + p * lanes;
      return with_float_type(coding.super_type, [&](auto element) { return load((const decltype(element)*)(record + start) + at); });
    };
    const Floats super_scales[] = {super_factor(coding.super_scales_at, 0) * step, super_factor(coding.super_scales_at, 1) * step};
    const Floats super_minimums[] = {super_factor(coding.super_minimums_at, 0), super_factor(coding.super_minimums_at, 1)};

    auto each = [&](auto are_minimums, auto scale_at, auto offset_at) {
      for (; input < stop; input += int64_t{1} << shift, out += strip_panels) {
        UNROLL for (int p = 0; p < 2; p++) {
          const int64_t at = (input >> group_shift) * strip_rows + column + p * lanes;
          const Floats scale = scale_at(at) * super_scales[p], zero = are_minimums ? Floats{} : offset_at(at);
          const Floats minimum = are_minimums ? offset_at(at) * super_minimums[p] : Floats{};
          if constexpr (!folding) out[panel + p] = {scale, zero, minimum};
          else if constexpr (are_minimums) out[panel + p] = {scale, signed_dots ? minimum - bias * scale : minimum};
          else out[panel + p] = {scale, (signed_dots ? zero - bias : zero) * scale};
        }
      }
    };
    if constexpr (std::is_same_v<Scale, Nibbles>) {
      auto both = [&](int64_t at) { return extend((const uint8_t*)record + at); };
      each(std::true_type(), [&](int64_t at) { return to_floats(both(at) & 15); }, [&](int64_t at) { return to_floats(both(at) >> 4); });
    } else {
      auto scale = [&](int64_t at) { return load((const Scale*)record + at); };
      if (coding.offsets == Coding::Offsets::minimum) each(std::true_type(), scale, [&](int64_t at) { return load((const Scale*)offsets + at); });
      else if (coding.offsets == Coding::Offsets::none) each(std::false_type(), scale, [&](int64_t) { return splat(usual_zero); });
      else each(std::false_type(), scale, [&](int64_t at) { return to_floats(extend((const uint8_t*)offsets + at)); });
    }
  }
}

template <class Out> auto scale_widener(const Coding& coding) {
  switch (coding.scale_type) {
    case Type::int8: return widen_scales<int8_t, Out>;
    case Type::uint8: return widen_scales<Nibbles, Out>;
    case Type::e4m3: return widen_scales<E4M3, Out>;
    case Type::e8m0: return widen_scales<E8M0, Out>;
    default: return with_float_type(coding.scale_type, [](auto element) { return widen_scales<decltype(element), Out>; });
  }
}

// Whether all that it takes to widen a scale is to load it. Such codes have tiles of their own.
inline bool is_plain(const Coding& c) {
  const bool has_tiles = (c.bits == 4 || c.bits == 8) && (c.scale_type == Type::bfloat16 || c.scale_type == Type::float16);
  return has_tiles && !c.has_table() && c.offsets == Coding::Offsets::none && !c.super_scales_at && c.group_shift == 5;
}

}  // namespace moonlet
