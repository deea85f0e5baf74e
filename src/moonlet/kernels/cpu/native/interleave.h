// Copies the rows of a matrix into the panels that `weight.h` draws.
#pragma once

#include "team.h"

namespace moonlet {

// All sizes are in units. A row is `runs` runs of `run_length` units, which lie `lanes` apart in the target.
// Rows past the last stay zeros, or if they are codes keep scales of zero.
struct Interleave {
  const char* source;
  int64_t rows, runs, run_length;
  void* target;
  int64_t panels, strip_stride, panel_stride, run_stride;  // `panels` of each strip are written
  int64_t unit_bytes;
  int64_t code_bits;  // if a unit holds codes, which are then arranged as `codes.h` draws. Those of 8 bits get 128 added
  int64_t pairs;      // whether runs of codes are interleaved in pairs, as `row_scaled_tile.h` draws

  void run(Team& team) const {
    team.evenly(ceil_div(rows, lanes), [&](int64_t panel) {
      if (unit_bytes == 1) copy<uint8_t>(panel);
      else if (unit_bytes == 2) copy<uint16_t>(panel);
      else if (code_bits == 1) copy<uint32_t, 1>(panel);
      else if (code_bits == 2) copy<uint32_t, 2>(panel);
      else if (code_bits == 4) copy<uint32_t, 4>(panel);
      else if (code_bits == 8) copy<uint32_t, 8>(panel);
      else copy<uint32_t>(panel);
    });
  }

  template <class Unit, int Bits = 0> void copy(int64_t panel) const {
    const int64_t count = std::min<int64_t>(lanes, rows - panel * lanes), length = run_length, stride = runs * length * sizeof(Unit), step = run_stride;
    const char *from = source + panel * lanes * stride, *end = from + stride;
    Unit* const start = (Unit*)target + panel / panels * strip_stride + panel % panels * panel_stride;
    for (Unit* run = start; from < end; run += step)
      for (Unit* to = run; to < run + length * lanes; to += lanes, from += sizeof(Unit))
        UNROLL for (int lane = 0; lane < lanes; lane++)
          if (lane < count) to[lane] = read<Unit>(from + lane * stride);
    if constexpr (Bits > 0) {
      for (Unit* run = start; run < start + runs * step; run += step)
        for (Unit* to = run; to < run + length * lanes; to += lanes) write(to, arrange<Bits>(read<Words>(to)));
      for (Unit* run = start; pairs && run < start + runs * step; run += 2 * step)
        for (Unit* to = run; to < run + length * lanes; to += lanes) interleave_halves<Words>(to, to + step);
    }
  }

  template <int Bits> static INLINE Words arrange(Words codes) {
    if constexpr (Bits == 8) return codes ^ 0x80808080;
    Words arranged{};
    UNROLL for (int i = 0; i < 32 / Bits; i++) arranged |= (codes >> i * Bits & ((1 << Bits) - 1)) << (i % 4 * 8 + i / 4 * Bits);
    return arranged;
  }
};

}  // namespace moonlet
