// Activations in the form that a weight's tiles read.
#pragma once

#include "row_scaled_tile.h"

namespace moonlet {

// The blocks that `ByteTile`s expect. Plain ones take the zero point from the offset, and the others a sum to weigh minimums with.
inline Rounding rounding_for(const Weight& weight) {
  const Coding& coding = weight.coding;
  const float offset = !is_plain(coding) ? -1 : is_wide(coding) && signed_dots ? 0 : -coding.zero;
  return {weight.hadamard != 0, coding.bits > 4 || coding.has_table(), parts_of(coding), offset};
}

class Inputs {
 public:
  // A row of activations, and the matrix of the stack that it will meet. That matters only if the weight `sorts_inputs`.
  struct Source {
    const float* values;
    int64_t matrix;
  };

  // Head h will meet matrix `first_matrix` + h.
  Inputs(Team& team, Commons::Slot slot, const Rows& x, const Weight& weight, int64_t first_matrix = 0)
      : x_(x), row_bytes_(x.width * sizeof(float)) {
    if (!weight.integer_inputs) return;
    prepare(team, slot, weight, x.tokens * x.heads, [&](int64_t row) {
      const int64_t token = row / x.heads, head = row % x.heads;
      return Source{x.at(token, head), first_matrix + head};
    });
  }

  // `count` rows of one head, each from `source_of(row)`, for a weight that takes integers.
  template <class SourceOf>
  Inputs(Team& team, Commons::Slot slot, const Weight& weight, int64_t count, SourceOf source_of) : x_{nullptr, count, 1, weight.inputs} {
    prepare(team, slot, weight, count, source_of);
  }

  const void* row(int64_t token, int64_t head = 0) const {
    return blocks_ ? (const void*)(blocks_ + (token * x_.heads + head) * row_bytes_) : x_.at(token, head);
  }

  // How many tokens stay in the L2 cache (512 KB on the smallest targets) while weights stream by.
  int64_t cached_tokens() const {
    const int tile = tuning.variant == Tuning::Variant::small ? tile_tokens : 48;  // a multiple of every larger one
    return std::clamp<int64_t>(192 * 1024 / (used_bytes_ ? used_bytes_ : row_bytes_) / tile, ceil_div(24, tile), max_tokens / tile) * tile;
  }

  static constexpr int64_t max_tokens = 384;

 private:
  template <class SourceOf> void prepare(Team& team, Commons::Slot slot, const Weight& weight, int64_t count, SourceOf source_of) {
    used_bytes_ = rounded_bytes(weight);
    // A matrix that could not be sorted takes floats. Their rows get a cache line more, or all would share the cache's sets.
    row_bytes_ = weight.sorts_inputs() ? weight.inputs * sizeof(float) + 64 : used_bytes_;
    blocks_ = team.shared<char>(slot, count * row_bytes_);
    team.evenly(count, [&](int64_t row) {
      char* to = blocks_ + row * row_bytes_;
      prefetch_for_writing(to, used_bytes_);  // every thread has read what the last op left there
      prepare_row(weight, source_of(row), to);
    });
  }

  static int64_t rounded_bytes(const Weight& weight) {
    if (weight.type != Type::uint8) return ceil_div(weight.inputs, short_group_size) * sizeof(ShortBlock);
    return weight.inputs / group_size * (weight.coding.row_scaled ? sizeof(RowScaledBlock) : sizeof(Block));
  }

  __attribute__((noinline)) static void prepare_row(const Weight& weight, Source source, char* to) {
    if (!weight.sorts_inputs()) return round_row(weight, source.values, to);
    const uint16_t* order = weight.order(source.matrix);
    if (!order) return (void)std::copy_n(source.values, weight.inputs, (float*)to);
    float* sorted = private_floats(weight.inputs);
    for (int64_t i = 0; i < weight.inputs; i++) sorted[i] = source.values[order[i]];
    round_row(weight, sorted, to);
  }

  static void round_row(const Weight& weight, const float* values, char* to) {
    const int64_t width = weight.inputs, groups = width / group_size;
    if (weight.type != Type::uint8) {
      const float length = weight.type == Type::e4m3 ? RecodedFp8::activation_length : 32767;
      auto* block = (ShortBlock*)to;
      for (int64_t i = 0; i < width; i += short_group_size, block++)
        block->scale = round_to_shorts(values + i, std::min<int64_t>(short_group_size, width - i), block->values, length);
    } else if (weight.coding.row_scaled) {
      for (int64_t group = 0; group < groups; group += groups_per_scale) {
        const int count = std::min<int64_t>(groups_per_scale, groups - group);
        round_to_row_scaled_blocks(values + group * group_size, count, weight.coding.zero, (RowScaledBlock*)to + group);
      }
    } else {
      const Rounding rounding = rounding_for(weight);
      for (int64_t group = 0; group < groups; group++) round_to_block(values + group * group_size, rounding, ((Block*)to)[group]);
    }
  }

  Rows x_;
  int64_t row_bytes_, used_bytes_ = 0;  // a row that may have to stay floats has more room than its blocks use
  char* blocks_ = nullptr;
};

}  // namespace moonlet
