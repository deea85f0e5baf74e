// The ops of a recurrent layer: a causal convolution, the gated delta rule, and the gate on its output.
//
// Prompts and decoding run the same arithmetic, token by token, so no cut between steps changes a bit. The chunked
// form of the delta rule would save less than a quarter of the products, and its rounding depends on where chunks start.
#pragma once

#include <cmath>

#include "activations.h"
#include "rowwise.h"
#include "weight.h"

namespace moonlet {

// `StateBatch` in state_batch.py.
struct StateBatch {
  const int32_t *query_starts, *slots, *num_kept;
  int64_t sequences;

  int64_t length(int64_t sequence) const { return query_starts[sequence + 1] - query_starts[sequence]; }
};

// SiLU of a convolution over time, in which each channel has a filter of its own.
struct CausalConv {
  Rows x, out;
  const float* weight;  // [taps, channels], the oldest token's tap first
  int64_t taps;
  float* history;  // [slots, taps - 1, channels]: the inputs before a sequence's first row
  StateBatch batch;

  static constexpr int64_t task_channels = 512, max_taps = 16;

  void run(Team& team) const {
    const int64_t parts = ceil_div(x.width, task_channels);
    team.each(batch.sequences * parts, [&](int64_t task) {
      const int64_t first = task % parts * task_channels;
      convolve(task / parts, first, std::min(task_channels, x.width - first));
    });
  }

  void convolve(int64_t sequence, int64_t first, int64_t width) const {
    const int64_t start = batch.query_starts[sequence], length = batch.length(sequence);
    if (!length) return;
    float* past = history + batch.slots[sequence] * (taps - 1) * x.width + first;
    auto input = [&](int64_t token) { return token < 0 ? past + (token + taps - 1) * x.width : x.at(start + token) + first; };

    for (int64_t token = 0; token < length; token++) {
      const float* inputs[max_taps];
      for (int64_t tap = 0; tap < taps; tap++) inputs[tap] = input(token + tap - (taps - 1));
      const float* next = input(std::min(token + 1, length - 1));
      float* row = out.at(start + token) + first;
      // The SiLU has a loop of its own, in which the long chains of several vectors overlap.
      for (int64_t i = 0; i < width; i += lanes) {
        prefetch<1>((const char*)(next + i));
        Floats sum{};
        for (int64_t tap = 0; tap < taps; tap++) sum = fma(load(inputs[tap] + i, width - i), load(weight + tap * x.width + first + i, width - i), sum);
        store(row + i, sum, width - i);
      }
      for (int64_t i = 0; i < width; i += lanes) store(row + i, silu(load(row + i, width - i)), width - i);
    }

    // The history moves towards its own start, so no row is overwritten before it is read.
    if (const int64_t kept = batch.num_kept[sequence])
      for (int64_t row = 0; row < taps - 1; row++) std::copy_n(input(kept + row - (taps - 1)), width, past + row * x.width);
  }
};

// log(1 + e^x). With y = e^-|x|, log(1 + y) is 2 atanh(z) for z = y / (2 + y) <= 1/3, whose series to z^13 is within 2e-8.
INLINE Floats softplus(Floats x) {
  const Floats y = exp(-abs(x)), z = y / (2.0f + y);
  Floats series = splat(2.0f / 13);
  UNROLL for (float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, z * z, splat(term));
  return fma(series, z, max(Floats{}, x));
}

// For each token and value head, with a state S of [key width, value width]:
//
//   S = decay * S;  S += k (beta * (v - S^T k))^T;  out = S^T q
//
// The columns of S never mix. So a block of them, which fits the L1 cache, goes through a run of tokens on its own.
// One sweep over the block applies a token, reads its output, and forms the next token's S^T k.
struct DeltaRule {
  Rows q, k, v, a, b, out;  // `a` has one number for each value head, or one for each of its key dimensions
  const float *a_log, *dt_bias;
  double lower_bound;  // of the decay's logarithm; 0 selects the unbounded form
  float* states;       // [slots, value heads, key width, value width]
  StateBatch batch;

  // A sweep keeps three vectors for each vector of columns, and needs four or more independent sums to fill the ports.
  static constexpr int block_vectors = lanes == 16 ? 2 : 4, block_columns = block_vectors * lanes;
  static constexpr int64_t run_tokens = 32;
  // A smaller decay counts as 0. It would leave nothing that a float32 sum can show, and subnormal numbers are slow.
  static constexpr float least_log_decay = -40;

