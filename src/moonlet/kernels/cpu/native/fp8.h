// FP8 weights in a form that widens to int16 in three instructions for each vector.
//
// A byte is a signed mantissa in its five high bits and an exponent in the other three, and stands for
// 8 * mantissa * 2^exponent. The mantissa has no hidden bit, so this holds e4m3's eight highest powers of two exactly,
// and what lies below them in steps of 1/1792 of the largest. `fp8.py` has the tables that lead here from e4m3.
//
// The four bytes of a lane are its inputs 0, 2, 1 and 3, so the even bytes widen to the first two.
#pragma once

#include "team.h"
#include "weight.h"

namespace moonlet {

// Where a tile of int16 gets its weights. `two` gives the `step`th two inputs of every row.
struct StoredShorts {
  static constexpr int step_bytes = sizeof(Ints);
  static INLINE Ints two(const char* at, int step) { return read<Ints>(at + step * sizeof(Ints)); }
};

struct RecodedFp8 {
  static constexpr int step_bytes = sizeof(Ints) / 2;

  // 256 weights have a Euclidean length of at most 16 * 15360. With activations of this length, their sum fits 32 bits.
  static constexpr float activation_length = 8704;

  static INLINE Ints two(const char* at, int step) {
    static constexpr uint8_t powers[16] = {1, 2, 4, 8, 16, 32, 64, 128};
    const Words bytes = read<Words>(at + step / 2 * sizeof(Ints));
    const Words mantissas = bytes & (step % 2 ? 0xf800f800 : 0x00f800f8);
    return pair_products(look_up(repeat_16_bytes(powers), (Ints)(bytes & 0x07070707)), (Ints)mantissas);
  }
};

// Each group of a row is first doubled as often as e4m3 has room for, so that it loses as little as it can.
struct RecodeFp8 {
  const uint8_t* weights;  // [groups, length] of e4m3
  int64_t groups, length;
  const uint8_t* tables;  // [doublings, 256]
  int64_t most_doublings;
  uint8_t* values;     // [groups, length]
  uint8_t* doublings;  // [groups]

  void run(Team& team) const {
    team.evenly(groups, [&](int64_t group) {
      const uint8_t *from = weights + group * length, *end = from + length;
      uint8_t peak = 0;
      for (const uint8_t* at = from; at < end; at++) peak = std::max<uint8_t>(peak, *at & 127);
      doublings[group] = std::min<int64_t>((126 - peak) / 8, most_doublings);  // 126 is the code of 448, and doubling adds 8
      const uint8_t* table = tables + 256 * doublings[group];
      for (uint8_t* to = values + group * length; from < end; from += 4, to += 4)
        write<uint32_t>(to, table[from[0]] | table[from[2]] << 8 | table[from[1]] << 16 | uint32_t(table[from[3]]) << 24);
    });
  }
};

}  // namespace moonlet
