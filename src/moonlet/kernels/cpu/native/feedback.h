// Rounds one group of inputs with error feedback, for calibration. `feedback.py` states the method.
#pragma once

#include "tiles.h"

namespace moonlet {

struct RoundGroup {
  const float* targets;       // [32, outputs]
  const float* feedback;      // [32, 32]: the share of each later input's error that an input makes up for
  const float* costs;         // [32]: of a unit of squared error that is left at each input
  const float* super_scales;  // [outputs]
  int64_t outputs, bits;
  const float* peak_levels;  // the candidates for the level that a group's peak maps to
  int64_t candidates;
  float* levels;  // [32, outputs]
  float* scales;  // [outputs], whole numbers

  // An input's sum is a chain of dependent multiply-adds, so it takes several candidates to keep the units busy.
  static constexpr int together = 4;

  // Each lane works on an output of its own.
  void run(Team& team) const {
    team.evenly(ceil_div(outputs, lanes), [&](int64_t task) {
      const int64_t first = task * lanes, count = outputs - first;
      const Floats super_scale = load(super_scales + first, count);
      Floats wanted[group_size], peak{};
      for (int i = 0; i < group_size; i++) {
        wanted[i] = load(targets + i * outputs + first, count);
        peak = abs(wanted[i]) > abs(peak) ? wanted[i] : peak;
      }

      Floats best_levels[group_size] = {}, best_scale{}, best_loss = splat(__builtin_inff());
      for (int64_t start = 0; start < candidates; start += together) {
        Floats scale[together], step[together], loss[together] = {}, found[group_size][together];
        for (int c = 0; c < together; c++) {
          const float peak_level = peak_levels[std::min(start + c, candidates - 1)];
          scale[c] = nearest(peak / peak_level * reciprocal(super_scale), -127, 127);
          step[c] = scale[c] * super_scale;
        }
        try_steps(wanted, step, found, loss);
        for (int c = 0; c < together; c++) {
          const Ints is_better = loss[c] < best_loss;
          for (int i = 0; i < group_size; i++) best_levels[i] = is_better ? found[i][c] : best_levels[i];
          best_scale = is_better ? scale[c] : best_scale;
          best_loss = is_better ? loss[c] : best_loss;
        }
      }

      for (int i = 0; i < group_size; i++) store(levels + i * outputs + first, best_levels[i], count);
      store(scales + first, best_scale, count);
    });
  }

  void try_steps(const Floats* wanted, const Floats* step, Floats (*found)[together], Floats* loss) const {
    const float limit = 1 << (bits - 1);
    Floats errors[group_size][together], inverse[together];
    for (int c = 0; c < together; c++) inverse[c] = reciprocal(step[c]);
    for (int i = group_size - 1; i >= 0; i--) {
      Floats value[together];
      UNROLL for (int c = 0; c < together; c++) value[c] = wanted[i];
      for (int later = group_size - 1; later > i; later--) {
        const Floats share = splat(feedback[i * group_size + later]);
        UNROLL for (int c = 0; c < together; c++) value[c] = fma(errors[later][c], share, value[c]);
      }
      UNROLL for (int c = 0; c < together; c++) {
        found[i][c] = nearest(value[c] * inverse[c], -limit, limit - 1);
        const Floats rounded = found[i][c] * step[c], left = value[c] - rounded;
        errors[i][c] = wanted[i] - rounded;
        loss[c] = fma(left * costs[i], left, loss[c]);
      }
    }
  }

  static INLINE Floats nearest(Floats x, float least, float most) { return round(min(max(x, splat(least)), splat(most))); }
  static INLINE Floats reciprocal(Floats x) { return abs(x) > 1e-30f ? 1.0f / x : Floats{}; }
};

}  // namespace moonlet
