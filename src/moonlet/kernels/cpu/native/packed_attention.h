// Attention in both directions within each sequence of a packed batch, for text encoders.
//
// Their sequences are short and their heads narrow, so filling a paged cache would cost as much as attending. Here each
// lane of a vector works on its own query. Keys and values are then read as they lie, one number at a time, and the
// softmax needs no sum across lanes. A query's result depends on nothing but its own sequence.
#pragma once

#include <vector>

#include "activations.h"
#include "team.h"
#include "weight.h"

namespace moonlet {

// Transposes a square of `lanes` vectors, by exchanging blocks of half the size at each step.
template <int Distance = lanes / 2> INLINE void transpose_square(Floats (&x)[lanes]) {
  constexpr auto order = std::make_integer_sequence<int, lanes>();
  const Ints is_upper = lane_numbers() & Distance;
  UNROLL for (int i = 0; i < lanes; i++) {
    if (i & Distance) continue;
    const Floats a = x[i];
    const Floats b = x[i + Distance];
    x[i] = is_upper ? swap_lanes<Distance>(b, order) : a;
    x[i + Distance] = is_upper ? b : swap_lanes<Distance>(a, order);
  }
  if constexpr (Distance > 1) transpose_square<Distance / 2>(x);
}

struct PackedAttention {
  Rows q, k, v, out;
  const int32_t* starts;  // [sequences + 1]
  int64_t sequences;
  double scale;

  // A tile has eight sums, which is what two FMA units with a latency of 4 need.
  static constexpr int tile_sums = 8;
  // A task copies its sequence's keys and values, which this many queries pay for many times over.
  static constexpr int64_t task_queries = 256;

  void run(Team& team) const {
    struct Queries {
      int64_t sequence, first;
    };
    std::vector<Queries> pieces;
    for (int64_t s = 0; s < sequences; s++)
      for (int64_t first = starts[s]; first < starts[s + 1]; first += task_queries) pieces.push_back({s, first});
    team.each(pieces.size() * q.heads, [&](int64_t task) {
      const Queries& piece = pieces[task / q.heads];
      attend(piece.sequence, task % q.heads, piece.first);
    });
  }

 private:
  // One head of one sequence, in a thread's own memory. Rows are padded with zeros to `width`, and keys to whole tiles.
  struct Workspace {
    int64_t length, padded_length, width;
    float *keys, *values;  // [padded_length][width]
    Floats* columns;       // [width][vectors]: the queries, and later their results
    Floats* scores;        // [padded_length][vectors]
  };

  void attend(int64_t sequence, int64_t head, int64_t first) const {
    const int64_t begin = starts[sequence];
    const int64_t end = starts[sequence + 1];
    const Workspace space = workspace(end - begin);
    for (int64_t key = 0; key < space.length; key++) {
      for (int64_t d = 0; d < space.width; d += lanes) {
        const int64_t left = std::max<int64_t>(0, q.width - d);
        store(space.keys + key * space.width + d, load(k.at(begin + key, head) + d, left));
        store(space.values + key * space.width + d, load(v.at(begin + key, head) + d, left));
      }
    }
    std::fill(space.keys + space.length * space.width, space.keys + space.padded_length * space.width, 0.0f);

    const int64_t stop = std::min(end, first + task_queries);
    for (int64_t query = first; query < stop; query += 2 * lanes) {
      if (head + 1 < q.heads) fetch(head + 1, query, std::min(stop, query + 2 * lanes));
      if (stop - query > lanes) attend<2>(space, head, query, stop);
      else attend<1>(space, head, query, stop);
    }
  }

  // A head's rows are short and far apart, so the processor does not foresee them. A thread's next task is the next head.
  INLINE void fetch(int64_t head, int64_t first, int64_t stop) const {
    for (int64_t token = first; token < stop; token++)
      for (const Rows* rows : {&q, &k, &v, &out}) prefetch((const char*)rows->at(token, head), q.width * sizeof(float));
  }

