// The innermost loops of every matrix product: a few tokens against one strip of weights.
#pragma once

#include "tuning.h"
#include "units.h"

namespace moonlet {

// Six tokens by two panels keep 12 sums, 2 weights and an activation in 16 registers. That is more
// than the 8 to 10 independent sums that two FMA units with a latency of 4 or 5 need.
constexpr int tile_tokens = 6;

// With 32 registers, twelve tokens by two panels read half as many weights for each product, but more activations.
constexpr int large_tile_tokens = registers == 32 ? 12 : 0;
constexpr int most_tile_tokens = std::max({tile_tokens, large_tile_tokens, MatrixUnit::tokens});

// A tile takes the whole strip at once when `sums_per_panel` leave room for the operands.
constexpr int panels_for(int sums_per_panel) { return sums_per_panel * strip_panels <= registers * 3 / 4 ? strip_panels : 2; }

// The strip that a thread will read next. This tile is one of `parts` that have the time to fetch it.
struct Coming {
  Place strip;
  int part, parts;

  // For tiles that leave it all to the last of them.
  int64_t jump_from(Place here) const { return part + 1 == parts ? strip.values - here.values : 0; }
};

// How far ahead of `offset` in a strip of `size` bytes a tile fetches, when the next strip starts `jump` bytes on.
// A large tile has the time to bring in all of the next. A small one only stays `near` ahead of the hardware.
template <int Tokens> INLINE int64_t lead(int64_t offset, int64_t size, int64_t jump, int64_t near) {
  if (Tokens > 2 || size < near) return jump;
  return offset + near < size ? near : near + jump - size;
}

// With a few tokens, reading and multiplying take about as long, and overlap only if the next strip is asked for at an
// even pace. So each turn of each tile's loop fetches its share, of all four streams. A turn reads `ValueBytes` and
// `ScaleBytes` of each of `Panels` panels.
template <int Panels, int ValueBytes, int ScaleBytes> struct Fetcher {
  static constexpr int value_bytes = ValueBytes * Panels / strip_panels, scale_bytes = ScaleBytes * Panels;
  const char *values, *scales;
  const int value_pace, scale_pace;

  INLINE Fetcher(const Weight& weight, Coming next) : value_pace((value_bytes + next.parts - 1) / next.parts), scale_pace((scale_bytes + next.parts - 1) / next.parts) {
    const int64_t before = next.part * (weight.panel_bytes / ValueBytes) * (strip_panels / Panels);
    values = next.strip.values + before * value_pace;
    scales = next.strip.scales + before * scale_pace;
  }

  INLINE void fetch(int64_t stream) {
    UNROLL for (int p = 0; p < strip_panels; p++) prefetch<value_bytes>(values + p * stream);
    prefetch<scale_bytes>(scales);
    values += value_pace, scales += scale_pace;
  }
};

// The same where several tiles have the time: each fetches its share of the next strip in `count` small bursts.
class StripFetcher {
 public:
  INLINE StripFetcher(const Weight& weight, Coming next, int count) : next_(next.strip), stream_(weight.stream_bytes) {
    if (!count) return;
    const uint32_t bursts = count * next.parts;
    value_pace_ = ((uint32_t)weight.panel_bytes + bursts - 1) / bursts;
    scale_pace_ = ((uint32_t)weight.scale_bytes + bursts - 1) / bursts;
    value_at_ = next.part * count * value_pace_;
    scale_at_ = next.part * count * scale_pace_;
  }

  INLINE void fetch() {
    for (uint32_t line = (value_at_ + 63) & -64; line < value_at_ + value_pace_; line += 64)
      UNROLL for (int p = 0; p < strip_panels; p++) prefetch<64>(next_.values + p * stream_ + line);
    for (uint32_t line = (scale_at_ + 63) & -64; line < scale_at_ + scale_pace_; line += 64) prefetch<64>(next_.scales + line);
    value_at_ += value_pace_;
    scale_at_ += scale_pace_;
  }

 private:
  const Place next_;
  const int64_t stream_;
  uint32_t value_pace_ = 0, scale_pace_ = 0, value_at_ = 0, scale_at_ = 0;
};

// float32 activations against weights of any format, widened in registers.
template <class Element> struct FloatTile {
  static constexpr bool has_large = false, suits_matrix_unit = false;

  template <int Tokens, int Panels = panels_for(Tokens)> static void run(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    using U = Unit<Element>;
    constexpr int unit_bytes = U::bytes * lanes;
    const int64_t inputs = weight.inputs, panel_bytes = inputs / U::inputs * unit_bytes;
    const int64_t jump = next.jump_from(strip), stream = weight.stream_bytes, near = tuning.near_vectors * sizeof(Ints);
    const float* x[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const float*)rows[t];

    for (int first = 0; first < strip_panels; first += Panels) {
      const char *start = strip.values + first * stream, *at = start;
      Floats sums[Tokens][Panels] = {};
      for (int64_t k = 0; k < inputs; k += U::inputs, at += unit_bytes) {
        const U unit(weight, strip, k);
        const char* coming = at + lead<Tokens>(at - start, panel_bytes, jump, near);
        UNROLL for (int p = 0; p < Panels; p++) prefetch<unit_bytes>(coming + p * stream);
        UNROLL for (int i = 0; i < U::inputs; i++) {
          Floats w[Panels];
          UNROLL for (int p = 0; p < Panels; p++) w[p] = unit.value(at + p * stream, first + p, i);
          UNROLL for (int t = 0; t < Tokens; t++) {
            Floats input = splat(x[t][k + i]);
            UNROLL for (int p = 0; p < Panels; p++) add_product(sums[t][p], w[p], input);
          }
          if (Tokens > 1) forget_loads();
        }
      }
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = sums[t][p];
    }
  }
};

}  // namespace moonlet
