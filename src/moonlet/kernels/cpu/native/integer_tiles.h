// The tiles that multiply in integers, on activations that `blocks.h` has rounded.
#pragma once

#include "tiles.h"

namespace moonlet {

// They also need registers for a constant and for products on their way into the sums.
constexpr int integer_tile_tokens = registers == 16 ? 5 : tile_tokens;

// `Block`s against int8 or int4 weights. A group is summed in integers and scaled once.
template <Type type, class Scale, int Tokens> struct ByteTile {
  static constexpr int Panels = panels_for(2 * Tokens);
  static constexpr int group_bytes = (type == Type::int4 ? 4 : 8) * sizeof(Ints);

  // The `step`th four weights of every row in a group.
  static INLINE Ints four_weights(const char* group, int step) {
    if constexpr (type == Type::int4) return (Ints)(read<Words>(group + step / 2 * sizeof(Ints)) >> step % 2 * 4 & 0x0f0f0f0f);
    else return (Ints)(read<Words>(group + step * sizeof(Ints)) ^ (type == Type::int8 && signed_dots ? 0x80808080 : 0));
  }

  // Without a dot instruction nibble products stay in 16 bits for a whole group, and widen once:
  // each half of a lane gets 16 of them, at most 16 * 15 * 127 = 30480.
  static constexpr bool in_pairs = type != Type::int8 && !has_dots;

  static INLINE void add_products(Ints& dots, Ints w, Ints x, int step) {
    if constexpr (has_dots) add_dots(dots, w, x);
    else if (step == 0) dots = now(in_pairs ? pair_products(w, x) : join_pairs(pair_products(w, x)));
    else in_pairs ? add_pairs(dots, pair_products(w, x)) : add_dots(dots, w, x);
  }

  static void run(const Weight& weight, Place strip, Place next, const void* const* rows, Strip* out) {
    const int64_t groups = weight.inputs / group_size, panel_bytes = groups * group_bytes;
    const int64_t jump = next.values - strip.values, stream = weight.stream_bytes;
    constexpr int scale_bytes = strip_rows * sizeof(Scale);  // of a group
    const Block* x[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) x[t] = (const Block*)rows[t];

    for (int first = 0; first < strip_panels; first += Panels) {
      const char* at = strip.values + first * stream;
      const Scale* scales = (const Scale*)strip.scales + first * lanes;
      Floats sums[Tokens][Panels] = {};
      for (int64_t group = 0; group < groups; group++, at += group_bytes, scales += strip_rows) {
        if (type != Type::spread_int4 && (Tokens <= 2 || jump)) {
          const int64_t ahead = lead<Tokens>(group * group_bytes, panel_bytes, jump);
          UNROLL for (int p = 0; p < Panels; p++) prefetch<group_bytes>(at + p * stream + ahead);
          const int64_t scales_ahead = lead<Tokens, near_bytes / group_bytes * scale_bytes>(group * scale_bytes, groups * scale_bytes, next.scales - strip.scales);
          prefetch<Panels * lanes * sizeof(Scale)>((const char*)scales + scales_ahead);
        }

        Ints dots[Tokens][Panels] = {};
        UNROLL for (int step = 0; step < group_size / 4; step++) {
          Ints w[Panels];
          UNROLL for (int p = 0; p < Panels; p++) w[p] = four_weights(at + p * stream, step);
          UNROLL for (int t = 0; t < Tokens; t++) {
            Ints input = splat(read<int32_t>(x[t][group].values + 4 * step));
            UNROLL for (int p = 0; p < Panels; p++) add_products(dots[t][p], w[p], input, step);
          }
          if (Tokens > 1) forget_loads();
        }

        Floats scale[Panels];
        UNROLL for (int p = 0; p < Panels; p++) scale[p] = load(scales + p * lanes);
        UNROLL for (int t = 0; t < Tokens; t++) {
          UNROLL for (int p = 0; p < Panels; p++) {
            Floats dot = to_floats(in_pairs ? join_pairs(dots[t][p]) : dots[t][p]);
            sums[t][p] = fma(fma(dot, splat(x[t][group].scale), splat(x[t][group].offset)), scale[p], sums[t][p]);
          }
        }
      }
      UNROLL for (int t = 0; t < Tokens; t++) UNROLL for (int p = 0; p < Panels; p++) out[t][first + p] = sums[t][p];
    }
  }
};

// One strip of int4 weights with a byte for each, and float32 scales, valid until the thread's next call.
// Many tiles can then share the work of unpacking.
inline Weight spread(const Weight& weight, Place strip) {
  using Packed = ByteTile<Type::int4, float, 1>;
  const int64_t groups = weight.inputs / group_size, panel_bytes = weight.inputs * lanes, scale_count = groups * strip_rows;
  float* scales = private_floats(scale_count + strip_panels * panel_bytes / sizeof(float));
  char* to = (char*)(scales + scale_count);
  const Weight result{to, (const char*)scales, Type::spread_int4, Type::float32, 1, weight.inputs, panel_bytes, 0, 0, 0, true, weight.hadamard};
  for (int p = 0; p < strip_panels; p++) {
    const char* from = strip.values + p * weight.stream_bytes;
    for (int64_t group = 0; group < groups; group++, from += Packed::group_bytes)
      UNROLL for (int step = 0; step < group_size / 4; step++, to += sizeof(Ints)) write(to, Packed::four_weights(from, step));
  }
  with_float_type(weight.scale_type, [&](auto scale) {
    auto* from = (const decltype(scale)*)strip.scales;
    for (int64_t i = 0; i < scale_count; i += lanes) store(scales + i, load(from + i));
  });
  return result;
}

// Fetches one of `parts` parts of an int4 strip, which the tiles of a spread one do not.
inline void prefetch_part(const Weight& weight, Place strip, int part, int parts) {
  const int64_t groups = weight.inputs / group_size, scale_bytes = strip_rows * (weight.scale_type == Type::float32 ? 4 : 2);
  constexpr int group_bytes = ByteTile<Type::int4, float, 1>::group_bytes;
  for (int64_t group = part; group < groups; group += parts) {
    UNROLL for (int p = 0; p < strip_panels; p++) prefetch<group_bytes>(strip.values + p * weight.stream_bytes + group * group_bytes);
    prefetch<strip_rows * 2>(strip.scales + group * scale_bytes);
  }
}

// `ShortBlock`s against int16 weights.
template <Type, class, int Tokens> struct ShortTile {
  static constexpr int Panels = panels_for(Tokens), steps = 4, run_bytes = steps * sizeof(Ints);

  static void run(const Weight& weight, Place strip, Place next, const void* const* rows, Strip* out) {
    const int64_t inputs = round_up(weight.inputs, short_padding), groups = ceil_div(inputs, short_group_size);
    const int64_t panel_bytes = inputs / 2 * sizeof(Ints), jump = next.values - strip.values, stream = weight.stream_bytes;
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
            const char* coming = at + lead<Tokens>(at - start, panel_bytes, jump);
            UNROLL for (int p = 0; p < Panels; p++) prefetch<run_bytes>(coming + p * stream);
          }
          UNROLL for (int step = 0; step < steps; step++) {
            Ints w[Panels];
            UNROLL for (int p = 0; p < Panels; p++) w[p] = read<Ints>(at + p * stream + step * sizeof(Ints));
            UNROLL for (int t = 0; t < Tokens; t++) {
              Ints input = splat(read<int32_t>(x[t][group].values + k + 2 * step));
              UNROLL for (int p = 0; p < Panels; p++) add_short_dots(dots[t][p], w[p], input);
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
