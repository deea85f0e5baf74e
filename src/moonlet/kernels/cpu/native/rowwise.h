// Ops that treat each row on its own: norms and rotary positions.
#pragma once

#include <cmath>

#include "team.h"

namespace moonlet {

// RMS norm, or layer norm when there is a bias. `out` may be `x`.
struct Norm {
  Rows x, out;
  const float *weight, *bias;
  double eps;

  void run(Team& team) const {
    team.evenly(x.tokens * x.heads, [&](int64_t row) {
      normalize(x.at(row / x.heads, row % x.heads), out.at(row / x.heads, row % x.heads));
    });
  }

  void normalize(const float* from, float* to) const {
    const int64_t width = x.width;
    Floats sums{}, squares{};
    if (bias)
      for (int64_t i = 0; i < width; i += lanes) sums += load(from + i, width - i);
    const float mean = sum_of(sums) / width;
    for (int64_t i = 0; i < width; i += lanes) {
      Floats centred = lane_numbers() < (int32_t)(width - i) ? load(from + i, width - i) - mean : Floats{};
      squares = fma(centred, centred, squares);
    }
    const float factor = 1 / std::sqrt(sum_of(squares) / width + (float)eps);
    for (int64_t i = 0; i < width; i += lanes) {
      Floats y = (load(from + i, width - i) - mean) * factor * load(weight + i, width - i);
      store(to + i, bias ? y + load(bias + i, width - i) : y, width - i);
    }
  }
};

// Turns pairs of values. `out` may be `x`. A token's row of `turns` holds its cosines, then its sines.
struct Rope {
  Rows x, out, turns;
  int64_t adjacent;  // pairs are (2i, 2i + 1) rather than (i, i + width / 2)

  void run(Team& team) const {
    const int64_t half = x.width / 2;
    team.evenly(x.tokens, [&](int64_t token) {
      const float *cos = turns.at(token), *sin = cos + half;
      for (int64_t head = 0; head < x.heads; head++) {
        float* row = out.at(token, head);
        if (out.data != x.data) std::copy_n(x.at(token, head), x.width, row);
        if (adjacent) {
          for (int64_t i = 0; i < half; i++) turn(row[2 * i], row[2 * i + 1], cos[i], sin[i]);
        } else {
          for (int64_t i = 0; i < half; i++) turn(row[i], row[i + half], cos[i], sin[i]);
        }
      }
    });
  }

  static INLINE void turn(float& a, float& b, float cos, float sin) {
    float first = a * cos - b * sin;
    b = a * sin + b * cos;
    a = first;
  }
};

}  // namespace moonlet
