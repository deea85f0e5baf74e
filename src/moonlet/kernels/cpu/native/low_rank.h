// The low-rank updates of LoRA adapters. `low_rank.py` in the package above draws their layout.
//
// Each token has its own adapter and each choice its own expert, so few rows share a matrix, and the time goes to
// reading and widening it. Rows are therefore taken one at a time, which also gives them the same bits in any batch.
// int8 factors meet activations that are rounded to int16, which takes half the instructions of float32.
#pragma once

#include <type_traits>

#include "team.h"

namespace moonlet {

// A row is one head of a token, or one of its choices of an expert.
struct LowRank {
  static constexpr int64_t block = 64, block_vectors = block / lanes;
  static constexpr int64_t fetched_ahead = 4096;  // bytes
  static constexpr int64_t max_pairs = 256;       // An int32 holds the sum of so many pairs of products.

  struct Segment {
    const char* values;
    const float* scales;
    int64_t rank, start, stop;
  };

  // The rows of `x` as int16, padded with zeros to whole blocks, and what a 1 is worth in each.
  struct Rounded {
    float* steps;
    int16_t* values;
  };

  Rows x, out;
  const int32_t* token_ids;  // if given, they stand for one-hot inputs, and `x` is not read
  const Segment* segments;   // [slots, max_segments]
  int64_t max_segments, count, inputs;
  Type type;
  const int32_t* slots;
  int64_t slot_stride, heads, first;
  const int32_t* experts;  // if given, [tokens, heads]
  const float* weights;    // if given, [tokens, heads], and a token's rows are summed into one
  int64_t accumulate;
  double scale;

  void run(Team& team) const {
    if (type == Type::int8) return run_as<int8_t>(team);
    if (type == Type::bfloat16) return run_as<BFloat16>(team);
    run_as<float>(team);
  }

  template <class Element> void run_as(Team& team) const {
    if (!accumulate) team.evenly(out.tokens * out.heads, [&](int64_t row) { std::fill_n(out.at(row / out.heads, row % out.heads), out.width, 0.0f); });

    int64_t max_rank = 0, used_segments = 0;
    for (int64_t token = 0; token < out.tokens; token++)
      for (int64_t index = 0; index < max_segments && segment_of(token, index); index++) {
        max_rank = std::max(max_rank, segment_of(token, index)->rank);
        used_segments = std::max(used_segments, index + 1);
      }
    if (!max_rank) return;

    float* all_shrunk = team.shared<float>(Commons::hidden, out.tokens * heads * used_segments * max_rank);
    auto shrunk = [&](int64_t token, int64_t head, int64_t index) { return all_shrunk + ((token * heads + head) * used_segments + index) * max_rank; };
    Rounded rounded{};
    if (std::is_same_v<Element, int8_t> && !token_ids) rounded = round_inputs(team);
    each_part(team, heads, used_segments, [&](int64_t token, int64_t head, int64_t index, int64_t part, int64_t parts) {
      shrink<Element>(token, head, *segment_of(token, index), part, parts, rounded, shrunk(token, head, index));
    });
    // A task owns some columns of an output row, and adds that row's updates in order.
    each_part(team, out.heads, used_segments, [&](int64_t token, int64_t out_head, int64_t index, int64_t part, int64_t parts) {
      for (int64_t head = weights ? 0 : out_head; head < (weights ? heads : out_head + 1); head++)
        expand<Element>(matrix_of(token, head), *segment_of(token, index), part, parts, shrunk(token, head, index), out.at(token, out_head));
    });
  }

  // Returns null if the token has no adapter, or its adapter has no such segment.
  const Segment* segment_of(int64_t token, int64_t index) const {
    const int64_t slot = slots[token * slot_stride];
    if (slot < 0) return nullptr;
    const Segment* segment = segments + slot * max_segments + index;
    return segment->rank ? segment : nullptr;
  }

  int64_t matrix_of(int64_t token, int64_t head) const {
    if (token_ids) return 0;
    return experts ? experts[token * heads + head] - first : first + head;
  }

  // Calls `f(token, head, segment, part, parts)`. A segment is cut into parts only if the threads would lack work.
  template <class F> void each_part(Team& team, int64_t row_heads, int64_t used_segments, F f) const {
    const int64_t wholes = out.tokens * row_heads * used_segments, parts = ceil_div(team.threads, wholes);
    team.each(wholes * parts, [&](int64_t task) {
      const int64_t row = task / parts / used_segments, index = task / parts % used_segments;
      if (segment_of(row / row_heads, index)) f(row / row_heads, row % row_heads, index, task % parts, parts);
    });
  }

  template <class Element> const Element* values_of(const Segment& segment, int64_t matrix) const {
    const int64_t per_component = round_up(inputs, block) + round_up(segment.stop - segment.start, block);
    return (const Element*)segment.values + matrix * segment.rank * per_component;
  }

  template <class Element> static INLINE void fetch_ahead(const Element* at) {
    UNROLL for (size_t line = 0; line < block * sizeof(Element); line += 64) __builtin_prefetch((const char*)at + fetched_ahead + line);
  }

  // Writes `padded` values, and returns what a 1 is worth.
  static float round_row(const float* row, int64_t width, int64_t padded, int16_t* to) {
    Floats peaks{};
    for (int64_t i = 0; i < width; i += lanes) peaks = max(peaks, abs(load(row + i, width - i)));
    const float step = std::max(max_of(peaks), 1e-30f) / 32767;
    for (int64_t i = 0; i < padded; i += lanes) write(to + i, to_shorts(i < width ? load(row + i, width - i) : Floats{}, 1 / step));
    return step;
  }