  Workspace workspace(int64_t length) const {
    const int64_t width = round_up(q.width, std::max(lanes, tile_sums));
    const int64_t padded_length = round_up(length, tile_sums);
    float* keys = private_floats(2 * padded_length * width + 2 * lanes * (width + padded_length));
    float* values = keys + padded_length * width;
    Floats* columns = (Floats*)(values + padded_length * width);
    return {length, padded_length, width, keys, values, columns, columns + 2 * width};
  }

  // Takes `Vectors * lanes` queries from `first` on. Lanes past `stop` repeat the last query, and are not written.
  template <int Vectors> void attend(const Workspace& space, int64_t head, int64_t first, int64_t stop) const {
    constexpr int rows = tile_sums / Vectors;
    Floats square[lanes];
    for (int vector = 0; vector < Vectors; vector++) {
      for (int64_t d = 0; d < q.width; d += lanes) {
        UNROLL for (int i = 0; i < lanes; i++) square[i] = load(q.at(std::min(first + vector * lanes + i, stop - 1), head) + d, q.width - d);
        transpose_square(square);
        UNROLL for (int i = 0; i < lanes; i++) space.columns[(d + i) * Vectors + vector] = square[i] * (float)scale;
      }
    }

    for (int64_t key = 0; key < space.length; key += rows)
      multiply<Vectors>(space.keys + key * space.width, space.width, 1, space.columns, q.width, space.scores + key * Vectors);
    Floats inverse_sums[Vectors];
    exponentiate(space.scores, space.length, inverse_sums);
    for (int64_t d = 0; d < q.width; d += rows)
      multiply<Vectors>(space.values + d, 1, space.width, space.scores, space.length, space.columns + d * Vectors);

    for (int vector = 0; vector < Vectors; vector++) {
      for (int64_t d = 0; d < q.width; d += lanes) {
        UNROLL for (int i = 0; i < lanes; i++) square[i] = space.columns[(d + i) * Vectors + vector] * inverse_sums[vector];
        transpose_square(square);
        UNROLL for (int i = 0; i < lanes; i++)
          if (first + vector * lanes + i < stop) store(out.at(first + vector * lanes + i, head) + d, square[i], q.width - d);
      }
    }
  }

  // One tile of both products: result[row] is the sum over i of numbers[row * row_stride + i * stride] * vectors[i].
  template <int Vectors>
  static INLINE void multiply(const float* numbers, int64_t row_stride, int64_t stride, const Floats* vectors, int64_t count, Floats* result) {
    constexpr int rows = tile_sums / Vectors;
    Floats sums[rows][Vectors] = {};
    for (int64_t i = 0; i < count; i++, numbers += stride, vectors += Vectors) {
      UNROLL for (int row = 0; row < rows; row++) {
        const Floats number = splat(numbers[row * row_stride]);
        UNROLL for (int vector = 0; vector < Vectors; vector++) add_product(sums[row][vector], vectors[vector], number);
      }
    }
    UNROLL for (int row = 0; row < rows; row++)
      UNROLL for (int vector = 0; vector < Vectors; vector++) result[row * Vectors + vector] = sums[row][vector];
  }

  // Turns scores into the numerators of their softmax, in place.
  template <int Vectors> static INLINE void exponentiate(Floats* scores, int64_t length, Floats (&inverse_sums)[Vectors]) {
    Floats peaks[Vectors];
    Floats sums[Vectors] = {};
    UNROLL for (int vector = 0; vector < Vectors; vector++) peaks[vector] = scores[vector];
    for (int64_t key = 1; key < length; key++)
      UNROLL for (int vector = 0; vector < Vectors; vector++) peaks[vector] = max(peaks[vector], scores[key * Vectors + vector]);
    for (int64_t key = 0; key < length; key++) {
      UNROLL for (int vector = 0; vector < Vectors; vector++) {
        Floats& score = scores[key * Vectors + vector];
        score = exp(score - peaks[vector]);
        sums[vector] += score;
      }
    }
    UNROLL for (int vector = 0; vector < Vectors; vector++) inverse_sums[vector] = 1.0f / sums[vector];
  }
};

}  // namespace moonlet
