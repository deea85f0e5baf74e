// From tiles to whole products: preparing the activations, and cutting the work to fit the caches.
#pragma once

#include <optional>

#include "activations.h"
#include "integer_tiles.h"

namespace moonlet {

// From this many tokens on, a strip is unpacked once for all its tiles: of plain int4, of other codes, and into floats.
// A matrix unit takes only spread codes, so for it int4 counts among the others.
constexpr int plain_spread_tokens = 40, spread_tokens = 11, float_spread_tokens = 9;

// The tiles for one weight, indexed by token count - 1.
struct Tiles {
  using Tile = void (*)(const Weight&, Place strip, Coming next, const void* const* rows, Strip* out);
  const Tile* by_size;
  int largest;
  Form form;
  Tile single;  // for one token
  Tile large = nullptr;  // if there is one: for `large_tokens`, or for as few as `fewest_tokens` and some rows in vain
  int large_tokens = 1, fewest_tokens = 1;

  __attribute__((noinline)) static Tiles of(const Weight& weight, int64_t tokens) {
    if (weight.type == Type::int16) return table<ShortTile, tile_tokens>();
    if (weight.type == Type::uint8 && weight.integer_inputs) return for_codes(weight.coding, tokens);
    if (weight.type != Type::uint8 && weight.type != Type::e4m3)
      return with_float_type(weight.type, [](auto element) { return table<FloatTile<decltype(element)>, tile_tokens>(); });
    if (tokens >= float_spread_tokens) return table<FloatTile<float>, tile_tokens>(Form::floats);
    return with_unit(weight, [&](auto element) { return table<FloatTile<decltype(element)>, 4>(weight.type == Type::e4m3 ? Form::packed : Form::units); });
  }

 private:
  template <class Kind, int... Index> static const Tile* sizes(std::integer_sequence<int, Index...>) {
    static constexpr Tile tiles[] = {Kind::template run<Index + 1>...};
    return tiles;
  }

  template <class Kind, int Largest = integer_tile_tokens> static Tiles table(Form form = Form::packed) {
    Tiles tiles{sizes<Kind>(std::make_integer_sequence<int, Largest>()), Largest, form, Kind::template run<1>};
    if constexpr (Kind::has_large) {
      if (tuning.streams == 2) tiles.single = Kind::template run<1, 2>;
      if constexpr (large_tile_tokens > 0)
        if (tuning.variant != Tuning::Variant::small) tiles.add(Kind::template run<large_tile_tokens>, large_tile_tokens, large_tile_tokens - 1);
    }
    if constexpr (Kind::suits_matrix_unit && MatrixUnit::tokens > 0)
      if (tuning.variant == Tuning::Variant::matrix) tiles.add(Kind::template run_on<MatrixUnit>, MatrixUnit::tokens, MatrixUnit::fewest_tokens);
    return tiles;
  }

  void add(Tile tile, int tokens, int fewest) { large = tile, large_tokens = tokens, fewest_tokens = fewest; }

  template <class Codes> static Tiles plain(const Coding& coding) {
    return coding.scale_type == Type::float16 ? table<ByteTile<Codes, Float16>>() : table<ByteTile<Codes, BFloat16>>();
  }

  template <int Parts> static Tiles spread_codes(const Coding& coding) {
    return is_wide(coding) ? table<ByteTile<SpreadCodes<true>, Folded, Parts>>(Form::integers) : table<ByteTile<SpreadCodes<false>, Folded, Parts>>(Form::integers);
  }

