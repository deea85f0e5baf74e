// A mixture of experts: choosing each token's experts, and running them.
#pragma once

#include <cmath>

#include "matmul.h"
#include "situ.h"

namespace moonlet {

// Ties go to the lowest index, and NaN scores still yield valid, distinct indices.
struct Route {
  Rows logits;
  int32_t* experts;  // [tokens, top_k]
  float* weights;    // [tokens, top_k]
  const float* bias;
  int64_t top_k, use_sigmoid, groups, top_groups, normalize;
  double scale;

  void run(Team& team) const {
    team.evenly(logits.tokens, [&](int64_t token) {
      const int64_t count = logits.width, padded = round_up(count, lanes);
      float *scores = private_floats(2 * padded + groups), *ranks = scores + padded;
      score(logits.at(token), scores);
      for (int64_t e = 0; e < count; e++) ranks[e] = std::isnan(scores[e]) ? 0 : scores[e] + (bias ? bias[e] : 0);
      if (top_groups < groups) keep_best_groups(ranks, ranks + padded);

      float *chosen = weights + token * top_k, total = 0;
      for (int64_t k = 0; k < top_k; k++) {
        int64_t best = take_best(ranks, count);
        experts[token * top_k + k] = best;
        total += chosen[k] = scores[best];
      }
      float factor = scale / (normalize ? total + 1e-20f : 1);
      for (int64_t k = 0; k < top_k; k++) chosen[k] *= factor;
    });
  }

  void score(const float* row, float* scores) const {
    const int64_t count = logits.width;
    float peak = *std::max_element(row, row + count), total = 0;
    for (int64_t e = 0; e < count; e += lanes) {
      Floats x = load(row + e, count - e);
      store(scores + e, use_sigmoid ? sigmoid(x) : exp(x - peak));
    }
    if (use_sigmoid) return;
    for (int64_t e = 0; e < count; e++) total += scores[e];
    for (int64_t e = 0; e < count; e++) scores[e] /= total;
  }

  // A group is as good as the sum of its two best experts.
  void keep_best_groups(float* ranks, float* merits) const {
    const int64_t size = logits.width / groups;
    for (int64_t group = 0; group < groups; group++) {
      float best[2] = {};
      std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, best, best + 2, std::greater<>());
      merits[group] = best[0] + best[1];
    }
    for (int64_t k = 0; k < top_groups; k++) take_best(merits, groups);
    for (int64_t group = 0; group < groups; group++)
      if (merits[group] != -INFINITY) std::fill_n(ranks + group * size, size, -INFINITY);
  }

  static int64_t take_best(float* values, int64_t count) {
    float* best = std::max_element(values, values + count);
    *best = -INFINITY;
    return best - values;
  }
};

// gpt-oss's experts have biases, and bound their gate and up values. Other experts have none of these fields.
struct ClampedSwiglu {
  const float* gate_up_bias;  // [experts][gate, up][width]
  const float* down_bias;     // [experts][hidden]
  double alpha, limit;

  void store_gated(float* row, int64_t width, int64_t strip, const Strip& sums, int64_t expert) const {
    const float* bias = gate_up_bias + expert * 2 * width;
    const Floats bound = splat((float)limit);
    each_panel<strip_panels / 2>(strip, width, [&](int p, int64_t column, int64_t left) {
      const Floats gate = min(bound, sums[2 * p] + load(bias + column, left));
      const Floats up = max(-bound, min(bound, sums[2 * p + 1] + load(bias + width + column, left)));
      store(row + column, (up + 1.0f) * gate * sigmoid(gate * (float)alpha), left);
    });
  }
};

// out[token] += weight * down(silu(gate x) * up x), over the token's chosen experts.
// A choice is one (token, expert) pair, numbered token * top_k + k.
struct Experts {
  Rows x, out;
  Weight gate_up, down;
  const int32_t* experts;  // [choices]
  const float* weights;    // [choices]
  int64_t first_expert, expert_count, top_k;  // choices outside the stacks are skipped
  const int32_t* places;                      // if given, each expert's matrix; one with none is -1, and skipped
  ClampedSwiglu swiglu;
  Situ situ;
  const float* addend;                        // if given, [choices][gate, up][width]
  float* neurons;                             // if given, [choices][width], and it gets a copy of `hidden`