  Rounded round_inputs(Team& team) const {
    const int64_t rows = x.tokens * x.heads, padded = round_up(inputs, block), step_room = round_up(rows, block);
    float* memory = team.shared<float>(Commons::inputs, step_room + rows * padded / 2);
    const Rounded rounded{memory, (int16_t*)(memory + step_room)};
    team.evenly(rows, [&](int64_t row) {
      if (segment_of(row / x.heads, 0)) rounded.steps[row] = round_row(x.at(row / x.heads, row % x.heads), inputs, padded, rounded.values + row * padded);
    });
    return rounded;
  }

  // Writes some components of A x, with every scale applied.
  template <class Element> void shrink(int64_t token, int64_t head, const Segment& segment, int64_t part, int64_t parts, const Rounded& rounded, float* shrunk) const {
    const int64_t matrix = matrix_of(token, head);
    if (matrix < 0 || matrix >= count) return;
    const float row_scale = (float)scale * (weights ? weights[token * heads + head] : 1);
    for (int64_t component = segment.rank * part / parts; component < segment.rank * (part + 1) / parts; component++) {
      const Element* a = values_of<Element>(segment, matrix) + component * round_up(inputs, block);
      const float sum = token_ids ? element(a, token_ids[token] - first) : dot(a, token, x.heads > 1 ? head : 0, rounded);
      shrunk[component] = sum * segment.scales[matrix * segment.rank + component] * row_scale;
    }
  }

  template <class Element> float element(const Element* a, int64_t column) const { return column < 0 || column >= inputs ? 0 : load(a + column, 1)[0]; }

  float dot(const int8_t* a, int64_t token, int64_t head, const Rounded& rounded) const {
    const int64_t padded = round_up(inputs, block), row = token * x.heads + head;
    const int16_t* shorts = rounded.values + row * padded;
    Floats total{};
    for (int64_t start = 0; start < padded; start += max_pairs * block) {
      Ints sums[block_vectors / 2] = {};
      for (int64_t i = start; i < std::min(padded, start + max_pairs * block); i += block) {
        fetch_ahead(a + i);
        UNROLL for (int v = 0; v < block_vectors / 2; v++) add_short_dots(sums[v], load_shorts(a + i + 2 * v * lanes), load_shorts(shorts + i + 2 * v * lanes));
      }
      UNROLL for (const Ints& sum : sums) total += to_floats(sum);
    }
    return sum_of(total) * rounded.steps[row];
  }

  template <class Element> float dot(const Element* a, int64_t token, int64_t head, const Rounded&) const {
    const float* row = x.at(token, head);
    Floats sums[block_vectors] = {};
    int64_t i = 0;
    for (; i + block <= inputs; i += block) {
      fetch_ahead(a + i);
      UNROLL for (int v = 0; v < block_vectors; v++) sums[v] = fma(load(a + i + v * lanes), load(row + i + v * lanes), sums[v]);
    }
    Floats total{};
    for (; i < inputs; i += lanes) total = fma(load(a + i), load(row + i, inputs - i), total);
    UNROLL for (const Floats& sum : sums) total += sum;
    return sum_of(total);
  }

  template <class Element> static INLINE void sum_block(const Element* b, int64_t rank, const float* shrunk, Floats (&sums)[block_vectors]) {
    for (int64_t component = 0; component < rank; component++, b += block) {
      fetch_ahead(b);
      UNROLL for (int v = 0; v < block_vectors; v++) sums[v] = fma(load(b + v * lanes), splat(shrunk[component]), sums[v]);
    }
  }

  static INLINE void sum_block(const int8_t* b, int64_t rank, const int16_t* shrunk, float step, Floats (&sums)[block_vectors]) {
    for (int64_t start = 0; start < rank; start += 2 * max_pairs) {
      Ints exact[block_vectors] = {};
      for (int64_t component = start; component < std::min(rank, start + 2 * max_pairs); component += 2, b += 2 * block) {
        fetch_ahead(b);
        fetch_ahead(b + block);
        const Ints pair = splat(read<int32_t>(shrunk + component));
        UNROLL for (int v = 0; v < block_vectors; v++) add_short_dots(exact[v], load_shorts(b + 2 * v * lanes), pair);
      }
      UNROLL for (int v = 0; v < block_vectors; v++) sums[v] = fma(to_floats(exact[v]), splat(step), sums[v]);
    }
  }

  // Adds some blocks of B times `shrunk` to `row`.
  template <class Element> void expand(int64_t matrix, const Segment& segment, int64_t part, int64_t parts, const float* shrunk, float* row) const {
    if (matrix < 0 || matrix >= count) return;
    const int64_t outputs = segment.stop - segment.start, blocks = ceil_div(outputs, block);
    const Element* b = values_of<Element>(segment, matrix) + segment.rank * round_up(inputs, block);
    float step = 0;
    int16_t* shorts = nullptr;
    if constexpr (std::is_same_v<Element, int8_t>) {
      shorts = (int16_t*)private_floats(round_up(segment.rank, lanes));
      step = round_row(shrunk, segment.rank, round_up(segment.rank, lanes), shorts);
    }
    for (int64_t number = blocks * part / parts; number < blocks * (part + 1) / parts; number++) {
      Floats sums[block_vectors] = {};
      if constexpr (std::is_same_v<Element, int8_t>) sum_block(b + number * segment.rank * block, segment.rank, shorts, step, sums);
      else sum_block(b + number * segment.rank * block, segment.rank, shrunk, sums);
      UNROLL for (int v = 0; v < block_vectors; v++) {
        const int64_t column = number * block + v * lanes, left = outputs - column;
        if (left > 0) store(row + segment.start + column, load(row + segment.start + column, left) + sums[v], left);
      }
    }
  }
};

}  // namespace moonlet