  // Every tile lengthens the build. So packed codes have none for pairings that no stored format has.
  static Tiles for_codes(const Coding& coding, int64_t tokens) {
    if (is_plain(coding)) {
      if (coding.bits == 8) return plain<Codes<8>>(coding);
      const bool early = coding.bits == 5 || tuning.variant == Tuning::Variant::matrix;
      if (tokens >= (early ? spread_tokens : plain_spread_tokens)) return table<ByteTile<SpreadCodes<false>, float>>(Form::integers);
      return coding.bits == 4 ? plain<Codes<4>>(coding) : table<ByteTile<Codes<5>, BFloat16>>();
    }
    const int parts = parts_of(coding);
    const Tiles spread = parts == 2 ? spread_codes<2>(coding) : spread_codes<1>(coding);
    if (tokens >= spread_tokens) return spread;
    return with_codes(coding, [&](auto codes) {
      using C = decltype(codes);
      if constexpr (C::bits < 4 || C::bits == 6 || (C::bits == 4 && C::wide))
        if (parts == 2) return table<ByteTile<C, Folded, 2>>();
      if constexpr (C::bits >= 4 && C::bits != 6)
        if (parts == 1) return table<ByteTile<C, Folded, 1>>();
      return spread;
    });
  }
};

// The blocks that those tiles expect. Plain ones take the zero point from the offset, and the others a sum to weigh minimums with.
inline Rounding rounding_for(const Weight& weight) {
  const Coding& coding = weight.coding;
  const float offset = !is_plain(coding) ? -1 : is_wide(coding) && signed_dots ? 0 : -coding.zero;
  return {weight.hadamard != 0, coding.bits > 4 || coding.has_table(), parts_of(coding), offset};
}

// Activations in the form that a weight's tiles read. The whole team constructs this together.
class Inputs {
 public:
  Inputs(Team& team, Commons::Slot slot, const Rows& x, const Weight& weight) : x_(x), row_bytes_(x.width * sizeof(float)) {
    if (!weight.integer_inputs) return;
    const bool shorts = weight.type == Type::int16;
    row_bytes_ = shorts ? ceil_div(x.width, short_group_size) * sizeof(ShortBlock) : x.width / group_size * sizeof(Block);
    const Rounding rounding = rounding_for(weight);
    blocks_ = team.shared<char>(slot, x.tokens * x.heads * row_bytes_);
    team.evenly(x.tokens * x.heads, [&](int64_t row) {
      const float* values = x.at(row / x.heads, row % x.heads);
      if (shorts) {
        auto* block = (ShortBlock*)(blocks_ + row * row_bytes_);
        for (int64_t i = 0; i < x.width; i += short_group_size, block++)
          block->scale = round_to_shorts(values + i, std::min<int64_t>(short_group_size, x.width - i), block->values);
      } else {
        auto* block = (Block*)(blocks_ + row * row_bytes_);
        for (int64_t i = 0; i < x.width; i += group_size) round_to_block(values + i, rounding, *block++);
      }
    });
  }

  const void* row(int64_t token, int64_t head = 0) const {
    return blocks_ ? (const void*)(blocks_ + (token * x_.heads + head) * row_bytes_) : x_.at(token, head);
  }

  // How many tokens stay in the L2 cache (512 KB on the smallest targets) while weights stream by.
  int64_t cached_tokens() const {
    const int tile = tuning.variant == Tuning::Variant::small ? tile_tokens : 48;  // a multiple of every larger one
    return std::clamp<int64_t>(192 * 1024 / row_bytes_ / tile, ceil_div(24, tile), max_tokens / tile) * tile;
  }

  static constexpr int64_t max_tokens = 384;

 private:
  Rows x_;
  int64_t row_bytes_;
  char* blocks_ = nullptr;
};

// Strips [begin, end) of one matrix of a stack, and the strip that its thread will read next.
struct Slab {
  int64_t matrix, begin, end, next_matrix, next_strip;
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
    return {matrix, begin(index), begin(index + 1), index + 1 < count ? matrix : next_matrix, index + 1 < count ? begin(index + 1) : 0};
  }

  // For a thread that goes on to the same slab of `next_matrix`.
  Slab across(int64_t index, int64_t matrix, int64_t next_matrix) const {
    return {matrix, begin(index), begin(index + 1), next_matrix, begin(index)};
  }
};

