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
  const void* weights;  // [groups, 32]
  Type type;
  int64_t groups, bits, hadamard;
  const float* levels;  // the candidates for the integer that a group's peak maps to
  int64_t level_count;
  uint8_t* values;
  BFloat16* scales;

  // Each lane works on a group of its own, so the search needs no horizontal sums.
  void run(Team& team) const {
    team.evenly(ceil_div(groups, lanes), [&](int64_t task) {
      const int64_t first = task * lanes, count = std::min<int64_t>(lanes, groups - first);
      Floats w[group_size];
      load_transposed(first, count, w);
      if (hadamard) {
        hadamard_vectors(w);
        for (Floats& each : w) each *= 1.0f / group_size;
      }
      const Words scale = to_bfloat16(best_scale(w));
      const Floats inverse = reciprocal((Floats)(scale << 16));

      const int width = bits == 4 ? 4 : 8, per_word = 32 / width;
      for (int word = 0; word < width; word++) {
        Words packed{};
        for (int i = 0; i < per_word; i++) {
          Ints q = to_ints(nearest(w[word * per_word + i] * inverse));
          packed |= (Words)(bits == 4 ? q + 8 : q & 255) << i * width;
        }
        for (int lane = 0; lane < count; lane++) write<uint32_t>(values + ((first + lane) * width + word) * 4, packed[lane]);
      }
      for (int lane = 0; lane < count; lane++) scales[first + lane].bits = scale[lane];
    });
  }

  void load_transposed(int64_t first, int64_t count, Floats* w) const {
    float rows[lanes][group_size] = {};
    with_float_type(type, [&](auto element) {
      auto* from = (const decltype(element)*)weights + first * group_size;
      for (int64_t i = 0; i < count * group_size; i += lanes) store(rows[i / group_size] + i % group_size, load(from + i));
    });
    for (int i = 0; i < group_size; i++) UNROLL for (int lane = 0; lane < lanes; lane++) w[i][lane] = rows[lane][i];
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
  static INLINE Words to_bfloat16(Floats x) { return ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16; }
};

}  // namespace moonlet
