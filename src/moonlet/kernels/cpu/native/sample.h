// From scores to tokens, as `Backend.sample` defines it, so that a recorded step can go on from what it has sampled.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>

#include "activations.h"
#include "team.h"

namespace moonlet {

struct Sample {
  struct SamplingRow { double temperature, min_p, top_k, top_p, uniform; };
  static constexpr int64_t not_finite = -1;

  Rows scores;
  const SamplingRow* settings;
  int64_t* tokens;

  void run(Team& team) const {
    team.evenly(scores.tokens, [&](int64_t row) { tokens[row] = sample(scores.at(row), scores.width, settings[row]); });
  }

  static int64_t sample(const float* row, int64_t count, const SamplingRow& options) {
    const float* best = std::max_element(row, row + count);
    if (!std::isfinite(*best) || std::any_of(row, row + count, [](float score) { return std::isnan(score); })) return not_finite;
    if (!options.temperature) return best - row;

    float *weights = private_floats(2 * count), *ranked = weights + count;
    const float temperature = std::min(options.temperature, 1e38);
    for (int64_t i = 0; i < count; i += lanes) {
      const Floats some = exp((load(row + i, count - i) - *best) / temperature);
      store(weights + i, some >= (float)options.min_p ? some : Floats{}, count - i);
    }
    float *end = std::partial_sort_copy(weights, weights + count, ranked, ranked + (int64_t)std::min<double>(options.top_k, count), std::greater<>());
    const double wanted = options.top_p * std::accumulate(ranked, end, 0.0);
    double mass = *ranked;
    float* least = ranked;
    while (least + 1 < end && mass < wanted) mass += *++least;

    int64_t token = 0, ties = std::count(ranked, least + 1, *least);  // of equal tokens, the first are kept
    double running = 0;
    for (int64_t i = 0; i < count && running <= options.uniform * mass; i++)
      if (weights[i] > *least || (weights[i] == *least && ties-- > 0)) running += weights[token = i];
    return token;
  }
};

}  // namespace moonlet
