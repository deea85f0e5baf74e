// From tiles to whole products: choosing the tiles, and cutting the work to fit the caches.
#pragma once

#include <optional>

#include "activations.h"
#include "inputs.h"
#include "integer_tiles.h"

namespace moonlet {

// From this many tokens on, a strip is unpacked once for all its tiles: of plain int4, of other codes, and of floats.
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
  Tile opening = nullptr;  // if there is one, it takes the first `opening_tokens` and unpacks the strip for the others
  static constexpr int opening_tokens = 4;

  __attribute__((noinline)) static Tiles of(const Weight& weight, int64_t tokens) {
    if (weight.type == Type::int16) return table<ShortTile<StoredShorts>, tile_tokens>();
    if constexpr (prefers_shorts) {
      if (weight.type == Type::e4m3 && weight.integer_inputs)
        return tokens >= float_spread_tokens ? table<ShortTile<StoredShorts>, tile_tokens>(Form::shorts) : table<ShortTile<RecodedFp8>, 4>();
    }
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

  template <class Codes> static Tiles row_scaled(int64_t tokens) {
    // Keeping the unpacked codes takes stores. Without a dot instruction, they pay only from the third tile on.
    if (tokens <= (has_dots ? 1 : 2) * tile_tokens) return table<RowScaledTile<Codes, Reading::packed>, tile_tokens>();
    Tiles tiles = table<RowScaledTile<SpreadCodes<false>, Reading::kept>, tile_tokens>();
    tiles.opening = RowScaledTile<Codes, Reading::keeping>::template run<opening_tokens>;
    return tiles;
  }

  template <class Codes> static Tiles plain(const Coding& coding) {
    return coding.scale_type == Type::float16 ? table<ByteTile<Codes, Float16>>() : table<ByteTile<Codes, BFloat16>>();
  }

  template <int Parts> static Tiles spread_codes(const Coding& coding) {
    return is_wide(coding) ? table<ByteTile<SpreadCodes<true>, Folded, Parts>>(Form::integers) : table<ByteTile<SpreadCodes<false>, Folded, Parts>>(Form::integers);
  }

  // Every tile lengthens the build. So packed codes have none for pairings that no stored format has.
  static Tiles for_codes(const Coding& coding, int64_t tokens) {
    if (coding.row_scaled) return coding.bits == 4 ? row_scaled<Codes<4>>(tokens) : row_scaled<Codes<5>>(tokens);
    if (is_plain(coding)) {
      if (coding.bits == 8) return plain<Codes<8>>(coding);
      const bool spreads = tokens >= (tuning.variant == Tuning::Variant::matrix ? spread_tokens : plain_spread_tokens);
      return spreads ? table<ByteTile<SpreadCodes<false>, float>>(Form::integers) : plain<Codes<4>>(coding);
    }
    const int parts = parts_of(coding);
    const Tiles spread = parts == 2 ? spread_codes<2>(coding) : spread_codes<1>(coding);
    if (tokens >= spread_tokens) return spread;
    return with_codes(coding, [&](auto codes) {
      using C = decltype(codes);
      if constexpr (C::bits >= 4 && !C::wide)
        if (tokens == 1 && KQuantTile<C>::suits(coding)) return Tiles{nullptr, 1, Form::packed, KQuantTile<C>::run};
      if constexpr (C::bits < 4 || C::bits == 6 || (C::bits == 4 && C::wide))
        if (parts == 2) return table<ByteTile<C, Folded, 2>>();
      if constexpr (C::bits >= 4 && C::bits != 6)
        if (parts == 1) return table<ByteTile<C, Folded, 1>>();
      return spread;
    });
  }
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

  // As small as pays, for so many tokens with each matrix. Small slabs let threads end together, but the stream of
  // weights stalls between two of them.
  static Slabs small(const Team& team, const Weight& weight, int64_t tokens, int64_t copies) {
    constexpr int64_t least_bytes = 96 * 1024;
    const int64_t bytes = weight.strips * strip_panels * weight.panel_bytes * copies * tokens;
    return {team, weight, std::clamp<int64_t>(bytes / team.threads / least_bytes, 4, 32), copies};
  }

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

// How some tokens are cut into tiles: the opening one, the large ones, and the rest in tiles of nearly equal size.
// So 7 tokens run as 4 + 3, since a tile of 1 is inefficient.
struct TilePlan {
  struct Entry {
    Tiles::Tile run;
    int tokens;
  };
  Entry entries[Inputs::max_tokens / 2];
  int count = 0;

  __attribute__((noinline)) TilePlan(const Tiles& tiles, int tokens) {
    auto add = [&](Tiles::Tile run, int size) {
      entries[count++] = {run, size};
      tokens -= size;
    };
    if (tiles.opening) add(tiles.opening, std::min(tokens, Tiles::opening_tokens));
    while (tiles.large && tokens >= tiles.fewest_tokens) add(tiles.large, std::min(tokens, tiles.large_tokens));
    for (int left = ceil_div(tokens, tiles.largest); left > 0; left--) {
      const int size = (tokens + left - 1) / left;
      add(size == 1 ? tiles.single : tiles.by_size[size - 1], size);
    }
  }
};

// A slab's first strip finds its activations in a far cache. The hardware follows a row once its start has been asked for.
INLINE void fetch_rows(const void* const* rows, int count) {
  for (int t = 0; t < count; t++) prefetch<512>((const char*)rows[t]);
}

// Multiplies `tokens` rows, `row_of(token)`, with a slab, and hands each result to `finish(token, strip, sums)`.
// That writes at `target_of(token, strip)`, which is fetched meanwhile.
template <class RowOf, class TargetOf, class Finish>
void multiply(const Weight& stack, const Slab& slab, const Inputs& inputs, int64_t tokens, RowOf row_of, TargetOf target_of, Finish finish) {
  std::optional<Weight> scattered;
  const Weight& weight = stack.sorts_inputs() ? scattered.emplace(stack.as_stored(slab.matrix)) : stack;
  const Tiles tiles = Tiles::of(weight, tokens);
  std::optional<Spread> spread;
  if (tiles.form != Form::packed) spread.emplace(weight, tiles.form);
  const int64_t span = ceil_div(tokens, ceil_div(tokens, inputs.cached_tokens()));
  const void* rows[Inputs::max_tokens + most_tile_tokens];
  Strip sums[most_tile_tokens];
  for (int64_t first = 0; first < tokens; first += span) {
    const int count = std::min(span, tokens - first);
    const TilePlan plan(tiles, count);
    for (int t = 0; t < count; t++) rows[t] = row_of(first + t);
    std::fill_n(rows + count, most_tile_tokens, rows[count - 1]);  // for a tile that is not full
    const Place after = first + span < tokens ? weight.at(slab.matrix, slab.begin) : weight.at(slab.next_matrix, slab.next_strip);
    for (int64_t strip = slab.begin; strip < slab.end; strip++) {
      const Place here = weight.at(slab.matrix, strip), next = strip + 1 < slab.end ? weight.at(slab.matrix, strip + 1) : after;
      const Place source = spread ? spread->fill(here) : here;
      for (int tile = 0, done = 0; tile < plan.count; tile++) {
        const auto [run, size] = plan.entries[tile];
        for (int t = 0; t < size; t++) prefetch_for_writing<sizeof(Strip)>((const char*)target_of(first + done + t, strip));
        if (strip == slab.begin) fetch_rows(rows + done + size, std::min(size, count - done - size));
        if (spread) spread->prefetch_part(next, tile, plan.count);
        run(spread ? spread->weight : weight, source, {spread ? source : next, tile, plan.count}, rows + done, sums);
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
