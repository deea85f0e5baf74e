// Rounds weights to integers.
#pragma once

#include "tiles.h"

namespace moonlet {

// To int16, in the groups that `round_to_shorts` takes.
struct Shorten {
  const void* weights;  // [rows, inputs]
  Type type;
  int64_t rows, inputs;
  int16_t* values;  // [rows, padded inputs]
  float* scales;    // [rows, groups]

  void run(Team& team) const {
    const int64_t groups = ceil_div(inputs, short_group_size), padded = round_up(inputs, short_padding);
    team.evenly(rows * groups, [&](int64_t task) {
      const int64_t row = task / groups, first = task % groups * short_group_size;
      scales[task] = with_float_type(type, [&](auto element) {
        auto* from = (const decltype(element)*)weights + row * inputs + first;
        return round_to_shorts(from, std::min<int64_t>(short_group_size, inputs - first), values + row * padded + first);
      });
    });
  }
};

// In groups of 32: to int4, or to wider levels with an int8 each. `reference.quantize` states the method.
struct Quantize {
  const void* weights;  // [rows, inputs]
  Type type;
  int64_t rows, inputs, bits, hadamard;
  const float* levels;  // the candidates for the integer that a group's peak maps to
  int64_t level_count;
  uint8_t* values;
  void* scales;          // [rows, groups]: bfloat16, or int8 if there are `row_scales`
  BFloat16* row_scales;  // [rows]

  // Each lane works on a row of its own, so the search needs no horizontal sums.
  void run(Team& team) const {
    const int64_t groups = inputs / group_size;
    team.evenly(ceil_div(rows, lanes), [&](int64_t task) {
      const int64_t first = task * lanes, count = std::min<int64_t>(lanes, rows - first);
      Floats* w = (Floats*)private_floats((inputs + groups) * lanes);
      Floats* best = w + inputs;
      Floats largest{};
      for (int64_t group = 0; group < groups; group++) {
        load_transposed(first, count, group, w + group * group_size);
        best[group] = best_scale(w + group * group_size);
        largest = max(largest, abs(best[group]));
      }

      const Floats row_scale = to_bfloat16(largest / 127);
      for (int lane = 0; row_scales && lane < count; lane++) row_scales[first + lane] = bfloat16_in(row_scale, lane);
      for (int64_t group = 0; group < groups; group++) {
        const Floats scale = row_scales ? to_int8(best[group] * reciprocal(row_scale)) : to_bfloat16(best[group]);
        for (int lane = 0; lane < count; lane++) {
          const int64_t at = (first + lane) * groups + group;
          if (row_scales) ((int8_t*)scales)[at] = scale[lane];
          else ((BFloat16*)scales)[at] = bfloat16_in(scale, lane);
        }
        store_codes(first, count, group, w + group * group_size, reciprocal(row_scales ? scale * row_scale : scale));
      }
    });
  }

  void load_transposed(int64_t first, int64_t count, int64_t group, Floats* to) const {
    float by_row[lanes][group_size] = {};
    with_float_type(type, [&](auto element) {
      auto* from = (const decltype(element)*)weights + first * inputs + group * group_size;
      for (int64_t row = 0; row < count; row++)
        UNROLL for (int i = 0; i < group_size; i += lanes) store(by_row[row] + i, load(from + row * inputs + i));
    });
    Floats w[group_size];
    for (int i = 0; i < group_size; i++) UNROLL for (int lane = 0; lane < lanes; lane++) w[i][lane] = by_row[lane][i];
    if (hadamard) hadamard_vectors(w);
    for (int i = 0; i < group_size; i++) to[i] = hadamard ? w[i] * (1.0f / group_size) : w[i];
  }

  void store_codes(int64_t first, int64_t count, int64_t group, const Floats* w, Floats inverse) const {
    const int width = bits == 4 ? 4 : 8, per_word = 32 / width;
    for (int word = 0; word < width; word++) {
      Words packed{};
      for (int i = 0; i < per_word; i++) {
        Ints q = to_ints(nearest(w[word * per_word + i] * inverse));
        packed |= (Words)(bits == 4 ? q + 8 : q & 255) << i * width;
      }
      for (int lane = 0; lane < count; lane++) write<uint32_t>(values + ((first + lane) * inputs + group * group_size) * width / 8 + 4 * word, packed[lane]);
    }
  }

  Floats best_scale(const Floats* w) const {
    Floats peak{}, best{}, best_fit{};
    for (int i = 0; i < group_size; i++) peak = abs(w[i]) > abs(peak) ? w[i] : peak;
    for (int64_t n = 0; n < level_count; n++) {
      Floats inverse = levels[n] * reciprocal(peak), wq{}, qq{};
      for (int i = 0; i < group_size; i++) {
        Floats q = nearest(w[i] * inverse);
        wq = fma(w[i], q, wq);
        qq = fma(q, q, qq);
      }
      Floats scale = wq * reciprocal(qq), fit = scale * wq;
      best = fit > best_fit ? scale : best;
      best_fit = max(fit, best_fit);
    }
    return best;
  }

  INLINE Floats nearest(Floats x) const {
    const float limit = 1 << (bits - 1);
    return min(max(round(x), splat(-limit)), splat(limit - 1));
  }

  static INLINE Floats reciprocal(Floats x) { return abs(x) > 1e-30f ? 1.0f / x : Floats{}; }
  static INLINE Floats to_int8(Floats x) { return min(max(round(x), splat(-127.0f)), splat(127.0f)); }
  static INLINE Floats to_bfloat16(Floats x) { return (Floats)(((Words)x + 0x7fff + ((Words)x >> 16 & 1)) & 0xffff0000); }
  static INLINE BFloat16 bfloat16_in(Floats rounded, int lane) { return {uint16_t(((Words)rounded)[lane] >> 16)}; }
};

}  // namespace moonlet
