// Attention's work on one block of keys.
#pragma once

#include <cmath>

#include "activations.h"
#include "cache.h"
#include "fetch_ahead.h"
#include "tiles.h"

namespace moonlet {

// One head of one token, with its softmax so far.
struct Query {
  const float* q;
  float scale;          // of its scores
  float* sums;          // of values, weighted by how far each score is below the peak
  int32_t begin, end;   // the keys that it sees
  float peak;
  Floats mass;          // of the weights, summed across lanes at the end

  void start(float* room, int64_t width) {
    std::fill_n(sums = room, width, 0.0f);
    peak = -1e30f;  // finite, so that a wholly masked block gives exp(0) and not NaN
    mass = Floats{};
  }
};

// Where a block's keys lie. Before the window and past the end the nearest page stands in, and the scores are masked.
struct BlockPages {
  int64_t head, next_head;
  int32_t first, count;  // position of its first key; keys that the cache holds
  int32_t first_page;    // its pages before this one have left the window
  int32_t pages[block_pages], next_pages[block_pages];  // the latter are those of the thread's next block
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

// From an int16 or int8 cache both products are taken in int16, two numbers in a lane, and scores are powers of two.
template <class Element> struct KeyBlock {
  static constexpr bool shorts = std::is_integral_v<Element>, usual = sizeof(Element) == 2;
  static constexpr int in_lane = shorts ? 2 : 1;
  static constexpr float score_unit = shorts ? 1.44269504f : 1;  // log2(e) turns a power of e into a power of two
  using Number = std::conditional_t<shorts, int16_t, float>;  // of a query, or of its weights
  using Vector = std::conditional_t<shorts, Ints, Floats>;

  // int16 weights are rounded to this range, so that their products with a block's values sum within 32 bits.
  static constexpr int weight_limit = 4095;
  static_assert(int64_t(block_keys) * weight_limit * value_limit<int16_t> <= INT32_MAX);

  const Element *keys[block_pages], *values[block_pages];
  const float* scales[block_pages];
  PageAddresses next_pages[block_pages];
  uint32_t page_bytes, fetched = 0;  // the latter is a `PageFetcher`'s position in the next block
  int32_t first, count, first_page;
  int64_t key_width, value_width, value_stride;

  // In floats. For int16 a constant, so that one register addresses all of a tile's queries, and odd in cache lines.
  static constexpr int64_t query_stride(int64_t width) { return shorts ? short_group_size / 2 + 16 : width; }

  // Always a copy: rows of `q` often lie a multiple of 4 KB apart, and would evict each other from the L1 cache.
  static void prepare(Query& query, const float* q, int64_t width, float scale, float* room) {
    if constexpr (!shorts) std::transform(q, q + width, room, [&](float x) { return x * scale; });
    query.scale = shorts ? round_to_shorts(q, width, (int16_t*)room) * scale * score_unit : 1;
    query.q = room;
  }

  // A latent cache's values are unpacked into `room`. Only integer keys are padded with zeros.
  KeyBlock(const Cache& cache, const BlockPages& block, float* room)
      : first(block.first), count(block.count), first_page(block.first_page), key_width(shorts ? cache.key_stride() : cache.key_width), value_width(cache.value_width), value_stride(cache.value_stride()) {
    page_bytes = cache.key_stride() * page_size * sizeof(Element);
    for (int p = 0; p < block_pages; p++) {
      Element* unpacked = (Element*)room + p * page_size * value_stride;
      keys[p] = cache.key_page<Element>(block.head, block.pages[p]);
      values[p] = cache.values ? cache.value_page<Element>(block.head, block.pages[p]) : unpacked;
      const Element* next_keys = cache.key_page<Element>(block.next_head, block.next_pages[p]);
      const Element* next_values = cache.values ? cache.value_page<Element>(block.next_head, block.next_pages[p]) : next_keys;
      next_pages[p] = {(const char*)next_keys, (const char*)next_values};
      if constexpr (shorts) {
        scales[p] = cache.scale_page(block.head, block.pages[p]);
        prefetch<2 * page_size * sizeof(float)>((const char*)cache.scale_page(block.next_head, block.next_pages[p]));
      } else if (!cache.values && p * page_size < count) {
        unpack_latent_values(cache, keys[p], unpacked);
      }
    }
  }

  // Each pass takes all queries, so that their chains of dependent steps overlap. Meanwhile a small tile fetches its
  // share of the next block, as one of the `left` queries that have yet to see this one.
  template <int Queries> void attend(Query* queries, int left) {
    constexpr int Vectors = panels_for(Queries);
    constexpr bool fetches = Queries < tile_tokens;
    using Fetcher = std::conditional_t<fetches, PageFetcher, NoFetcher>;
    const uint32_t begin = fetched, product_steps = ceil_div(page_bytes, step_bytes<Vectors>);
    if (fetches) fetched += (PageFetcher::whole_block - fetched) * Queries / left;

    alignas(64) float scores[Queries][block_keys];
    alignas(64) Number weights[Queries][block_keys];
    float decays[Queries], steps[Queries];
    Fetcher fetcher(next_pages, page_bytes, begin, fetched, 2 * product_steps + (block_pages + 3) * Queries);
    for (int key = 0; key < count; key += Vectors * lanes) score<Queries, Vectors>(queries, key, scores, fetcher);
    for (int r = 0; r < Queries; r++) {
      fetcher.step();
      decays[r] = raise_peak(queries[r], scores[r]);
      fetcher.step();
    }

    for (int r = 0; r < Queries; r++) steps[r] = weigh(queries[r], decays[r], scores[r], fetcher);
    for (int r = 0; r < Queries; r++) {
      fetcher.step();
      const float inverse = 1 / steps[r];
      UNROLL for (int key = 0; key < block_keys; key += lanes) {
        if constexpr (shorts) write(weights[r] + key, to_shorts(load(scores[r] + key), inverse));
        else write(weights[r] + key, load(scores[r] + key));
      }
    }
    int64_t d = 0;
    for (; d + Vectors * lanes <= value_width; d += Vectors * lanes) gather<Queries, Vectors>(queries, d, weights, steps, decays, fetcher);
    for (; d < value_width; d += lanes) gather<Queries, 1>(queries, d, weights, steps, decays, fetcher);
    fetcher.finish();
  }

  // A product calls its fetcher once in this many dimensions or keys. By then it has read `step_bytes` for each of the
  // block's pages, which is at most a cache line.
  template <int Vectors> static constexpr int step_length = std::clamp<int>(256 / (Vectors * lanes * sizeof(Element)), in_lane, key_padding);
  template <int Vectors> static constexpr int step_bytes = step_length<Vectors> * Vectors * lanes * sizeof(Element) / block_pages;

  static INLINE Floats power(Floats x) { return shorts ? rough_exp2(x) : exp(x); }
  static INLINE Floats floats(Vector x) { return __builtin_convertvector(x, Floats); }

  // The step of both products: some vectors of the cache, each times a lane's worth of numbers for each query.
  template <int Queries, int Vectors, class VectorAt, class NumbersAt>
  static INLINE void multiply(Vector (&sums)[Queries][Vectors], VectorAt vector_at, NumbersAt numbers_at) {
    Vector cached[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) {
      if constexpr (shorts) cached[v] = load_shorts(vector_at(v));
      else cached[v] = load(vector_at(v));
    }
    UNROLL for (int r = 0; r < Queries; r++) {
      const Vector numbers = splat(read<std::conditional_t<shorts, int32_t, float>>(numbers_at(r)));
      if constexpr (shorts) {
        add_short_dots(sums[r], cached, numbers);
      } else {
        UNROLL for (int v = 0; v < Vectors; v++) add_product(sums[r][v], cached[v], numbers);
      }
    }
    if (shorts) forget_loads();
  }

  // The scores still lack their query's scale.
  template <int Queries, int Vectors, class Fetcher> INLINE void score(const Query* queries, int key, float (*scores)[block_keys], Fetcher& fetcher) const {
    constexpr int unrolled = shorts ? key_padding : 1;  // dimensions
    const Element* columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) columns[v] = keys[(key + v * lanes) / page_size] + (key + v * lanes) % page_size * in_lane;
    Vector sums[Queries][Vectors] = {};
    const float* q = queries[0].q;  // a float's room holds a lane's numbers
    const int64_t stride = query_stride(key_width);
    for (int64_t at = 0; at < key_width * page_size; at += unrolled * page_size, q += unrolled / in_lane) {
      UNROLL for (int d = 0; d < unrolled; d += in_lane) {
        if ((shorts ? d : at / page_size) % step_length<Vectors> == 0) fetcher.step();
        multiply(sums, [&](int v) { return columns[v] + at + d * page_size; }, [&](int r) { return q + r * stride + d / in_lane; });
      }
    }
    UNROLL for (int v = 0, at = key; v < Vectors; v++, at += lanes) {
      const Floats scale = shorts ? load(scales[at / page_size] + at % page_size) : splat(1.0f);
      UNROLL for (int r = 0; r < Queries; r++) store(scores[r] + at, floats(sums[r][v]) * scale);
    }
  }

