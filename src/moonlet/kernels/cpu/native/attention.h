// Attention over a paged cache, for prompts, decoding and encoders alike.
//
// Keys are visited in blocks with a running softmax, so no score matrix is ever built. Blocks start
// at fixed positions and a masked key adds exactly zero, so a query's result does not depend on
// how the prompt was cut into steps or on the rest of the batch.
#pragma once

#include <cmath>
#include <vector>

#include "activations.h"
#include "cache.h"
#include "tiles.h"

namespace moonlet {

constexpr int block_keys = 64, block_pages = block_keys / page_size;

// One head of one token, with its softmax so far.
struct Query {
  const float* q;
  float* sums;          // of values, weighted by exp(score - peak)
  int32_t begin, end;   // the keys that it sees
  float peak = -1e30f;  // finite, so that a wholly masked block gives exp(0) and not NaN
  Floats mass{};        // of the weights, summed across lanes at the end
};

template <class Element> struct KeyBlock {
  const Element *keys[block_pages], *values[block_pages], *next_keys[block_pages];
  int32_t first, count;  // position of its first key; keys that the cache holds
  int64_t key_width, value_width, value_stride;
  float scale;

  template <int Queries> void attend(Query* queries) const {
    alignas(64) float weights[Queries][block_keys];
    float decays[Queries];
    constexpr int Vectors = panels_for(Queries);
    for (int key = 0; key < count; key += Vectors * lanes) score<Queries, Vectors>(queries, key, weights);
    for (int r = 0; r < Queries; r++) decays[r] = soften(queries[r], weights[r]);
    int64_t d = 0;
    for (; d + Vectors * lanes <= value_width; d += Vectors * lanes) gather<Queries, Vectors>(queries, d, weights, decays);
    for (; d < value_width; d += lanes) gather<Queries, 1>(queries, d, weights, decays);
  }

  template <int Queries, int Vectors> INLINE void score(const Query* queries, int key, float (*scores)[block_keys]) const {
    const Element* columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) columns[v] = keys[(key + v * lanes) / page_size] + (key + v * lanes) % page_size;
    Floats sums[Queries][Vectors] = {};
    for (int64_t d = 0; d < key_width; d++) {
      // A small tile means decoding, which waits on memory: fetch what comes next while reading these keys.
      if constexpr (Queries < tile_tokens) {
        UNROLL for (int at = 0; at < Vectors * lanes; at += page_size) {
          __builtin_prefetch(values[(key + at) / page_size] + d * page_size);
          __builtin_prefetch(next_keys[(key + at) / page_size] + d * page_size, 0, 2);
        }
      }
      Floats k[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) k[v] = load(columns[v] + d * page_size);
      UNROLL for (int r = 0; r < Queries; r++) {
        Floats q = splat(queries[r].q[d]);
        UNROLL for (int v = 0; v < Vectors; v++) add_product(sums[r][v], k[v], q);
      }
    }
    UNROLL for (int r = 0; r < Queries; r++)
      UNROLL for (int v = 0; v < Vectors; v++) store(scores[r] + key + v * lanes, sums[r][v] * scale);
  }

  // Turns scores into weights. Returns the factor by which the query's earlier sums shrink.
  INLINE float soften(Query& query, float* scores) const {
    if (query.begin > first || query.end < first + block_keys) {
      UNROLL for (int key = 0; key < block_keys; key += lanes) {
        Ints position = lane_numbers() + (first + key);
        store(scores + key, (position >= query.begin) & (position < query.end) ? load(scores + key) : splat(-INFINITY));
      }
    }
    Floats peaks = splat(query.peak);
    UNROLL for (int key = 0; key < block_keys; key += lanes) peaks = max(load(scores + key), peaks);
    const float peak = max_of(peaks), decay = peak == query.peak ? 1 : exp(splat(query.peak - peak))[0];
    Floats mass = query.mass * decay;
    UNROLL for (int key = 0; key < block_keys; key += lanes) {
      Floats weight = exp(load(scores + key) - peak);
      store(scores + key, weight);
      mass += weight;
    }
    query.peak = peak;
    query.mass = mass;
    return decay;
  }

  // Stops at `count`: the rest of a page may hold anything, and zero times NaN is NaN.
  template <int Queries, int Vectors>
  INLINE void gather(Query* queries, int64_t d, const float (*weights)[block_keys], const float* decays) const {
    Floats sums[Queries][Vectors];
    UNROLL for (int r = 0; r < Queries; r++)
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = load(queries[r].sums + d + v * lanes) * decays[r];
    for (int page = 0; page * page_size < count; page++) {
      const Element* row = values[page] + d;
      const int64_t end = std::min(count, (page + 1) * page_size);
      for (int64_t key = page * page_size; key < end; key++, row += value_stride) {
        Floats value[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) value[v] = load(row + v * lanes);
        UNROLL for (int r = 0; r < Queries; r++) {
          Floats weight = splat(weights[r][key]);
          UNROLL for (int v = 0; v < Vectors; v++) add_product(sums[r][v], value[v], weight);
        }
      }
    }
    UNROLL for (int r = 0; r < Queries; r++)
      UNROLL for (int v = 0; v < Vectors; v++) store(queries[r].sums + d + v * lanes, sums[r][v]);
  }