  using Columns = Floats[block_vectors];

  // What a sweep needs of a token. Each array has the key width.
  struct Token {
    float *query, *key, *decay, *decayed_key;
    float beta;
  };

  struct TokenRun {
    int64_t first_row, count, head;
    Token tokens[run_tokens];
  };

  // In the state a block's rows are a power of two apart, and would compete for a few sets of the L1 cache. So each
  // thread works on copies of its own, whose rows are adjacent.
  struct StateBlock {
    float* data;
    int64_t stride;
  };

  void run(Team& team) const {
    const int64_t blocks = ceil_div(v.width, block_columns);
    // Tasks that split a head each prepare its tokens, so heads are split only where threads would be idle.
    const int64_t parts = std::min(blocks, ceil_div(team.threads, v.heads));
    team.each(batch.sequences * v.heads * parts, [&](int64_t task) {
      const int64_t part = task % parts;
      advance(task / parts / v.heads, task / parts % v.heads, blocks * part / parts, blocks * (part + 1) / parts);
    });
  }

  void advance(int64_t sequence, int64_t head, int64_t first_block, int64_t end_block) const {
    const int64_t start = batch.query_starts[sequence], length = batch.length(sequence), kept = batch.num_kept[sequence];
    if (!length) return;
    const int64_t padded = round_up(k.width, lanes), block_size = k.width * block_columns;
    float* memory = private_floats((end_block - first_block) * block_size + run_tokens * 4 * padded);
    float* vectors = memory + (end_block - first_block) * block_size;
    float* state = states + (batch.slots[sequence] * v.heads + head) * k.width * v.width;
    const float* next_state = head + 1 < v.heads ? state + k.width * v.width : state;

    TokenRun run;
    run.head = head;
    for (int64_t done = 0; done < length; done += run.count) {
      run.first_row = start + done;
      run.count = std::min(run_tokens, (done < kept ? kept : length) - done);
      for (int64_t t = 0; t < run.count; t++) run.tokens[t] = prepare(run.first_row + t, head, vectors + t * 4 * padded, padded);
      const bool loads = done == 0 || done == kept, stores = done + run.count == kept;
      for (int64_t index = first_block; index < end_block; index++) {
        const int64_t column = index * block_columns;
        const StateBlock stored{state + column, v.width};
        // A decoded token's blocks can all take the same place, which then stays in the L1 cache.
        const StateBlock own{memory + (loads && stores ? 0 : (index - first_block) * block_size), block_columns};
        const bool is_whole = column + block_columns <= v.width;
        if (loads && !is_whole) copy_to_padded(state, column, own.data);
        sweep(run, column, loads && is_whole ? stored : own, own.data, stores && is_whole ? stored : own, next_state + index * block_size);
        if (stores && !is_whole) copy_from_padded(own.data, column, state);
      }
    }
  }

  Token prepare(int64_t row, int64_t head, float* memory, int64_t padded) const {
    const Token token{memory, memory + padded, memory + 2 * padded, memory + 3 * padded, sigmoid(splat(b.at(row)[head]))[0]};
    const int64_t key_head = head / (v.heads / k.heads), width = k.width;
    const float *query = q.at(row, key_head), *key = k.at(row, key_head);
    const float query_factor = inverse_length(query) / std::sqrt((float)width), key_factor = inverse_length(key);
    const float rate = exp(splat(a_log[head]))[0];
    const float *inputs = a.at(row, head), *biases = dt_bias + head * a.width;
    Floats decay = a.width == 1 ? decay_of(splat(*inputs + *biases), rate) : Floats{};
    for (int64_t i = 0; i < width; i += lanes) {
      if (a.width > 1) decay = decay_of(load(inputs + i, width - i) + load(biases + i, width - i), rate);
      const Floats unit_key = load(key + i, width - i) * key_factor;
      store(token.query + i, load(query + i, width - i) * query_factor);
      store(token.key + i, unit_key);
      store(token.decay + i, decay);
      store(token.decayed_key + i, unit_key * decay);
    }
    return token;
  }

  float inverse_length(const float* x) const {
    Floats squares{};
    for (int64_t i = 0; i < k.width; i += lanes) squares = fma(load(x + i, k.width - i), load(x + i, k.width - i), squares);
    return 1 / std::sqrt(sum_of(squares) + 1e-6f);
  }

  INLINE Floats decay_of(Floats x, float rate) const {
    const Floats logarithm = lower_bound ? (float)lower_bound * sigmoid(rate * x) : -rate * softplus(x);
    return logarithm < least_log_decay ? Floats{} : exp(logarithm);
  }

