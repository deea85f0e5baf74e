// Kimi-K3's activation, which bounds both the gate and the up projection smoothly.
#pragma once

#include "matmul.h"

namespace moonlet {

// The bounds are zero in experts that have another activation.
struct Situ {
  double gate_bound, up_bound;

  // bound * tanh(x / bound), since tanh(u) is 2 * sigmoid(2u) - 1.
  static INLINE Floats bounded(Floats x, float bound) { return (sigmoid(x * (2 / bound)) - 0.5f) * (2 * bound); }

  INLINE Floats neurons(Floats gate, Floats up) const { return bounded(gate, gate_bound) * sigmoid(gate) * bounded(up, up_bound); }

  void store_gated(float* row, int64_t width, int64_t strip, const Strip& sums) const {
    each_panel<strip_panels / 2>(strip, width, [&](int p, int64_t column, int64_t left) {
      store(row + column, neurons(sums[2 * p], sums[2 * p + 1]), left);
    });
  }
};

// A row of `gate_up` has the gate's outputs, and then the up projection's.
struct ApplySitu {
  Rows gate_up, out;
  Situ situ;

  void run(Team& team) const {
    team.evenly(out.tokens, [&](int64_t token) {
      const float *gate = gate_up.at(token), *up = gate + out.width;
      for (int64_t i = 0; i < out.width; i += lanes) {
        const int64_t left = out.width - i;
        store(out.at(token) + i, situ.neurons(load(gate + i, left), load(up + i, left)), left);
      }
    });
  }
};

}  // namespace moonlet