  int64_t matrix(int64_t expert) const { return places ? places[expert] : expert; }

  // The choices sorted by expert, so that each expert's weights are read once for all its tokens.
  struct Grouping {
    int32_t *choices, *starts, *active;  // [choices], [experts + 1], and the experts with any choice
    int64_t active_count = 0;

    int64_t after(int64_t n) const { return active[std::min(n + 1, active_count - 1)]; }
  };

  void run(Team& team) const {
    const Grouping grouping = group(team);
    const int64_t choices = grouping.starts[expert_count], width = down.inputs;
    Rows hidden{team.shared<float>(Commons::hidden, choices * width), choices, 1, width, width, 0};
    expand(team, grouping, hidden);
    if (neurons) team.evenly(choices, [&](int64_t i) { std::copy_n(hidden.at(i), width, neurons + grouping.choices[i] * width); });
    contract(team, grouping, hidden);
  }

  Grouping group(Team& team) const {
    const int64_t choices = x.tokens * top_k;
    int32_t* memory = team.shared<int32_t>(Commons::grouping, choices + 2 * expert_count + 1);
    Grouping g{memory, memory + choices, memory + choices + expert_count + 1};
    // A counting sort: each start begins at its expert's end and steps back as choices are placed.
    std::fill_n(g.starts, expert_count + 1, 0);
    auto held = [&](int64_t choice) {
      const int64_t expert = experts[choice] - first_expert;
      return uint64_t(expert) < uint64_t(expert_count) && matrix(expert) >= 0;
    };
    for (int64_t choice = 0; choice < choices; choice++)
      if (held(choice)) g.starts[experts[choice] - first_expert]++;
    for (int64_t e = 0; e < expert_count; e++)
      if (g.starts[e]) g.active[g.active_count++] = e;
    for (int64_t e = 0; e < expert_count; e++) g.starts[e + 1] += g.starts[e];
    for (int64_t choice = choices; choice--;)
      if (held(choice)) g.choices[--g.starts[experts[choice] - first_expert]] = choice;
    return g;
  }

  // A row for each of the sorted choices, for experts that each want their inputs in an order of their own.
  template <class RowOf>
  Inputs inputs_by_choice(Team& team, Commons::Slot slot, const Grouping& g, const Weight& weight, RowOf row_of) const {
    auto source_of = [&](int64_t i) { return Inputs::Source{row_of(i), matrix(experts[g.choices[i]] - first_expert)}; };
    return {team, slot, weight, g.starts[expert_count], source_of};
  }

  void expand(Team& team, const Grouping& g, const Rows& hidden) const {
    const bool by_choice = gate_up.sorts_inputs();
    auto token_row = [&](int64_t i) { return x.at(g.choices[i] / top_k); };
    const Inputs inputs = by_choice ? inputs_by_choice(team, Commons::inputs, g, gate_up, token_row)
                                    : Inputs(team, Commons::inputs, x, gate_up);
    const Slabs slabs = Slabs::small(team, gate_up, x.tokens, g.active_count);
    team.each(g.active_count * slabs.count, [&](int64_t task) {
      int64_t expert = g.active[task / slabs.count], slab = task % slabs.count, first = g.starts[expert];
      multiply(
          gate_up, slabs.along(slab, matrix(expert), matrix(g.after(task / slabs.count))), inputs, g.starts[expert + 1] - first,
          [&](int64_t i) { return inputs.row(by_choice ? first + i : g.choices[first + i] / (int32_t)top_k); },
          [&](int64_t i, int64_t strip) { return hidden.at(first + i) + strip * strip_rows / 2; },
          [&](int64_t i, int64_t strip, const Strip& sums) {
            Strip total;
            if (addend) add_to_strip(total, sums, addend + g.choices[first + i] * 2 * hidden.width, hidden.width, strip, true);
            if (swiglu.gate_up_bias) swiglu.store_gated(hidden.at(first + i), hidden.width, strip, addend ? total : sums, expert);
            else if (situ.gate_bound) situ.store_gated(hidden.at(first + i), hidden.width, strip, addend ? total : sums);
            else store_gated(hidden.at(first + i), hidden.width, strip, addend ? total : sums);
          });
    });
  }