  INLINE void load_columns(const float* row, int64_t column, Columns& to) const {
    UNROLL for (int j = 0; j < block_vectors; j++) to[j] = load(row + column + j * lanes, std::max<int64_t>(0, v.width - column - j * lanes));
  }

  INLINE void store_columns(float* row, int64_t column, const Columns& from) const {
    UNROLL for (int j = 0; j < block_vectors; j++) store(row + column + j * lanes, from[j], std::max<int64_t>(0, v.width - column - j * lanes));
  }

  // Copies the columns from `column` on, with zeros for those past the end of a row.
  void copy_to_padded(const float* state, int64_t column, float* block) const {
    for (int64_t i = 0; i < k.width; i++) load_columns(state + i * v.width, column, *(Columns*)(block + i * block_columns));
  }

  void copy_from_padded(const float* block, int64_t column, float* state) const {
    for (int64_t i = 0; i < k.width; i++) store_columns(state + i * v.width, column, *(const Columns*)(block + i * block_columns));
  }

  // Takes a block through a run of tokens. It is read `from` one place and left at another, and lies at `own` in between.
  // Decoding waits for memory, so the first two passes each fetch half a block's worth at `coming`.
  __attribute__((noinline)) void sweep(const TokenRun& run, int64_t column, StateBlock from, float* own, StateBlock to, const float* coming) const {
    const int64_t rows = k.width;
    constexpr int fetched = block_columns / 2;
    Columns recalled = {};  // (decay * S)^T k
    const float* first_key = run.tokens[0].decayed_key;
    for (int64_t i = 0; i < rows; i++, coming += fetched) {
      prefetch<1>((const char*)coming);
      UNROLL for (int j = 0; j < block_vectors; j++) {
        const Floats stored = load(from.data + i * from.stride + j * lanes);
        store(own + i * block_columns + j * lanes, stored);
        add_product(recalled[j], stored, splat(first_key[i]));
      }
    }

    for (int64_t t = 0; t < run.count; t++) {
      const Token token = run.tokens[t];
      const bool is_last = t + 1 == run.count;
      const float* next_key = run.tokens[is_last ? t : t + 1].decayed_key;
      const StateBlock target = is_last ? to : StateBlock{own, block_columns};
      Columns change, output = {};
      load_columns(v.at(run.first_row + t, run.head), column, change);
      UNROLL for (int j = 0; j < block_vectors; j++) {
        change[j] = (change[j] - recalled[j]) * token.beta;
        recalled[j] = Floats{};
      }
      auto apply = [&](int64_t i) {
        Columns row;
        const Floats decay = splat(token.decay[i]), key = splat(token.key[i]);
        UNROLL for (int j = 0; j < block_vectors; j++) {
          row[j] = fma(change[j], key, load(own + i * block_columns + j * lanes) * decay);
          store(target.data + i * target.stride + j * lanes, row[j]);
        }
        const Floats query = splat(token.query[i]), next = splat(next_key[i]);
        UNROLL for (int j = 0; j < block_vectors; j++) {
          add_product(output[j], row[j], query);
          add_product(recalled[j], row[j], next);
        }
      };
      if (t == 0) {
        for (int64_t i = 0; i < rows; i++) prefetch<1>((const char*)(coming + i * fetched)), apply(i);
      } else {
        for (int64_t i = 0; i < rows; i++) apply(i);
      }
      store_columns(out.at(run.first_row + t, run.head), column, output);
    }
  }
};

// Each head, after an RMS norm if there is a gain, times the SiLU or the sigmoid of its gate.
struct Gate {
  Rows x, gates, out;
  const float* gain;
  double eps;
  int64_t use_sigmoid;

  void run(Team& team) const {
    team.evenly(x.tokens * x.heads, [&](int64_t task) {
      const int64_t token = task / x.heads, head = task % x.heads, width = x.width;
      const float *from = x.at(token, head), *gate = gates.at(token, head);
      float* to = out.at(token, head);
      if (gain) {
        normalize(from, to, width, gain, nullptr, eps);
        from = to;
      }
      for (int64_t i = 0; i < width; i += lanes) {
        const Floats z = load(gate + i, width - i);
        store(to + i, load(from + i, width - i) * (use_sigmoid ? sigmoid(z) : silu(z)), width - i);
      }
    });
  }
};

}  // namespace moonlet