// Multiplies `tokens` rows, `row_of(token)`, with a slab, and hands each result to `finish(token, strip, sums)`.
// That writes at `target_of(token, strip)`, which is fetched meanwhile.
template <class RowOf, class TargetOf, class Finish>
void multiply(const Weight& weight, const Slab& slab, const Inputs& inputs, int64_t tokens, RowOf row_of, TargetOf target_of, Finish finish) {
  const Tiles tiles = Tiles::of(weight, tokens);
  std::optional<Spread> spread;
  if (tiles.form != Form::packed) spread.emplace(weight, tiles.form);
  const int64_t span = ceil_div(tokens, ceil_div(tokens, inputs.cached_tokens()));
  const void* rows[Inputs::max_tokens + most_tile_tokens];
  Strip sums[most_tile_tokens];
  for (int64_t first = 0; first < tokens; first += span) {
    const int count = std::min(span, tokens - first), large_count = tiles.large ? (count + tiles.large_tokens - tiles.fewest_tokens) / tiles.large_tokens : 0;
    // The rest go in tiles of nearly equal size: 7 tokens run as 4 + 3, since a tile of 1 is inefficient.
    const int rest = std::max(0, count - large_count * tiles.large_tokens), small_count = ceil_div(rest, tiles.largest), tile_count = large_count + small_count;
    const int smaller = rest / std::max(1, small_count), larger_tiles = large_count + rest - smaller * small_count;
    for (int t = 0; t < std::max(count, large_count * tiles.large_tokens); t++) rows[t] = row_of(first + std::min(t, count - 1));
    const Place after = first + span < tokens ? weight.at(slab.matrix, slab.begin) : weight.at(slab.next_matrix, slab.next_strip);
    for (int64_t strip = slab.begin; strip < slab.end; strip++) {
      const Place here = weight.at(slab.matrix, strip), next = strip + 1 < slab.end ? weight.at(slab.matrix, strip + 1) : after;
      const Place source = spread ? spread->fill(here) : here;
      for (int tile = 0, done = 0; tile < tile_count; tile++) {
        const int size = tile < large_count ? std::min(tiles.large_tokens, count - done) : smaller + (tile < larger_tiles);
        const Tiles::Tile run = tile < large_count ? tiles.large : size == 1 ? tiles.single : tiles.by_size[size - 1];
        for (int t = 0; t < size; t++) prefetch<sizeof(Strip)>((const char*)target_of(first + done + t, strip));
        if (spread) spread->prefetch_part(next, tile, tile_count);
        run(spread ? spread->weight : weight, source, {spread ? source : next, tile, tile_count}, rows + done, sums);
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

// Adds to a strip's sums its part of a row of `width` outputs, which for a gated matrix are followed by as many more.
INLINE void add_to_strip(Strip& total, const Strip& sums, const float* addend, int64_t width, int64_t strip, bool gated) {
  UNROLL for (int p = 0; p < strip_panels; p++) {
    const int64_t column = (strip * strip_panels + p) / (gated ? 2 : 1) * lanes;
    total[p] = sums[p];
    if (column < width) total[p] += load(addend + (gated && p % 2 ? width : 0) + column, width - column);
  }
}

// A gated matrix alternates panels of gate rows and up rows, so a strip gives two finished panels.
// The activation is SiLU unless another is named.
INLINE void store_gated(float* row, int64_t width, int64_t strip, const Strip& sums, Activation activation = Activation::none) {
  Floats gates[strip_panels / 2];
  UNROLL for (int p = 0; p < strip_panels / 2; p++) gates[p] = sums[2 * p];
  activate(activation == Activation::none ? Activation::silu : activation, gates);
  each_panel<strip_panels / 2>(strip, width, [&](int p, int64_t column, int64_t left) {
    store(row + column, gates[p] * sums[2 * p + 1], left);
  });
}

}  // namespace moonlet
