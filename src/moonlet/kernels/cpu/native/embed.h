// Looking up tokens' embeddings.
#pragma once

#include "spread.h"
#include "team.h"

namespace moonlet {

// The table holds `count` tokens from `first` on. Others give zeros.
struct Embed {
  Rows out;
  const int32_t* tokens;
  const void* table;
  Type type;
  int64_t first, count, stride;
  double scale;

  void run(Team& team) const {
    team.evenly(out.tokens, [&](int64_t i) {
      const int64_t row = tokens[i] - first;
      if (row < 0 || row >= count) return (void)std::fill_n(out.at(i), out.width, 0.0f);
      with_float_type(type, [&](auto element) {
        auto* values = (const decltype(element)*)table + row * stride;
        for (int64_t d = 0; d < out.width; d += lanes) store(out.at(i) + d, load(values + d, out.width - d) * (float)scale, out.width - d);
      });
    });
  }
};

// The same from the rows of a quantized matrix.
struct EmbedPacked {
  Rows out;
  const int32_t* tokens;
  Weight weight;
  int64_t first, count;
  double scale;

  void run(Team& team) const {
    team.evenly(out.tokens, [&](int64_t i) {
      const int64_t row = tokens[i] - first;
      if (row < 0 || row >= count) return (void)std::fill_n(out.at(i), out.width, 0.0f);
      const Spread spread(weight, Form::units);
      const Place strip = spread.fill(weight.at(0, row / strip_rows));
      with_unit(weight, [&](auto element) { copy<decltype(element)>(spread.weight, strip, row % strip_rows, out.at(i)); });
      for (int64_t k = 0; weight.hadamard && k < out.width; k += group_size) transform(out.at(i) + k);
    });
  }

  static void transform(float* group) {
    Floats x[group_size / lanes];
    UNROLL for (int v = 0; v < group_size / lanes; v++) x[v] = load(group + v * lanes);
    hadamard_vectors(x);
    UNROLL for (int v = 0; v < group_size / lanes; v++) store(group + v * lanes, hadamard_lanes(x[v]));
  }

  template <class Element> void copy(const Weight& source, Place strip, int row, float* to) const {
    using U = Unit<Element>;
    const char* at = strip.values + row / lanes * source.stream_bytes;
    for (int64_t k = 0; k < out.width; k += U::inputs, at += U::bytes * lanes)
      UNROLL for (int i = 0; i < U::inputs; i++) to[k + i] = U(source, strip, k).value(at, row / lanes, i)[row % lanes] * (float)scale;
  }
};

}  // namespace moonlet
