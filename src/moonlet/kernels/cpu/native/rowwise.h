// Ops that treat each row on its own: norms and rotary positions.
#pragma once

#include <cmath>

#include "team.h"

namespace moonlet {

// The sum of `term(vector)` over a row. Four chains hide the latency of an addition.
template <class Term> INLINE float sum_over(const float* row, int64_t width, Term term) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * lanes <= width; i += 4 * lanes) UNROLL for (int v = 0; v < 4; v++) sums[v] += term(load(row + i + v * lanes));
  for (; i < width; i += lanes) sums[0] += lane_numbers() < (int32_t)(width - i) ? term(load(row + i, width - i)) : Floats{};
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// RMS norm, or layer norm when there is a bias. `to` may be `from`.
inline void normalize(const float* from, float* to, int64_t width, const float* weight, const float* bias, float eps) {
  const float mean = bias ? sum_over(from, width, [](Floats x) { return x; }) / width : 0;
  const float squares = sum_over(from, width, [&](Floats x) { return (x - mean) * (x - mean); });
  const float factor = 1 / std::sqrt(squares / width + eps);
  if (bias) {
    for (int64_t i = 0; i < width; i++) to[i] = (from[i] - mean) * factor * weight[i] + bias[i];
  } else {
    for (int64_t i = 0; i < width; i++) to[i] = from[i] * factor * weight[i];
  }
}

struct Norm {
  Rows x, out;
  const float *weight, *bias;
  double eps;

  void run(Team& team) const {
    team.evenly(x.tokens * x.heads, [&](int64_t row) {
      float* to = out.at(row / x.heads, row % x.heads);
      prefetch_for_writing(to, x.width * sizeof(float));
      normalize(x.at(row / x.heads, row % x.heads), to, x.width, weight, bias, eps);
    });
  }
};

// Adds `branch` to `x`, leaves zeros in its place, and writes the RMS norm of the sum.
struct AddNorm {
  Rows x, branch, out;
  const float* weight;
  double eps;

  void run(Team& team) const {
    team.evenly(x.tokens, [&](int64_t token) {
      float *row = x.at(token), *added = branch.at(token);
      for (int64_t i = 0; i < x.width; i++) row[i] += added[i];
      std::fill_n(added, x.width, 0.0f);
      normalize(row, out.at(token), x.width, weight, nullptr, eps);
    });
  }
};

// A token's row of cos_sin holds the cosines of its pairs' angles, then their sines.
struct CosSin {
  Rows positions, out;
  const float* frequencies;
  const int32_t* axes;
  double amplitude;

  void run(Team& team) const {
    const int64_t pairs = out.width / 2;
    team.evenly(out.tokens, [&](int64_t token) {
      for (int64_t i = 0; i < pairs; i++) {
        const float angle = positions.at(token)[axes[i]] * frequencies[i];
        out.at(token)[i] = std::cos(angle) * (float)amplitude;
        out.at(token)[pairs + i] = std::sin(angle) * (float)amplitude;
      }
    });
  }
};

// Pairs are (2i, 2i + 1) if `adjacent`, else (i, i + width / 2).
inline void rotate(float* row, const float* cos_sin, int64_t width, bool adjacent) {
  const int64_t half = width / 2;
  auto turn = [&](float& a, float& b, int64_t pair) {
    const float cos = cos_sin[pair], sin = cos_sin[half + pair], first = a * cos - b * sin;
    b = a * sin + b * cos;
    a = first;
  };
  if (adjacent) {
    for (int64_t i = 0; i < half; i++) turn(row[2 * i], row[2 * i + 1], i);
  } else {
    for (int64_t i = 0; i < half; i++) turn(row[i], row[i + half], i);
  }
}

// `out` may be `x`.
struct Rope {
  Rows x, out, cos_sin;
  int64_t adjacent;

  void run(Team& team) const {
    team.evenly(x.tokens, [&](int64_t token) {
      for (int64_t head = 0; head < x.heads; head++) {
        if (out.data != x.data) std::copy_n(x.at(token, head), x.width, out.at(token, head));
        rotate(out.at(token, head), cos_sin.at(token), x.width, adjacent);
      }
    });
  }
};

}  // namespace moonlet
