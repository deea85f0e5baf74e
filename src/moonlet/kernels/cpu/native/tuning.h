// The choices that `tuning.py` makes by measuring. None of them changes a bit of any result.
#pragma once

#include "matrix_unit.h"
#include "team.h"

namespace moonlet {

struct Tuning {
  enum class Variant : int64_t { small, large, matrix };  // the largest tiles in use

  int64_t near_vectors = 8;  // how far ahead a tile of one or two tokens fetches
  int64_t streams = 4;       // the panels that a single token reads at once: 2 or 4
  Variant variant = Variant::small;
};

inline Tuning tuning;

// Does nothing if the processor lacks the variant.
struct Tune {
  Tuning wanted;
  int64_t* adopted;

  void run(Team& team) const {
    team.evenly(1, [&](int64_t) {
      *adopted = wanted.variant == Tuning::Variant::matrix ? MatrixUnit::usable() : wanted.variant == Tuning::Variant::small || registers == 32;
      if (*adopted) tuning = wanted;
    });
  }
};

}  // namespace moonlet
