// Computes a product's highest outputs again, from finer weights. `Backend.refine` states the rule.
#pragma once

#include <numeric>

#include "matmul.h"

namespace moonlet {

struct Refine {
  Rows x, out;
  Weight weight;
  int64_t runs, run_length;  // which is a whole number of strips
  double scale;

  void run(Team& team) const {
    const int64_t all = ceil_div(out.width, run_length), count = std::min(runs, all), strips = run_length / strip_rows;
    float* peaks = team.shared<float>(Commons::hidden, out.tokens * all);
    int32_t* order = team.shared<int32_t>(Commons::grouping, out.tokens * all);
    team.evenly(out.tokens * all, [&](int64_t task) { peaks[task] = peak(out.at(task / all), task % all * run_length); });
    team.evenly(out.tokens, [&](int64_t token) {
      const float* own = peaks + token * all;
      int32_t* first = order + token * all;
      std::iota(first, first + all, 0);
      std::partial_sort(first, first + count, first + all, [&](int32_t a, int32_t b) { return own[a] != own[b] ? own[a] > own[b] : a < b; });
    });

    Inputs inputs(team, Commons::inputs, x, weight);
    team.each(out.tokens * count, [&](int64_t task) {
      const int64_t token = task / count, begin = order[token * all + task % count] * strips;
      const int64_t following = order[token * all + std::min(task % count + 1, count - 1)] * strips;
      multiply(
          weight, {0, begin, std::min(begin + strips, weight.strips), 0, following}, inputs, 1, [&](int64_t) { return inputs.row(token); },
          [&](int64_t, int64_t strip) { return out.at(token) + strip * strip_rows; },
          [&](int64_t, int64_t strip, const Strip& sums) {
            each_panel(strip, out.width, [&](int p, int64_t column, int64_t left) { store(out.at(token) + column, sums[p] * (float)scale, left); });
          });
    });
  }

  // Never NaN, which could not be sorted.
  float peak(const float* row, int64_t first) const {
    const int64_t end = std::min(first + run_length, out.width);
    Floats peaks = splat(-INFINITY);
    for (int64_t i = first; i < end; i += lanes) peaks = lane_numbers() < (int32_t)(end - i) ? max(load(row + i, end - i), peaks) : peaks;
    return max_of(peaks);
  }
};

}  // namespace moonlet
