// Attention's work on one block of keys from an int16 cache. Both products are summed in integers.
#pragma once

#include "float_keys.h"

namespace moonlet {

struct ShortKeys {
  // A block's weights are rounded to this range, so that their products with its values sum within 32 bits.
  static constexpr int weight_limit = 4095;
  static_assert(int64_t(block_keys) * weight_limit * value_limit <= INT32_MAX);

  const int16_t *keys[block_pages], *values[block_pages], *next_keys[block_pages], *next_values[block_pages];
  const float* scales[block_pages];
  int32_t first, count;
  int64_t key_page_size, value_width, value_stride;

  // In floats. A constant, so that one register addresses all of a tile's queries, and odd in cache lines.
  static constexpr int64_t query_stride(int64_t) { return short_group_size / 2 + 16; }

  // Scores are kept as powers of two.
  static void prepare(Query& query, const float* q, int64_t width, float scale, float* room) {
    query.scale = round_to_shorts(q, width, (int16_t*)room) * scale * 1.44269504f;
    query.q = room;
  }

  ShortKeys(const Cache& cache, const BlockPages& block, float*)
      : first(block.first), count(block.count), key_page_size(cache.key_stride() * page_size), value_width(cache.value_width), value_stride(cache.value_stride()) {
    for (int p = 0; p < block_pages; p++) {
      keys[p] = cache.key_page<int16_t>(block.head, block.pages[p]);
      next_keys[p] = cache.key_page<int16_t>(block.next_head, block.next_pages[p]);
      next_values[p] = cache.value_page<int16_t>(block.next_head, block.next_pages[p]);
      values[p] = cache.value_page<int16_t>(block.head, block.pages[p]);
      scales[p] = cache.scale_page(block.head, block.pages[p]);
      prefetch<2 * page_size * sizeof(float)>((const char*)cache.scale_page(block.next_head, block.next_pages[p]));
    }
  }

  // Each stage takes all queries, so that their chains of dependent steps overlap.
  template <int Queries> void attend(Query* queries) const {
    alignas(64) float scores[Queries][block_keys];
    alignas(64) int16_t weights[Queries][block_keys];
    float decays[Queries], steps[Queries];
    constexpr int Vectors = panels_for(Queries);
    for (int key = 0; key < count; key += Vectors * lanes) score<Queries, Vectors>(queries, key, scores);
    for (int r = 0; r < Queries; r++) decays[r] = raise_peak(queries[r], scores[r]);
    for (int r = 0; r < Queries; r++) steps[r] = weigh(queries[r], decays[r], scores[r]) / weight_limit;
    for (int r = 0; r < Queries; r++) {
      const float inverse = 1 / steps[r];
      UNROLL for (int key = 0; key < block_keys; key += lanes) write(weights[r] + key, to_shorts(load(scores[r] + key), inverse));
    }
    int64_t d = 0;
    for (; d + Vectors * lanes <= value_width; d += Vectors * lanes) gather<Queries, Vectors>(queries, d, weights, steps, decays);
    for (; d < value_width; d += lanes) gather<Queries, 1>(queries, d, weights, steps, decays);
  }

  INLINE Floats key_scales(int key) const { return load(scales[key / page_size] + key % page_size); }
  INLINE Floats value_scales(int key) const { return load(scales[key / page_size] + page_size + key % page_size); }

  // The scores still lack their query's scale.
  template <int Queries, int Vectors> INLINE void score(const Query* queries, int key, float (*scores)[block_keys]) const {
    constexpr int steps = key_padding / 2;
    const int16_t* columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) columns[v] = keys[(key + v * lanes) / page_size] + (key + v * lanes) % page_size * 2;
    Ints dots[Queries][Vectors] = {};
    const float* q = queries[0].q;  // a float's room holds a pair
    for (int64_t at = 0; at < key_page_size; at += steps * 2 * page_size, q += steps) {
      UNROLL for (int step = 0; step < steps; step++) {
        // A small tile means decoding, which waits on memory: fetch the next block while reading this one.
        if constexpr (Queries < tile_tokens) {
          UNROLL for (int k = 0; k < Vectors * lanes; k += page_size)
            prefetch<64>((const char*)(next_keys[(key + k) / page_size] + at + step * 2 * page_size));
        }
        Ints k[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) k[v] = read<Ints>(columns[v] + at + step * 2 * page_size);
        UNROLL for (int r = 0; r < Queries; r++) {
          Ints pair = splat(read<int32_t>(q + r * query_stride(0) + step));
          UNROLL for (int v = 0; v < Vectors; v++) add_short_dots(dots[r][v], k[v], pair);
        }
        forget_loads();
      }
    }
    UNROLL for (int v = 0; v < Vectors; v++) {
      const Floats scale = key_scales(key + v * lanes);
      UNROLL for (int r = 0; r < Queries; r++) store(scores[r] + key + v * lanes, to_floats(dots[r][v]) * scale);
    }
  }

  // Returns the factor by which the query's earlier sums shrink.
  INLINE float raise_peak(Query& query, float* scores) const {
    const float before = query.peak;
    query.peak = std::max(before, masked_peak(query, first, scores) * query.scale);
    return query.peak == before ? 1 : rough_exp2(splat(before - query.peak))[0];
  }

  // Turns scores into weights times their values' scales, and returns the largest.
  INLINE float weigh(Query& query, float decay, float* scores) const {
    const Floats scale = splat(query.scale), shift = splat(-query.peak);
    Floats mass = query.mass * decay, peaks = splat(1e-30f);
    UNROLL for (int key = 0; key < block_keys; key += lanes) {
      const Floats weight = rough_exp2(fma(load(scores + key), scale, shift)), scaled = weight * value_scales(key);
      store(scores + key, scaled);
      mass += weight;
      peaks = max(scaled, peaks);
    }
    query.mass = mass;
    return max_of(peaks);
  }

  template <int Queries, int Vectors>
  INLINE void gather(Query* queries, int64_t d, const int16_t (*weights)[block_keys], const float* steps, const float* decays) const {
    Ints dots[Queries][Vectors] = {};
    for (int page = 0; page * page_size < count; page++) {
      const int16_t* row = values[page] + 2 * d;
      UNROLL for (int key = 0; key < page_size; key += 2, row += 2 * value_stride) {
        if constexpr (Queries < tile_tokens) prefetch<Vectors * sizeof(Ints)>((const char*)(next_values[page] + (row - values[page])));
        Ints value[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) value[v] = read<Ints>(row + 2 * v * lanes);
        UNROLL for (int r = 0; r < Queries; r++) {
          Ints weight = splat(read<int32_t>(weights[r] + page * page_size + key));
          UNROLL for (int v = 0; v < Vectors; v++) add_short_dots(dots[r][v], value[v], weight);
        }
        forget_loads();
      }
    }
    UNROLL for (int r = 0; r < Queries; r++) {
      float* sums = queries[r].sums + d;
      const Floats step = splat(steps[r]), decay = splat(decays[r]);
      UNROLL for (int v = 0; v < Vectors; v++) store(sums + v * lanes, fma(to_floats(dots[r][v]), step, load(sums + v * lanes) * decay));
    }
  }
};

}  // namespace moonlet
