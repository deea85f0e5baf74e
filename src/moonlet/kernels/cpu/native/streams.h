// Ops on a residual of several streams. A token's streams are the heads of its `Rows`.
#pragma once

#include <cmath>

#include "activations.h"
#include "rowwise.h"

namespace moonlet {

// Calls `f(token, begin, end)` for pieces of each token's columns, so that one token fills the team.
template <class F> void in_column_pieces(Team& team, const Rows& rows, F f) {
  constexpr int64_t piece = 256;
  const int64_t pieces = ceil_div(rows.width, piece);
  team.evenly(rows.tokens * pieces, [&](int64_t task) {
    const int64_t begin = task % pieces * piece;
    f(task / pieces, begin, std::min(begin + piece, rows.width));
  });
}

// An RMS norm of each stream by itself.
struct StreamNorm {
  Rows x, out;
  const float* gain;  // [streams, width]
  double eps;

  void run(Team& team) const {
    team.evenly(x.tokens * x.heads, [&](int64_t task) {
      const int64_t token = task / x.heads, stream = task % x.heads;
      normalize(x.at(token, stream), out.at(token, stream), x.width, gain + stream * x.width, nullptr, eps);
    });
  }
};

// The sum of the streams, each times the sigmoids of its logits.
struct MixStreams {
  Rows x, logits, out;

  void run(Team& team) const {
    in_column_pieces(team, x, [&](int64_t token, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i += lanes) {
        Floats sum{};
        for (int64_t stream = 0; stream < x.heads; stream++)
          sum = fma(load(x.at(token, stream) + i, end - i), sigmoid(load(logits.at(token, stream) + i, end - i)), sum);
        store(out.at(token) + i, sum, end - i);
      }
    });
  }
};

// Adds `branch` to each stream, times twice the sigmoid of that stream's logit, and leaves zeros in its place.
struct AddToStreams {
  Rows streams, branch, logits;

  void run(Team& team) const {
    in_column_pieces(team, streams, [&](int64_t token, int64_t begin, int64_t end) {
      float* added = branch.at(token);
      for (int64_t stream = 0; stream < streams.heads; stream++) {
        const Floats weight = 2.0f * sigmoid(splat(logits.at(token)[stream]));
        float* row = streams.at(token, stream);
        for (int64_t i = begin; i < end; i += lanes) store(row + i, fma(load(added + i, end - i), weight, load(row + i, end - i)), end - i);
      }
      std::fill(added + begin, added + end, 0.0f);
    });
  }
};

// For each stream, the token's value times a gate, which opens as far as the stream's query matches its key.
struct GateByMatch {
  Rows queries, keys, value, out;

  static constexpr float least_match = 1e-6f;

  void run(Team& team) const {
    team.evenly(out.tokens * out.heads, [&](int64_t task) {
      const int64_t token = task / out.heads, stream = task % out.heads, width = out.width;
      Floats products{};
      for (int64_t i = 0; i < width; i += lanes)
        products = fma(load(queries.at(token, stream) + i, width - i), load(keys.at(token, stream) + i, width - i), products);
      const float match = sum_of(products) / std::sqrt((float)width);
      const float sign = (match > 0) - (match < 0);
      const Floats gate = sigmoid(splat(sign * std::sqrt(std::max(std::abs(match), least_match))));
      for (int64_t i = 0; i < width; i += lanes) store(out.at(token, stream) + i, load(value.at(token) + i, width - i) * gate, width - i);
    });
  }
};

}  // namespace moonlet
