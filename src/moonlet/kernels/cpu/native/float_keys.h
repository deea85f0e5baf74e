// Attention's work on one block of keys from a float32 or float16 cache.
#pragma once

#include <cmath>

#include "activations.h"
#include "cache.h"
#include "tiles.h"

namespace moonlet {

constexpr int block_keys = 64, block_pages = block_keys / page_size;

// One head of one token, with its softmax so far.
struct Query {
  const float* q;
  float scale;          // of its scores
  float* sums;          // of values, weighted by exp(score - peak)
  int32_t begin, end;   // the keys that it sees
  float peak = -1e30f;  // finite, so that a wholly masked block gives exp(0) and not NaN
  Floats mass{};        // of the weights, summed across lanes at the end
};

// Where a block's keys lie. Past the end of the sequence its last page stands in, and the scores are masked.
struct BlockPages {
  int64_t head, next_head;
  int32_t first, count;  // position of its first key; keys that the cache holds
  int32_t pages[block_pages], next_pages[block_pages];
};

// Masks the scores of keys that the query does not see, and returns the highest.
INLINE float masked_peak(const Query& query, int32_t first, float* scores) {
  if (query.begin > first || query.end < first + block_keys) {
    UNROLL for (int key = 0; key < block_keys; key += lanes) {
      Ints position = lane_numbers() + (first + key);
      store(scores + key, (position >= query.begin) & (position < query.end) ? load(scores + key) : splat(-INFINITY));
    }
  }
  Floats peaks = load(scores);
  UNROLL for (int key = lanes; key < block_keys; key += lanes) peaks = max(load(scores + key), peaks);
  return max_of(peaks);
}

template <class Element> struct FloatKeys {
  const Element *keys[block_pages], *values[block_pages], *next_keys[block_pages];
  int32_t first, count;
  int64_t key_width, value_width, value_stride;

  static int64_t query_stride(int64_t width) { return width; }

  static void prepare(Query& query, const float* q, int64_t width, float scale, float* room) {
    // Rows of `q` often lie a multiple of 4 KB apart, and would evict each other from the L1 cache.
    std::copy_n(q, width, room);
    query.q = room;
    query.scale = scale;
  }

  // A latent cache's values are unpacked into `room`.
  FloatKeys(const Cache& cache, const BlockPages& block, float* room)
      : first(block.first), count(block.count), key_width(cache.key_width), value_width(cache.value_width), value_stride(cache.value_stride()) {
    for (int p = 0; p < block_pages; p++) {
      Element* unpacked = (Element*)room + p * page_size * value_stride;
      keys[p] = cache.key_page<Element>(block.head, block.pages[p]);
      next_keys[p] = cache.key_page<Element>(block.next_head, block.next_pages[p]);
      values[p] = cache.values ? cache.value_page<Element>(block.head, block.pages[p]) : unpacked;
      if (!cache.values && p * page_size < count) unpack_latent_values(cache, keys[p], unpacked);
    }
  }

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
      UNROLL for (int v = 0; v < Vectors; v++) store(scores[r] + key + v * lanes, sums[r][v] * queries[r].scale);
  }

  // Turns scores into weights. Returns the factor by which the query's earlier sums shrink.
  INLINE float soften(Query& query, float* scores) const {
    const float peak = std::max(query.peak, masked_peak(query, first, scores));
    const float decay = peak == query.peak ? 1 : exp(splat(query.peak - peak))[0];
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
};

}  // namespace moonlet
