// Convolutions of any dimension with the channels last, and the vocoder's activation between them.
#pragma once

#include "matmul.h"

namespace moonlet {

// A sum of products, one for each tap of the filter, whose matrices are a stack. A row of `x` is rounded once for all taps.
struct Convolve {
  Rows x, out;
  Weight weight;
  const int32_t* sources;  // [rows of out, taps]: the row of `x` under each tap
  int64_t taps;
  const float* bias;
  Activation activation;

  void run(Team& team) const {
    Inputs inputs(team, Commons::inputs, x, weight);
    const int64_t spans = ceil_div(out.tokens, inputs.cached_tokens());
    Slabs slabs(team, weight, 32, spans);
    team.each(spans * slabs.count, [&](int64_t task) {
      const int64_t span = task / slabs.count, first = out.tokens * span / spans, count = out.tokens * (span + 1) / spans - first;
      for (int64_t tap = 0; tap < taps; tap++)
        multiply(
            weight, slabs.across(task % slabs.count, tap, std::min(tap + 1, taps - 1)), inputs, count,
            [&](int64_t i) { return inputs.row(sources[(first + i) * taps + tap]); },
            [&](int64_t i, int64_t strip) { return out.at(first + i) + strip * strip_rows; },
            [&](int64_t i, int64_t strip, const Strip& sums) { add(out.at(first + i), strip, tap, sums); });
    });
  }

  INLINE void add(float* row, int64_t strip, int64_t tap, const Strip& sums) const {
    Strip y = {};
    each_panel(strip, out.width, [&](int p, int64_t column, int64_t left) { y[p] = sums[p] + load((tap ? row : bias) + column, left); });
    if (tap + 1 == taps) activate(activation, y);
    each_panel(strip, out.width, [&](int p, int64_t column, int64_t left) { store(row + column, y[p], left); });
  }
};

// It repeats with every pi, and within pi / 2 of zero the sine's Taylor series to r^11 is within 6e-8.
INLINE Floats sine_squared(Floats x) {
  const Floats n = round(x * 0.318309886f), r = fma(n, splat(-9.67653590e-4f), fma(n, splat(-3.140625f), x));  // pi in two parts
  Floats series = splat(-1.0f / 39916800);
  UNROLL for (float term : {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f}) series = fma(series, r * r, splat(term));
  return (series * r) * (series * r);
}

struct Snake {
  Rows x, out;
  const float *frequencies, *heights;

  void run(Team& team) const {
    team.evenly(x.tokens, [&](int64_t token) {
      for (int64_t i = 0, left = x.width; left > 0; i += lanes, left -= lanes) {
        const Floats some = load(x.at(token) + i, left);
        store(out.at(token) + i, fma(sine_squared(some * load(frequencies + i, left)), load(heights + i, left), some), left);
      }
    });
  }
};

}  // namespace moonlet
