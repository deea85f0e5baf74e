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
  static constexpr bool has_large = !widening, suits_matrix_unit = Codes::bits == 8 && Parts == 1 && !widening;
  static constexpr int group_bytes = Codes::group_bytes, steps = group_size / 4 / Parts;
  static constexpr int per_panel = plain ? lanes : 1, per_part = strip_panels * per_panel;  // of `Scale`
  static constexpr int plain_scale_bytes = plain ? lanes * sizeof(Scale) : 0;
  static constexpr int batch = 8;  // the groups whose scales are widened together

  // Without a dot instruction the products of narrow codes stay in 16 bits for a whole part, and widen once.
  // The most are 8 * 15 * 254 = 30480, and where pairs of activations are limited 8 * 31 * 128 or 4 * 63 * 128.
  static constexpr bool in_pairs = !Codes::wide && !has_dots;

  template <class Four> static INLINE void add_products(Ints& dots, Ints w, Four x, int step) {
    if constexpr (has_dots) add_dots(dots, w, x);
    else if (step == 0) dots = now(in_pairs ? pair_products(w, x) : join_pairs(pair_products(w, x)));
    else add_dots(dots, w, x);
  }

  template <int Tokens, int Panels>
  static INLINE void multiply_part(const char* at, int64_t stream, Ints table, const Block* const* x, int64_t group, int part, Ints (&dots)[Tokens][Panels]) {
    UNROLL for (int step = 0; step < steps; step++) {
      Ints w[Panels];
      UNROLL for (int p = 0; p < Panels; p++) {
        w[p] = Codes::four(at + p * stream, part * steps + step, table);
        if (Codes::wide && signed_dots) w[p] ^= (int32_t)0x80808080;
      }
      UNROLL for (int t = 0; t < Tokens; t++) {
        const auto input = load_four(x[t][group].values + 4 * (part * steps + step));
        if (in_pairs && step) {
          add_narrow_dots(dots[t], w, input);
        } else {
          UNROLL for (int p = 0; p < Panels; p++) add_products(dots[t][p], w[p], input, step);
        }
      }
      if (Tokens > 1) forget_loads();
    }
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
    Fetcher<Panels, group_bytes, plain_scale_bytes> fetcher(weight, next);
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
          UNROLL for (int part = 0; part < Parts; part++, scales += per_part) {
            Ints dots[Tokens][Panels] = {};
            multiply_part(at, stream, table, x, group, part, dots);
            add_scaled<in_pairs>(dots, scales, x, group, part, sums);
          }
        }
      }
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = sums[t][p];
    }
  }

  // The same on the matrix unit, for codes that are bytes already. It works on a group while the one before is scaled.
  template <class Unit> static void run_on(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size, stream = weight.stream_bytes;
    const auto* x = (const Block* const*)rows;
    [[maybe_unused]] Fetcher<strip_panels, group_bytes, plain_scale_bytes> fetcher(weight, next);
    const Unit unit{};
    Ints dots[2][Unit::tokens][strip_panels];
    std::memset(out, 0, Unit::tokens * sizeof(Strip));
    for (int64_t group = 0; group <= groups; group++) {
      if constexpr (!Codes::spread) fetcher.fetch(stream);
      auto panel_at = [&](int p) { return strip.values + p * stream + group * group_bytes; };
      if (group < groups) unit.template multiply<Codes::wide>(x, group, panel_at, dots[group % 2]);
      if (group > 0) add_scaled<false>(dots[1 - group % 2], (const Scale*)strip.scales + (group - 1) * per_part, x, group - 1, 0, out);
    }
  }
};