  // A token's sum goes through its experts in their order, whatever else is in the batch.
  void contract(Team& team, const Grouping& g, const Rows& hidden) const {
    auto hidden_row = [&](int64_t i) { return hidden.at(i); };
    const Inputs inputs = down.sorts_inputs() ? inputs_by_choice(team, Commons::hidden_inputs, g, down, hidden_row)
                                              : Inputs(team, Commons::hidden_inputs, hidden, down);
    if (x.tokens == 1) contract_by_experts(team, g, inputs);
    else contract_by_columns(team, g, inputs);
  }

  // A task owns some output columns and visits all the experts, so no two threads add to one place.
  void contract_by_columns(Team& team, const Grouping& g, const Inputs& inputs) const {
    // There are few slabs, since each reads all activations again, and weights are read quickest in long runs.
    const int64_t choices = g.starts[expert_count];
    Slabs slabs(team, down, choices < 8 * g.active_count ? 2 : 4);
    team.each(slabs.count, [&](int64_t slab) {
      for (int64_t n = 0; n < g.active_count; n++) {
        int64_t expert = g.active[n], first = g.starts[expert];
        multiply(
            down, slabs.across(slab, matrix(expert), matrix(g.after(n))), inputs, g.starts[expert + 1] - first,
            [&](int64_t i) { return inputs.row(first + i); },
            [&](int64_t i, int64_t strip) { return out.at(g.choices[first + i] / (int32_t)top_k) + strip * strip_rows; },
            [&](int64_t i, int64_t strip, const Strip& sums) {
              int32_t choice = g.choices[first + i];
              float* row = out.at(choice / (int32_t)top_k);
              each_panel(strip, out.width, [&](int p, int64_t column, int64_t left) { add(row, column, left, sums[p], expert, weights[choice]); });
            });
      }
    });
  }

  // One token only waits for memory. So each thread reads whole matrices, and their products are added up afterwards.
  void contract_by_experts(Team& team, const Grouping& g, const Inputs& inputs) const {
    const int64_t choices = g.starts[expert_count], width = down.strips * strip_rows;
    // `expand` has finished with its inputs, so the products take their place.
    const Rows products{team.shared<float>(Commons::inputs, choices * width), choices, 1, width, width, 0};
    const Slabs slabs = Slabs::small(team, down, 1, g.active_count);
    team.each(g.active_count * slabs.count, [&](int64_t task) {
      const int64_t n = task / slabs.count, expert = g.active[n], first = g.starts[expert];
      auto target_of = [&](int64_t i, int64_t strip) { return products.at(first + i) + strip * strip_rows; };
      multiply(
          down, slabs.along(task % slabs.count, matrix(expert), matrix(g.after(n))), inputs, g.starts[expert + 1] - first,
          [&](int64_t i) { return inputs.row(first + i); }, target_of,
          [&](int64_t i, int64_t strip, const Strip& sums) { std::memcpy(target_of(i, strip), sums, sizeof(Strip)); });
    });
    team.evenly(ceil_div(out.width, summed_columns), [&](int64_t task) {
      const int64_t begin = task * summed_columns, end = std::min(begin + summed_columns, out.width);
      for (int64_t i = 0; i < choices; i++) {
        const int32_t choice = g.choices[i];
        for (int64_t column = begin; column < end; column += lanes)
          add(out.data, column, end - column, load(products.at(i) + column), experts[choice] - first_expert, weights[choice]);
      }
    });
  }

  static constexpr int64_t summed_columns = 1024;  // of a task

  // Adds a vector of an expert's product to a token's row, which has `left` columns from `column` on.
  INLINE void add(float* row, int64_t column, int64_t left, Floats product, int64_t expert, float weight) const {
    const Floats y = swiglu.down_bias ? product + load(swiglu.down_bias + expert * out.width + column, left) : product;
    store(row + column, fma(y, splat(weight), load(row + column, left)), left);
  }
};

}  // namespace moonlet