  // Returns the factor by which the query's earlier sums shrink.
  INLINE float raise_peak(Query& query, float* scores) const {
    const float before = query.peak;
    query.peak = std::max(before, masked_peak(query, first, scores) * query.scale);
    return query.peak == before ? 1 : power(splat(before - query.peak))[0];
  }

  // Turns scores into weights, times their values' scales. Returns what a weight of one is worth, once rounded.
  template <class Fetcher> INLINE float weigh(Query& query, float decay, float* scores, Fetcher& fetcher) const {
    const Floats scale = splat(query.scale), shift = splat(-query.peak);
    Floats mass = query.mass * decay, peaks = splat(1e-30f);
    UNROLL for (int key = 0; key < block_keys; key += lanes) {
      if (key % page_size == 0) fetcher.step();
      const Floats weight = power(fma(load(scores + key), scale, shift));
      const Floats scaled = shorts ? weight * load(scales[key / page_size] + page_size + key % page_size) : weight;
      store(scores + key, scaled);
      mass += weight;
      peaks = max(scaled, peaks);
    }
    query.mass = mass;
    return shorts ? max_of(peaks) / weight_limit : 1;
  }

  template <int Queries, int Vectors, class Fetcher>
  INLINE void gather(Query* queries, int64_t d, const Number (*weights)[block_keys], const float* steps, const float* decays, Fetcher& fetcher) const {
    Vector sums[Queries][Vectors] = {};
    for (int page = first_page; page * page_size < count; page++) {
      const Element* row = values[page] + in_lane * d;
      UNROLL for (int key = 0; key < page_size; key += in_lane, row += in_lane * value_stride) {
        if (!shorts && page * page_size + key >= count) break;  // the rest may hold anything, and zero times NaN is NaN
        if (key % step_length<Vectors> == 0) fetcher.step();
        multiply(sums, [&](int v) { return row + in_lane * v * lanes; }, [&](int r) { return weights[r] + page * page_size + key; });
      }
    }
    UNROLL for (int r = 0; r < Queries; r++) {
      float* total = queries[r].sums + d;
      const Floats step = splat(steps[r]), decay = splat(decays[r]);
      UNROLL for (int v = 0; v < Vectors; v++) store(total + v * lanes, fma(floats(sums[r][v]), step, load(total + v * lanes) * decay));
    }
  }
};

}  // namespace moonlet
