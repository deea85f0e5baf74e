// From tiles to whole products: preparing the activations, and cutting the work to fit the caches.
#pragma once

#include "activations.h"
#include "tiles.h"

namespace moonlet {

inline void round_to_block(const float* x, bool for_nibbles, Block& block) {
  constexpr int vectors = group_size / lanes;
  Floats peaks{}, sums{};
  UNROLL for (int v = 0; v < vectors; v++) {
    Floats values = load(x + v * lanes);
    peaks = max(peaks, abs(values));
    // Two neighbours times weights of up to 255 must fit 16 bits, so their sum is kept within 128.
    // That costs a fraction of a bit, and saves moving the weights' signs onto the activations.
    if (!for_nibbles) peaks = max(peaks, abs(values + swap_lanes<1>(values, std::make_integer_sequence<int, lanes>())));
  }
  float peak = std::max(max_of(peaks), 1e-30f), inverse = 127 / peak;
  int32_t rounded[group_size];
  UNROLL for (int v = 0; v < vectors; v++) {
    Floats scaled = load(x + v * lanes) * inverse;
    sums += round(scaled);
    write(rounded + v * lanes, to_ints(scaled));
  }
  int8_t bytes[group_size];
  for (int i = 0; i < group_size; i++) bytes[i] = rounded[i];
  if (for_nibbles) {
    UNROLL for (int i = 0; i < group_size; i++) block.values[i] = bytes[i / 8 * 8 + i % 4 * 2 + i % 8 / 4];
  } else {
    std::memcpy(block.values, bytes, group_size);
  }
  // NaN has no int8 form, so the scale carries it on to the output.
  float sum = sum_of(sums);
  block.scale = sum == sum ? peak / 127 : sum;
  block.offset = sum == sum ? (for_nibbles ? -8 : -128) * (int32_t)sum : 0;
}

// Activations in the form that a weight's tiles read. The whole team constructs this together.
class Inputs {
 public:
  Inputs(Team& team, Commons::Slot slot, const Rows& x, const Weight& weight) : x_(x), groups_(x.width / group_size) {
    if (!weight.integer_inputs) return;
    blocks_ = team.shared<Block>(slot, x.tokens * x.heads * groups_);
    team.evenly(x.tokens * x.heads, [&](int64_t row) {
      const float* values = x.at(row / x.heads, row % x.heads);
      for (int64_t group = 0; group < groups_; group++)
        round_to_block(values + group * group_size, weight.type == Type::int4, blocks_[row * groups_ + group]);
    });
  }

  const void* row(int64_t token, int64_t head = 0) const {
    return blocks_ ? (const void*)(blocks_ + (token * x_.heads + head) * groups_) : x_.at(token, head);
  }

  // How many tokens stay in the L2 cache (512 KB on the smallest targets) while weights stream by.
  int64_t cached_tokens() const {
    int64_t row_bytes = blocks_ ? groups_ * sizeof(Block) : x_.width * sizeof(float);
    return std::clamp<int64_t>(192 * 1024 / row_bytes / tile_tokens, 4, max_tokens / tile_tokens) * tile_tokens;
  }

  static constexpr int64_t max_tokens = 192;

 private:
  Rows x_;
  int64_t groups_;
  Block* blocks_ = nullptr;
};

// Strips [begin, end) of one matrix of a stack, and the strip of the stack that its thread will read next.
struct Slab {
  int64_t matrix, begin, end, following;
};

// A matrix's strips cut into slabs, the unit of work that a thread claims.
struct Slabs {
  int64_t strips, count;

  // Enough for `per_thread` each, when the team shares out `copies` such matrices at once.
  Slabs(const Team& team, const Weight& weight, int64_t per_thread, int64_t copies = 1)
      : strips(weight.strips), count(std::min(strips, ceil_div(per_thread * team.threads, std::max<int64_t>(1, copies)))) {}

  int64_t begin(int64_t index) const { return strips * index / count; }

  // For a thread that goes on along the matrix, and after its end to `next_matrix`.
  Slab along(int64_t index, int64_t matrix, int64_t next_matrix) const {
    return {matrix, begin(index), begin(index + 1), index + 1 < count ? matrix * strips + begin(index + 1) : next_matrix * strips};
  }

  // For a thread that goes on to the same slab of `next_matrix`.
  Slab across(int64_t index, int64_t matrix, int64_t next_matrix) const {
    return {matrix, begin(index), begin(index + 1), next_matrix * strips + begin(index)};
  }
};

// Multiplies `tokens` rows, `row_of(token)`, with a slab, and hands each result to `finish(token, strip, sums)`.
template <class RowOf, class Finish>
void multiply(const Weight& weight, const Slab& slab, const Inputs& inputs, int64_t tokens, RowOf row_of, Finish finish) {
  const Tiles tiles = Tiles::of(weight);
  const int64_t span = ceil_div(tokens, ceil_div(tokens, inputs.cached_tokens()));
  const void* rows[Inputs::max_tokens];
  Strip sums[tile_tokens];
  for (int64_t first = 0; first < tokens; first += span) {
    // Tiles of nearly equal size: 7 tokens run as 4 + 3, since a tile of 1 is inefficient.
    const int count = std::min(span, tokens - first), tile_count = ceil_div(count, tiles.largest);
    const int smaller = count / tile_count, larger_tiles = count % tile_count;
    for (int t = 0; t < count; t++) rows[t] = row_of(first + t);
    for (int64_t strip = slab.begin; strip < slab.end; strip++) {
      const int64_t here = slab.matrix * weight.strips + strip;
      const int64_t next = strip + 1 < slab.end ? here + 1 : first + span < tokens ? here + 1 + slab.begin - slab.end : slab.following;
      for (int tile = 0, done = 0; tile < tile_count; tile++) {
        const int size = smaller + (tile < larger_tiles);
        // Only the last tile fetches ahead, so that the others have the nearest cache to themselves.
        tiles.by_size[size - 1](weight, here, tile + 1 == tile_count ? next : here, rows + done, sums);
        for (int t = 0; t < size; t++) finish(first + done + t, strip, sums[t]);
        done += size;
      }
    }
  }
}

// Calls `f(panel, column, columns left)` for the panels of a strip that lie within `width`.
template <int Panels = strip_panels, class F> INLINE void each_panel(int64_t strip, int64_t width, F f) {
  UNROLL for (int p = 0; p < Panels; p++) {
    int64_t column = (strip * Panels + p) * lanes;
    if (column < width) f(p, column, width - column);
  }
}

// A gated matrix alternates panels of gate rows and up rows, so a strip gives two finished panels.
INLINE void store_gated(float* row, int64_t width, int64_t strip, const Strip& sums) {
  each_panel<strip_panels / 2>(strip, width, [&](int p, int64_t column, int64_t left) {
    store(row + column, silu(sums[2 * p]) * sums[2 * p + 1], left);
  });
}

}  // namespace moonlet
