// The linear layer, with its bias, activation and residual sum in the same pass.
#pragma once

#include "matmul.h"

namespace moonlet {

// Head h of `x` meets matrix `first_matrix` + h of the stack.
struct Linear {
  Rows x, out;
  Weight weight;
  int64_t first_matrix, gated;
  const float* bias;
  Activation activation;
  int64_t accumulate;
  double scale;
  Rows addend;  // it has no data unless there is one

  void run(Team& team) const {
    Inputs inputs(team, Commons::inputs, x, weight, first_matrix);
    int64_t span = inputs.cached_tokens(), spans = ceil_div(x.tokens, span);
    const Slabs slabs = Slabs::small(team, weight, std::min(span, x.tokens), x.heads * spans);
    team.each(x.heads * spans * slabs.count, [&](int64_t task) {
      int64_t slab = task % slabs.count, first = task / slabs.count % spans * span, head = task / slabs.count / spans;
      multiply(
          weight, slabs.along(slab, first_matrix + head, first_matrix + std::min(head + 1, x.heads - 1)), inputs, std::min(span, x.tokens - first),
          [&](int64_t token) { return inputs.row(first + token, head); },
          [&](int64_t token, int64_t strip) { return out.at(first + token, head) + (strip * strip_rows >> gated); },
          [&](int64_t token, int64_t strip, const Strip& sums) {
            Strip total;
            if (addend.data) add_to_strip(total, sums, addend.at(first + token), out.width, strip, gated);
            finish(out.at(first + token, head), strip, addend.data ? total : sums);
          });
    });
  }

  INLINE void finish(float* row, int64_t strip, const Strip& sums) const {
    if (gated) return store_gated(row, out.width, strip, sums, activation);
    if ((strip + 1) * strip_rows <= out.width) return finish_whole(row, strip * strip_rows, sums);
    Strip y;
    UNROLL for (int p = 0; p < strip_panels; p++) y[p] = sums[p];
    if (bias) each_panel(strip, out.width, [&](int p, int64_t column, int64_t left) { y[p] += load(bias + column, left); });
    activate(activation, y);
    each_panel(strip, out.width, [&](int p, int64_t column, int64_t left) {
      const Floats scaled = y[p] * (float)scale;
      store(row + column, accumulate ? scaled + load(row + column, left) : scaled, left);
    });
  }

  // This gives the bits of `finish` for a strip that lies within the row. Checking each panel costs a narrow layer 5%.
  INLINE void finish_whole(float* row, int64_t column, const Strip& sums) const {
    Strip y;
    UNROLL for (int p = 0; p < strip_panels; p++) y[p] = sums[p];
    if (bias) UNROLL for (int p = 0; p < strip_panels; p++) y[p] += load(bias + column + p * lanes);
    activate(activation, y);
    UNROLL for (int p = 0; p < strip_panels; p++) y[p] *= (float)scale;
    if (accumulate) UNROLL for (int p = 0; p < strip_panels; p++) y[p] += load(row + column + p * lanes);
    UNROLL for (int p = 0; p < strip_panels; p++) store(row + column + p * lanes, y[p]);
  }
};

}  // namespace moonlet
