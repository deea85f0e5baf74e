// The tile for moonlet's own int4 and int5, where a group's scale is an int8 and only a row's scale is a float.
//
// Eight groups of activations share one scale. So their products are scaled and added in integers, and become a float
// once. A group's sum of activations times levels always fits 16 bits, and one instruction both widens and scales it.
//
// Without a dot instruction each lane has two sums of 16 bits, and groups come in pairs, one for each of those sums.
// Weights and activations are interleaved alike. For groups a and b, the first group's place holds their even twos of
// inputs, and the second's the odd ones:
//
//   first:   | a0 a1 b0 b1 | a4 a5 b4 b5 | ...
//   second:  | a2 a3 b2 b3 | a6 a7 b6 b7 | ...
//
// The scales are then laid out [pair][panel][lane][group of the pair].
#pragma once

#include "tiles.h"

namespace moonlet {

constexpr int groups_together = has_dots ? 1 : 2, groups_per_scale = 8;

// 32 activations as int8.
struct RowScaledBlock {
  int8_t values[group_size];
  int32_t offset;  // what the sums start from, to make up for the codes' zero point. The first of a pair has both groups'
  float scale;     // in the last of the blocks that share it
};

// Rounds an even `count` of groups, at most `groups_per_scale`, for codes whose levels are at most `zero` in size.
inline void round_to_row_scaled_blocks(const float* from, int count, int zero, RowScaledBlock* blocks) {
  // The sizes of a group's activations may add up to this, after rounding has added a half to each. Int4 never gets there.
  const float most_total = 32767 / zero - group_size / 2;
  const bool limits_total = most_total < 127 * group_size;
  Group x[groups_per_scale];
  Floats peaks{}, zeros{};
  for (int group = 0; group < count; group++) {
    load_group(from + group * group_size, true, x[group]);
    zeros += x[group][0] - x[group][0];  // or NaN, if a value is not finite, since the transform spreads it to all
    Floats peak = abs(x[group][0]), total = peak;
    UNROLL for (int v = 1; v < group_size / lanes; v++) peak = max(peak, abs(x[group][v]));
    if (limits_total) {
      UNROLL for (int v = 1; v < group_size / lanes; v++) total += abs(x[group][v]);
      peak = max(peak, splat(sum_of(total) * (127 / most_total)));
    }
    peaks = max(peaks, peak);
  }

  const float peak = std::max(max_of(peaks), 1e-30f);
  const float inverse = 127 / peak;
  for (int group = 0; group < count; group++) {
    Ints rounded[group_size / lanes];
    UNROLL for (int v = 0; v < group_size / lanes; v++) rounded[v] = to_ints(x[group][v] * inverse);
    store_bytes(blocks[group].values, rounded);
    blocks[group].offset = -zero * sum_of_32_bytes(blocks[group].values);
  }
  blocks[count - 1].scale = peak / 127 + sum_of(zeros);  // NaN has no int8 form, so the scale carries it on to the output
  for (int group = 0; groups_together == 2 && group < count; group += 2) {
    using Values = uint32_t __attribute__((vector_size(group_size)));
    interleave_halves<Values>(blocks[group].values, blocks[group + 1].values);
    interleave_halves<uint32_t>(&blocks[group].offset, &blocks[group + 1].offset);
  }
}

// Where a strip has many tiles, only the first reads the packed codes. It keeps what it unpacks, and the others read that.
enum class Reading { packed, keeping, kept };

// Kept codes have a byte each, laid out [half of the strip][group][panel][step][lane], in the thread's private memory.
constexpr int kept_group_bytes = group_size * lanes;
INLINE int64_t kept_half_bytes(const Weight& weight) { return weight.inputs * strip_rows / 2; }
INLINE char* kept_codes(const Weight& weight) { return (char*)private_floats(2 * kept_half_bytes(weight) / sizeof(float)); }

template <class Codes, Reading reading> struct RowScaledTile {
  static constexpr bool has_large = reading == Reading::kept, suits_matrix_unit = has_large;
  static constexpr int turn_scales = groups_together * lanes;  // of a panel, in a turn of the innermost loop

  // Only the sums of one turn need registers. Four panels also take four for their codes, and four more are for the rest.
  template <int Tokens, int Panels = (4 * Tokens + 8 <= registers ? 4 : 2)>
  static void run(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size, stream = weight.stream_bytes, panel_bytes = weight.panel_bytes;
    const int64_t jump = next.strip.values - strip.values, scales_jump = next.strip.scales - strip.scales;
    const int64_t near = tuning.near_vectors * sizeof(Ints);
    const int64_t kept_half = kept_half_bytes(weight);
    char* kept = reading == Reading::packed ? nullptr : kept_codes(weight);
    // A tile of one or two tokens waits for memory, and stays just ahead of itself. The others fetch the next strip.
    constexpr bool stays_near = reading == Reading::packed && Tokens <= 2;
    Fetcher<Panels, Codes::group_bytes, lanes> fetcher(weight, next);
    StripFetcher burst_fetcher(weight, next, reading == Reading::packed ? 0 : strip_panels / Panels * ceil_div(groups, groups_per_scale));
    if constexpr (reading == Reading::packed) prefetch<strip_rows * sizeof(BFloat16)>(next.strip.scales + weight.coding.super_scales_at);

    for (int first = 0; first < strip_panels; first += Panels) {
      const char* packed = strip.values + first * stream;
      const int8_t* scales = (const int8_t*)strip.scales + first * turn_scales;
      const RowScaledBlock* x[Tokens];
      UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const RowScaledBlock*)rows[t];
      for (int64_t begin = 0; begin < groups; begin += groups_per_scale) {
        if constexpr (reading != Reading::packed) burst_fetcher.fetch();
        const int8_t* const end = scales + std::min<int64_t>(groups_per_scale, groups - begin) * strip_rows;
        Ints totals[Tokens][Panels] = {};
        do {
          Ints dots[Tokens][Panels];
          UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) dots[t][p] = splat(x[t]->offset);
          UNROLL for (int i = 0; i < groups_together; i++) {
            if constexpr (reading == Reading::packed && !stays_near) fetcher.fetch(stream);
            if constexpr (stays_near) {
              const int64_t ahead = lead<Tokens>(packed - (strip.values + first * stream), panel_bytes, jump, near);
              UNROLL for (int p = 0; p < Panels; p++) prefetch<Codes::group_bytes>(packed + p * stream + ahead);
            }
            add_group(packed, stream, kept, kept_half, x, i, dots);
            packed += Codes::group_bytes;
            if constexpr (reading != Reading::packed) kept += 2 * kept_group_bytes;
          }
          if constexpr (stays_near) prefetch<Panels * turn_scales>((const char*)scales + scales_jump);
          add_scaled(dots, scales, totals);
          UNROLL for (int t = 0; t < Tokens; t++) x[t] = in_register(x[t] + groups_together);
          scales += strip_panels * turn_scales;
        } while (scales < end);

        float input_scales[Tokens];
        UNROLL for (int t = 0; t < Tokens; t++) input_scales[t] = x[t][-1].scale;
        if (begin == 0) add_as_floats<true>(totals, input_scales, first, out);
        else add_as_floats<false>(totals, input_scales, first, out);
      }
    }
    apply_row_scales<Tokens>(weight, strip, out);
  }

  // The same on the matrix unit, which works on a group while the one before is scaled.
  template <class Unit> static void run_on(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size;
    const auto* x = (const RowScaledBlock* const*)rows;
    const char* kept = kept_codes(weight);
    StripFetcher fetcher(weight, next, ceil_div(groups, groups_per_scale));
    const Unit unit{};
    Ints dots[2][Unit::tokens][strip_panels], totals[Unit::tokens][strip_panels] = {};
    std::memset(out, 0, Unit::tokens * sizeof(Strip));
    for (int64_t group = -1, following = 0; group < groups; group++, following++) {
      auto panel_at = [&](int p) { return kept + p / 2 * kept_half_bytes(weight) + (2 * following + p % 2) * kept_group_bytes; };
      if (following < groups) unit.template multiply<false>(x, following, panel_at, dots[following % 2]);
      if (group < 0) continue;
      UNROLL for (int t = 0; t < Unit::tokens; t++) UNROLL for (Ints& dot : dots[group % 2][t]) dot += x[t][group].offset;
      add_scaled(dots[group % 2], (const int8_t*)strip.scales + group * strip_rows, totals);
      if (following % groups_per_scale && following < groups) continue;

      fetcher.fetch();
      float input_scales[Unit::tokens];
      for (int t = 0; t < Unit::tokens; t++) input_scales[t] = x[t][group].scale;
      add_as_floats<false>(totals, input_scales, 0, out);
      std::memset(totals, 0, sizeof totals);
    }
    apply_row_scales<Unit::tokens>(weight, strip, out);
  }

 private:
  // Adds the products of one group of a turn to `dots`. Its codes are at `packed`, or else at `kept`.
  template <int Tokens, int Panels>
  static INLINE void add_group(const char* packed, int64_t stream, char* kept, int64_t kept_half,
                               const RowScaledBlock* const (&x)[Tokens], int group, Ints (&dots)[Tokens][Panels]) {
    UNROLL for (int step = 0; step < group_size / 4; step++) {
      Ints w[Panels];
      UNROLL for (int p = 0; p < Panels; p++) {
        const int64_t at = p / 2 * kept_half + p % 2 * kept_group_bytes + step * sizeof(Ints);
        w[p] = reading == Reading::kept ? read<Ints>(kept + at) : Codes::four(packed + p * stream, step, Ints{});
        if constexpr (reading == Reading::keeping) write(kept + at, w[p]);
      }
      UNROLL for (int t = 0; t < Tokens; t++) add_narrow_dots(dots[t], w, load_four(x[t][group].values + 4 * step));
      if (Tokens > 1) forget_loads();
    }
  }

  // A product is at most 2^15 * 2^7, so the totals of eight groups stay far within 32 bits.
  template <int Tokens, int Panels>
  static INLINE void add_scaled(const Ints (&dots)[Tokens][Panels], const int8_t* scales, Ints (&totals)[Tokens][Panels]) {
    UNROLL for (int p = 0; p < Panels; p++, scales += turn_scales) {
      // x86 multiplies the low half of a sum of 32 bits, which holds all of it, and the high half by zero.
      const Ints scale = !has_dots ? load_shorts(scales) : signed_dots ? extend(scales) : extend(scales) & 0xffff;
      UNROLL for (int t = 0; t < Tokens; t++) {
        if constexpr (signed_dots) totals[t][p] += dots[t][p] * scale;
        else add_short_dots(totals[t][p], dots[t][p], scale);
      }
    }
  }

  // Adds the totals of the groups that share a scale to the panels of `out` from `first` on.
  template <bool Starts, int Tokens, int Panels>
  static INLINE void add_as_floats(const Ints (&totals)[Tokens][Panels], const float* input_scales, int first, Strip* out) {
    UNROLL for (int t = 0; t < Tokens; t++) {
      UNROLL for (int p = 0; p < Panels; p++) {
        Floats& sum = out[t][first + p];
        sum = fma(to_floats(totals[t][p]), splat(input_scales[t]), Starts ? Floats{} : sum);
      }
    }
  }

  template <int Tokens> static INLINE void apply_row_scales(const Weight& weight, Place strip, Strip* out) {
    const auto* row_scales = (const BFloat16*)(strip.scales + weight.coding.super_scales_at);
    UNROLL for (int p = 0; p < strip_panels; p++) {
      const Floats row_scale = load(row_scales + p * lanes);
      UNROLL for (int t = 0; t < Tokens; t++) out[t][p] *= row_scale;
    }
  }
};

}  // namespace moonlet
