// Copies the rows of a matrix into the panels that `tiles.h` draws.
#pragma once

#include "team.h"

namespace moonlet {

// All sizes are in units. Rows past the last are left as they are.
struct Interleave {
  const void* source;
  int64_t rows, units;
  void* target;
  int64_t panels, strip_stride, panel_stride, unit_stride;  // `panels` of each strip are written
  int64_t unit_bytes, flipped_bits;

  void run(Team& team) const {
    team.evenly(ceil_div(rows, lanes), [&](int64_t panel) { unit_bytes == 4 ? copy<uint32_t>(panel) : copy<uint16_t>(panel); });
  }

  template <class Unit> void copy(int64_t panel) const {
    const char* from = (const char*)source + panel * lanes * units * sizeof(Unit);
    Unit* to = (Unit*)target + panel / panels * strip_stride + panel % panels * panel_stride;
    const int64_t count = std::min<int64_t>(lanes, rows - panel * lanes), stride = units * sizeof(Unit), step = unit_stride;
    const Unit flip = flipped_bits;
    for (const char* end = from + units * sizeof(Unit); from < end; from += sizeof(Unit), to += step)
      UNROLL for (int lane = 0; lane < lanes; lane++)
        if (lane < count) to[lane] = read<Unit>(from + lane * stride) ^ flip;
  }
};

}  // namespace moonlet
