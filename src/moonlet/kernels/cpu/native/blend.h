// Attention residuals: a token attends over the parts of its own residual.
#pragma once

#include <cmath>

#include "activations.h"
#include "rowwise.h"

namespace moonlet {

// The heads of `parts` are a token's parts. If there is a `branch`, it is first moved into the first of them.
struct BlendNorm {
  Rows parts, branch, out;
  const float *query, *weight;
  double eps;

  void run(Team& team) const {
    team.evenly(parts.tokens, [&](int64_t token) {
      const int64_t width = parts.width;
      if (branch.data) {
        float *first = parts.at(token), *added = branch.at(token);
        for (int64_t i = 0; i < width; i++) first[i] += added[i];
        std::fill_n(added, width, 0.0f);
      }

      float* shares = private_floats(parts.heads);
      for (int64_t part = 0; part < parts.heads; part++) shares[part] = score(parts.at(token, part));
      const float peak = *std::max_element(shares, shares + parts.heads);
      float total = 0;
      for (int64_t part = 0; part < parts.heads; part++) total += shares[part] = std::exp(shares[part] - peak);

      float* row = out.at(token);
      for (int64_t i = 0; i < width; i += lanes) {
        Floats blend{};
        for (int64_t part = 0; part < parts.heads; part++)
          blend = fma(load(parts.at(token, part) + i, width - i), splat(shares[part]), blend);
        store(row + i, blend / total, width - i);
      }
      normalize(row, row, width, weight, nullptr, eps);
    });
  }

  // The product of the query with the part, once that is RMS-normed.
  float score(const float* part) const {
    Floats products{}, squares{};
    for (int64_t i = 0; i < parts.width; i += lanes) {
      const Floats x = load(part + i, parts.width - i);
      products = fma(x, load(query + i, parts.width - i), products);
      squares = fma(x, x, squares);
    }
    return sum_of(products) / std::sqrt(sum_of(squares) / parts.width + (float)eps);
  }
};

}  // namespace moonlet