// One token against Q4_K, Q5_K or Q6_K, with the bits that `ByteTile` gives. A single token spends a quarter of that
// tile's time on widening scales through memory, and fetches no weights meanwhile. This one widens them in registers.
template <class Codes> struct KQuantTile {
  static constexpr bool has_minimums = Codes::bits < 6;
  static constexpr int parts = has_minimums ? 1 : 2, super_groups = 8;
  // For each group, a row has a scale and a minimum, or two scales, and its share of the float16s above them.
  static constexpr int record_bytes = strip_rows * 2 + strip_rows * (has_minimums ? 4 : 2) / super_groups;
  using General = ByteTile<Codes, Folded, parts>;

  static bool suits(const Coding& c) {
    if (c.scale_type != Type::int8 || c.super_type != Type::float16 || c.super_shift != 8) return false;
    if (has_minimums) return c.offsets == Coding::Offsets::minimum && c.group_shift == 5;
    return c.offsets == Coding::Offsets::none && c.group_shift == 4;
  }

  static void run(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const Coding& coding = weight.coding;
    const int64_t groups = weight.inputs / group_size, stream = weight.stream_bytes, panel_bytes = weight.panel_bytes;
    const int64_t jump = next.jump_from(strip), near = tuning.near_vectors * sizeof(Ints), minimums_at = coding.offsets_at;
    const Block* x[] = {(const Block*)rows[0]};
    const char* at = strip.values;
    const int8_t* scales = (const int8_t*)strip.scales;
    Floats sums[1][strip_panels] = {};
    for (int64_t begin = 0; begin < groups; begin += super_groups) {
      Floats super_scales[strip_panels], super_minimums[strip_panels];
      UNROLL for (int p = 0; p < strip_panels; p++) {
        const int64_t index = begin / super_groups * strip_rows + p * lanes;
        super_scales[p] = load((const Float16*)(strip.scales + coding.super_scales_at) + index);
        if constexpr (has_minimums) super_minimums[p] = load((const Float16*)(strip.scales + coding.super_minimums_at) + index);
      }
      for (int64_t group = begin, end = std::min(begin + super_groups, groups); group < end; group++, at += Codes::group_bytes) {
        const int64_t ahead = lead<1>(at - strip.values, panel_bytes, jump, near);
        UNROLL for (int p = 0; p < strip_panels; p++) prefetch<Codes::group_bytes>(at + p * stream + ahead);
        prefetch<record_bytes>(next.strip.scales + group * record_bytes);
        UNROLL for (int part = 0; part < parts; part++, scales += strip_rows) {
          Ints dots[1][strip_panels] = {};
          General::multiply_part(at, stream, Ints{}, x, group, part, dots);
          Folded folded[strip_panels];
          UNROLL for (int p = 0; p < strip_panels; p++) {
            folded[p].scale = load(scales + p * lanes) * super_scales[p];
            if constexpr (has_minimums) folded[p].minimum = load(scales + minimums_at + p * lanes) * super_minimums[p];
            else folded[p].minimum = float(1 << (Codes::bits - 1)) * folded[p].scale;
          }
          General::template add_scaled<General::in_pairs>(dots, folded, x, group, part, sums);
        }
      }
    }
    UNROLL for (int p = 0; p < strip_panels; p++) out[0][p] = sums[0][p];
  }
};

// `ShortBlock`s against weights that are int16, or that `Source` widens to it.
template <class Source> struct ShortTile {
  static constexpr bool has_large = true, suits_matrix_unit = false;
  static constexpr int steps = 4, run_bytes = steps * Source::step_bytes;

  template <int Tokens, int Panels = panels_for(Tokens)> static void run(const Weight& weight, Place strip, Coming next, const void* const* rows, Strip* out) {
    const int64_t inputs = round_up(weight.inputs, short_padding), panel_bytes = inputs / 2 * Source::step_bytes;
    const int64_t jump = next.jump_from(strip), stream = weight.stream_bytes, near = tuning.near_vectors * sizeof(Ints);
    const int64_t group_shift = weight.coding.group_shift, length = std::min<int64_t>(short_group_size, int64_t{1} << group_shift);
    const ShortBlock* x[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const ShortBlock*)rows[t];

    for (int first = 0; first < strip_panels; first += Panels) {
      const char *start = strip.values + first * stream, *at = start;
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = Floats{};
      for (size_t begin = 0; begin < (size_t)inputs; begin += length) {
        const float* scales = (const float*)strip.scales + (begin >> group_shift) * strip_rows + first * lanes;
        prefetch<Panels * sizeof(Floats)>((const char*)scales);
        const int64_t block = begin / short_group_size, end = begin % short_group_size + std::min<int64_t>(length, inputs - begin);
        Ints dots[Tokens][Panels] = {};
        for (int64_t k = begin % short_group_size; k < end; k += 2 * steps, at += run_bytes) {
          if (Tokens <= 2 || jump) {
            const char* coming = at + lead<Tokens>(at - start, panel_bytes, jump, near);
            UNROLL for (int p = 0; p < Panels; p++) prefetch<run_bytes>(coming + p * stream);
          }
          UNROLL for (int step = 0; step < steps; step++) {
            Ints w[Panels];
            UNROLL for (int p = 0; p < Panels; p++) w[p] = Source::two(at + p * stream, step);
            UNROLL for (int t = 0; t < Tokens; t++) {
              Ints input = splat(read<int32_t>(x[t][block].values + k + 2 * step));
              add_short_dots(dots[t], w, input);
            }
            if (Tokens > 1 || step % 2) forget_loads();
          }
        }
        UNROLL for (int t = 0; t < Tokens; t++)
          UNROLL for (int p = 0; p < Panels; p++)
            out[t][first + p] = fma(to_floats(dots[t][p]), load(scales + p * lanes) * x[t][block].scale, out[t][first + p]);
      }
    }
  }
};

}  // namespace moonlet
