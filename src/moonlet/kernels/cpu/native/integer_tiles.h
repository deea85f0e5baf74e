// The tiles that multiply in integers, on activations that `blocks.h` has rounded.
#pragma once

#include "spread.h"
#include "tiles.h"

namespace moonlet {

// They also need registers for a constant and for products on their way into the sums.
constexpr int integer_tile_tokens = registers == 16 ? 5 : tile_tokens;

// `Block`s against codes. Each of the `Parts` of a group is summed in integers and scaled once.
// `Scale` is the type of plain scales, or `Folded` for all others, which are widened as the tile comes to them.
template <class Codes, class Scale, int Parts = 1> struct ByteTile {
  static constexpr bool plain = !std::is_same_v<Scale, Folded>, widening = !plain && !Codes::spread;
  static constexpr bool has_large = !widening && Codes::bits != 5, suits_matrix_unit = Codes::bits == 8 && Parts == 1 && !widening;
  static constexpr int group_bytes = Codes::group_bytes, steps = group_size / 4 / Parts;
  static constexpr int per_panel = plain ? lanes : 1, per_part = strip_panels * per_panel;  // of `Scale`
  static constexpr int batch = 8;  // the groups whose scales are widened together

  // Without a dot instruction the products of narrow codes stay in 16 bits for a whole part, and widen once.
  // The most are 8 * 15 * 254 = 30480, and where pairs of activations are limited 8 * 31 * 128 or 4 * 63 * 128.
  static constexpr bool in_pairs = !Codes::wide && !has_dots;

  static INLINE void add_products(Ints& dots, Ints w, Ints x, int step) {
    if constexpr (has_dots) add_dots(dots, w, x);
    else if (step == 0) dots = now(in_pairs ? pair_products(w, x) : join_pairs(pair_products(w, x)));
    else add_dots(dots, w, x);
  }

  template <int Tokens, int Panels>
  static INLINE void add_part(const char* at, int64_t stream, Ints table, const Scale* scales, const Block* const* x, int64_t group, int part,
                              Floats (&sums)[Tokens][Panels]) {
    Ints dots[Tokens][Panels] = {};
    UNROLL for (int step = 0; step < steps; step++) {
      Ints w[Panels];
      UNROLL for (int p = 0; p < Panels; p++) {
        w[p] = Codes::four(at + p * stream, part * steps + step, table);
        if (Codes::wide && signed_dots) w[p] ^= (int32_t)0x80808080;
      }
      UNROLL for (int t = 0; t < Tokens; t++) {
        Ints input = splat(read<int32_t>(x[t][group].values + 4 * (part * steps + step)));
        if (in_pairs && step) {
          add_in_twos(dots[t], w, [&](Ints each) { return pair_products(each, input); }, [](Ints& sum, Ints y) { add_pairs(sum, y); });
        } else {
          UNROLL for (int p = 0; p < Panels; p++) add_products(dots[t][p], w[p], input, step);
        }
      }
      if (Tokens > 1) forget_loads();
    }

    add_scaled<in_pairs>(dots, scales, x, group, part, sums);
  }

  template <bool InPairs, int Tokens, int Panels>
  static INLINE void add_scaled(const Ints (&dots)[Tokens][Panels], const Scale* scales, const Block* const* x, int64_t group, int part, Floats (*sums)[Panels]) {
    Floats scale[Panels];
    UNROLL for (int p = 0; p < Panels; p++) {
      if constexpr (plain) scale[p] = load(scales + p * lanes);
      else scale[p] = scales[p].scale;
    }
    UNROLL for (int t = 0; t < Tokens; t++) {
      const Floats input_scale = splat(x[t][group].scale), offset = splat(x[t][group].offsets[part]);
      UNROLL for (int p = 0; p < Panels; p++) {
        const Floats dot = to_floats(InPairs ? join_pairs(dots[t][p]) : dots[t][p]);
        if constexpr (plain) sums[t][p] = fma(fma(dot, input_scale, offset), scale[p], sums[t][p]);
        else sums[t][p] = fma(dot * input_scale, scale[p], fma(offset, scales[p].minimum, sums[t][p]));
      }
    }
  }

  template <int Tokens, int Panels = panels_for(2 * Tokens)> static void run(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size, panel_bytes = groups * group_bytes;
    const int64_t jump = next.jump_from(strip), stream = weight.stream_bytes, near = tuning.near_vectors * sizeof(Ints);
    Fetcher<Panels> fetcher(weight, next);
    const int64_t record_share = widening ? ceil_div(weight.scale_bytes, groups) * batch : 0;
    const Ints table = repeat_16_bytes(weight.coding.table);
    const auto widen = scale_widener<Folded>(weight.coding);
    Folded widened[batch * Parts * strip_panels];
    const Block* x[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const Block*)rows[t];

    for (int first = 0; first < strip_panels; first += Panels) {
      const char* at = strip.values + first * stream;
      const Scale* scales = (const Scale*)strip.scales + first * per_panel;
      Floats sums[Tokens][Panels] = {};
      for (int64_t group = 0; group < groups;) {
        const int64_t end = widening ? std::min(group + batch, groups) : groups;
        if constexpr (widening) {
          if (first == 0 && jump) prefetch(next.strip.scales + group / batch * record_share, record_share);
          UNROLL for (int p = first; p < first + Panels; p += 2)
            widen(weight.coding, strip.scales, p, Parts == 2 ? 4 : 5, group * group_size, end * group_size, widened);
          scales = widened + first;
        }
        for (; group < end; group++, at += group_bytes) {
          if constexpr (!Codes::spread && Tokens > 1) {
            fetcher.fetch(stream);
          } else if constexpr (!Codes::spread) {
            const int64_t ahead = lead<Tokens>(group * group_bytes, panel_bytes, jump, near);
            UNROLL for (int p = 0; p < Panels; p++) prefetch<group_bytes>(at + p * stream + ahead);
            if constexpr (plain) {
              constexpr int bytes = strip_rows * sizeof(Scale);  // of a group
              const int64_t scales_ahead = lead<Tokens>(group * bytes, groups * bytes, next.strip.scales - strip.scales, near / group_bytes * bytes);
              prefetch<Panels * lanes * sizeof(Scale)>((const char*)scales + scales_ahead);
            }
          }
          UNROLL for (int part = 0; part < Parts; part++, scales += per_part) add_part(at, stream, table, scales, x, group, part, sums);
        }
      }
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = sums[t][p];
    }
  }

  // The same on the matrix unit, for codes that are bytes already. It works on a group while the one before is scaled.
  template <class Unit> static void run_on(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size, stream = weight.stream_bytes;
    const auto* x = (const Block* const*)rows;
    [[maybe_unused]] Fetcher<strip_panels> fetcher(weight, next);
    const Unit unit{};
    Ints dots[2][Unit::tokens][strip_panels];
    std::memset(out, 0, Unit::tokens * sizeof(Strip));
    for (int64_t group = 0; group <= groups; group++) {
      if constexpr (!Codes::spread) fetcher.fetch(stream);
      if (group < groups) unit.template multiply<Codes::wide>(x, group, strip.values + group * group_bytes, stream, dots[group % 2]);
      if (group > 0) add_scaled<false>(dots[1 - group % 2], (const Scale*)strip.scales + (group - 1) * per_part, x, group - 1, 0, out);
    }
  }

 private:
  // With a few tokens, reading and multiplying take about as long, and overlap only if the next strip is asked for at an
  // even pace. So each group of each pass of each tile fetches its share, of all four streams.
  template <int Panels> struct Fetcher {
    static constexpr int value_bytes = group_bytes * Panels / strip_panels, scale_bytes = plain ? Panels * lanes * sizeof(Scale) : 0;
    const char *values, *scales;
    const int value_pace, scale_pace;

    INLINE Fetcher(const Weight& weight, Coming next) : value_pace((value_bytes + next.parts - 1) / next.parts), scale_pace((scale_bytes + next.parts - 1) / next.parts) {
      const int64_t before = next.part * (weight.inputs / group_size) * (strip_panels / Panels);
      values = next.strip.values + before * value_pace;
      scales = next.strip.scales + before * scale_pace;
    }

    INLINE void fetch(int64_t stream) {
      UNROLL for (int p = 0; p < strip_panels; p++) prefetch<value_bytes>(values + p * stream);
      prefetch<scale_bytes>(scales);
      values += value_pace, scales += scale_pace;
    }
  };
};

// `ShortBlock`s against int16 weights.
struct ShortTile {
  static constexpr bool has_large = true, suits_matrix_unit = false;
  static constexpr int steps = 4, run_bytes = steps * sizeof(Ints);