  void attend(Query* queries, int size) const {
    switch (size) {
      case 1: return attend<1>(queries);
      case 2: return attend<2>(queries);
      case 3: return attend<3>(queries);
      case 4: return attend<4>(queries);
      case 5: return attend<5>(queries);
      default: return attend<tile_tokens>(queries);
    }
  }
};

struct Attention {
  Rows q, out;
  Cache cache;
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* page_table;    // [sequences, table_stride]
  const int32_t *begins, *ends;  // [tokens]: the keys that each sees; no `begins` means from the first
  int64_t sequences, table_stride;
  double scale;

  // A task is up to this many queries that share one head of one sequence's cache.
  static constexpr int64_t max_queries = 8 * tile_tokens;

  void run(Team& team) const {
    const int64_t sharing = q.heads / cache.heads;
    // Small tasks when there is little work, so that one sequence with one head still fills the team.
    const int64_t size = std::clamp<int64_t>(ceil_div(q.tokens * q.heads, team.threads), 1, max_queries);
    auto queries_of = [&](int64_t s) { return (query_starts[s + 1] - query_starts[s]) * sharing; };
    std::vector<int64_t> task_starts(sequences + 1);
    for (int64_t s = 0; s < sequences; s++) task_starts[s + 1] = task_starts[s] + cache.heads * ceil_div(queries_of(s), size);

    team.each(task_starts.back(), [&](int64_t task) {
      int64_t s = std::upper_bound(task_starts.begin(), task_starts.end(), task) - task_starts.begin() - 1;
      int64_t per_head = ceil_div(queries_of(s), size), local = task - task_starts[s];
      int64_t head = local / per_head, first = local % per_head * size, count = std::min(size, queries_of(s) - first);
      cache.type == Type::float16 ? attend<Float16>(s, head, first, count) : attend<float>(s, head, first, count);
    });
  }

  template <class Element> void attend(int64_t sequence, int64_t head, int64_t first, int count) const {
    const int64_t sharing = q.heads / cache.heads, stride = cache.value_stride();
    float* sums = private_floats((count + block_keys) * stride + count * q.width);
    float *latent_values = sums + count * stride, *copies = latent_values + block_keys * stride;
    std::fill_n(sums, count * stride, 0.0f);

    Query queries[max_queries];
    float* results[max_queries];
    int32_t begin = INT32_MAX, end = 0;
    for (int r = 0; r < count; r++) {
      int64_t token = query_starts[sequence] + (first + r) / sharing, q_head = head * sharing + (first + r) % sharing;
      // Rows of `q` often lie a multiple of 4 KB apart, and would evict each other from the L1 cache.
      std::copy_n(q.at(token, q_head), q.width, copies + r * q.width);
      queries[r] = {copies + r * q.width, sums + r * stride, begins ? begins[token] : 0, ends[token]};
      results[r] = out.at(token, q_head);
      begin = std::min(begin, queries[r].begin);
      end = std::max(end, queries[r].end);
    }

    for (int32_t key = begin / block_keys * block_keys; key < end; key += block_keys) {
      KeyBlock<Element> block = open(page_table + sequence * table_stride, head, key, end, (Element*)latent_values);
      for (int r = 0; r < count; r += tile_tokens) block.attend(queries + r, std::min(tile_tokens, count - r));
    }

    for (int r = 0; r < count; r++) {
      float inverse = 1 / sum_of(queries[r].mass);
      for (int64_t d = 0; d < out.width; d += lanes) store(results[r] + d, load(queries[r].sums + d) * inverse, out.width - d);
    }
  }

  template <class Element>
  KeyBlock<Element> open(const int32_t* pages, int64_t head, int32_t first, int32_t end, Element* latent_values) const {
    const int64_t stride = cache.value_stride(), last_page = (end - 1) / page_size;
    KeyBlock<Element> block{{}, {}, {}, first, std::min(block_keys, end - first), cache.key_width, cache.value_width, stride, (float)scale};
    for (int p = 0; p < block_pages; p++) {
      // Past the end the last page stands in. Its scores are masked.
      int64_t page = pages[std::min<int64_t>(first / page_size + p, last_page)];
      block.keys[p] = cache.key_page<Element>(head, page);
      block.next_keys[p] = cache.key_page<Element>(head, pages[std::min<int64_t>(first / page_size + block_pages + p, last_page)]);
      if (cache.values) {
        block.values[p] = cache.value_page<Element>(head, page);
      } else {
        if (p * page_size < block.count) unpack_latent_values(cache, block.keys[p], latent_values + p * page_size * stride);
        block.values[p] = latent_values + p * page_size * stride;
      }
    }
    return block;
  }
};

}  // namespace moonlet
