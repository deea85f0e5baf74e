// Rounding rows of floats to the blocks of integers that the integer tiles multiply.
#pragma once

#include <cmath>

#include "op.h"

namespace moonlet {

constexpr int group_size = 32, short_group_size = 256;

// 32 activations as int8.
struct Block {
  int8_t values[group_size];
  float scale;
  float offsets[2];  // the sum of the activations in each part, times `Rounding::offset`
};

// What a weight's tiles need of the blocks.
struct Rounding {
  bool hadamard;       // for weights that went through it; see `WeightFormat`
  bool limits_pairs;   // for codes of more than 4 bits
  int parts;           // 1 or 2
  float offset;
};

// The Hadamard transform across vectors: sums and differences at every distance.
template <int Count> INLINE void hadamard_vectors(Floats (&x)[Count]) {
  UNROLL for (int distance = 1; distance < Count; distance *= 2) {
    UNROLL for (int i = 0; i < Count; i++) {
      if (i & distance) continue;
      const Floats a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// The same across the lanes of one.
template <int Distance = lanes / 2> INLINE Floats hadamard_lanes(Floats x) {
  const Floats signs = lane_numbers() & Distance ? splat(-1.0f) : splat(1.0f);
  x = fma(x, signs, swap_lanes<Distance>(x, std::make_integer_sequence<int, lanes>()));
  if constexpr (Distance == 1) return x;
  else return hadamard_lanes<Distance / 2>(x);
}

using Group = Floats[group_size / lanes];

INLINE void load_group(const float* from, bool hadamard, Group& x) {
  UNROLL for (int v = 0; v < group_size / lanes; v++) x[v] = load(from + v * lanes);
  if (!hadamard) return;
  hadamard_vectors(x);
  UNROLL for (Floats& each : x) each = hadamard_lanes(each);
}

inline void round_to_block(const float* from, Rounding rounding, Block& block) {
  constexpr int vectors = group_size / lanes;
  Group x;
  load_group(from, rounding.hadamard, x);
  Floats peaks{}, sums[2] = {};
  UNROLL for (int v = 0; v < vectors; v++) {
    const Floats values = x[v];
    peaks = max(peaks, abs(values));
    // Two neighbours times weights of up to 255 must fit 16 bits, so their sum is kept within 128.
    // That costs a fraction of a bit, and saves moving the weights' signs onto the activations.
    if (rounding.limits_pairs) peaks = max(peaks, abs(values + swap_lanes<1>(values, std::make_integer_sequence<int, lanes>())));
  }
  float peak = std::max(max_of(peaks), 1e-30f), inverse = 127 / peak;
  Ints rounded[vectors];
  UNROLL for (int v = 0; v < vectors; v++) {
    Floats scaled = x[v] * inverse;
    sums[2 * v / vectors] += round(scaled);
    rounded[v] = to_ints(scaled);
  }
  store_bytes(block.values, rounded);
  // NaN has no int8 form, so the offset carries it on to the output.
  block.scale = peak / 127;
  block.offsets[0] = rounding.offset * sum_of(rounding.parts == 1 ? sums[0] + sums[1] : sums[0]) * block.scale;
  if (rounding.parts == 2) block.offsets[1] = rounding.offset * sum_of(sums[1]) * block.scale;
}

// Up to 256 activations as int16.
struct ShortBlock {
  int16_t values[short_group_size];
  float scale;
};

// Rows of int16 are padded with zeros to a multiple of this.
constexpr int short_padding = 16;

// Rounds up to 256 values to int16 and returns their scale, which is NaN if any is not finite.
//
// They are scaled to a Euclidean length, usually of 32767. Each then fits 16 bits, and by Cauchy and Schwarz
// the product of two such groups fits 32. A value errs by at most 1/4096 of the group's root mean square.
template <class Element> inline float round_to_shorts(const Element* x, int64_t count, int16_t* out, float new_length = 32767) {
  const int64_t whole = count / lanes * lanes;
  const Floats tail = load(x + whole, count - whole);
  Floats squares[2] = {tail * tail, {}};  // two chains, to hide the latency of one
  auto add = [&](int64_t i, Floats& sum) { sum = fma(load(x + i), load(x + i), sum); };
  int64_t i = 0;
  for (; i + 2 * lanes <= whole; i += 2 * lanes) add(i, squares[0]), add(i + lanes, squares[1]);
  if (i < whole) add(i, squares[0]);
  // Squares leave float32's range first: values above 1e18 give NaN, and those below 1e-22 count as zero.
  const float length = std::sqrt(sum_of(squares[0] + squares[1])), inverse = new_length / std::max(length, 1e-17f);
  for (i = 0; i < whole; i += lanes) write(out + i, to_shorts(load(x + i), inverse));
  for (Floats rest = tail; i < round_up(count, short_padding); i += lanes, rest = Floats{}) write(out + i, to_shorts(rest, inverse));
  return std::isfinite(length) ? 1 / inverse : NAN;
}

}  // namespace moonlet