  template <int Tokens, int Panels = panels_for(Tokens)> static void run(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t inputs = round_up(weight.inputs, short_padding), groups = ceil_div(inputs, short_group_size);
    const int64_t panel_bytes = inputs / 2 * sizeof(Ints), jump = next.jump_from(strip), stream = weight.stream_bytes;
    const int64_t near = tuning.near_vectors * sizeof(Ints);
    const ShortBlock* x[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const ShortBlock*)rows[t];

    for (int first = 0; first < strip_panels; first += Panels) {
      const char *start = strip.values + first * stream, *at = start;
      const float* scales = (const float*)strip.scales + first * lanes;
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = Floats{};
      for (int64_t group = 0; group < groups; group++, scales += strip_rows) {
        prefetch<Panels * sizeof(Floats)>((const char*)scales);
        const int64_t count = std::min<int64_t>(short_group_size, inputs - group * short_group_size);
        Ints dots[Tokens][Panels] = {};
        for (int64_t k = 0; k < count; k += 2 * steps, at += run_bytes) {
          if (Tokens <= 2 || jump) {
            const char* coming = at + lead<Tokens>(at - start, panel_bytes, jump, near);
            UNROLL for (int p = 0; p < Panels; p++) prefetch<run_bytes>(coming + p * stream);
          }
          UNROLL for (int step = 0; step < steps; step++) {
            Ints w[Panels];
            UNROLL for (int p = 0; p < Panels; p++) w[p] = read<Ints>(at + p * stream + step * sizeof(Ints));
            UNROLL for (int t = 0; t < Tokens; t++) {
              Ints input = splat(read<int32_t>(x[t][group].values + k + 2 * step));
              add_short_dots(dots[t], w, input);
            }
            forget_loads();
          }
        }
        UNROLL for (int t = 0; t < Tokens; t++)
          UNROLL for (int p = 0; p < Panels; p++)
            out[t][first + p] = fma(to_floats(dots[t][p]), load(scales + p * lanes) * x[t][group].scale, out[t][first + p]);
      }
    }
  }
};

}  // namespace moonlet
