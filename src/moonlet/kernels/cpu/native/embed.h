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
      const Weight stored = weight.sorts_inputs() ? weight.as_stored(0) : weight;
      const Spread spread(stored, Form::units);
      const Place strip = spread.fill(stored.at(0, row / strip_rows));
      auto copy_as = [&](auto element) { copy<decltype(element)>(spread.weight, strip, row % strip_rows, out.at(i)); };
      if (stored.type == Type::e4m3 && stored.integer_inputs) copy_as(RecodedFp8{});
      else with_unit(stored, copy_as);
      for (int64_t k = 0; weight.hadamard && k < out.width; k += group_size) transform(out.at(i) + k);
    });
  }

  static void transform(float* group) {
    Group x;
    load_group(group, true, x);
    std::memcpy(group, x, sizeof x);
  }

  template <class Element> void copy(const Weight& source, Place strip, int row, float* to) const {
    using U = Unit<Element>;
    const char* at = strip.values + row / lanes * source.stream_bytes;
    const uint16_t* order = weight.order(0);
    for (int64_t k = 0; k < out.width; k += U::inputs, at += U::bytes * lanes)
      UNROLL for (int i = 0; i < U::inputs; i++) {
        const Floats panel = U(source, strip, k).value(at, row / lanes, i);
        to[order ? order[k + i] : k + i] = panel[row % lanes] * (float)scale;
      }
  }
};

}  // namespace moonlet
