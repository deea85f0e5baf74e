// One layer's paged cache.
//
//   keys    [head][page][key_stride][16 tokens]    a vector holds one dimension of several tokens
//   values  [head][page][16 tokens][value_stride]  a vector holds several dimensions of one token
//
// Both of attention's products are then a broadcast times a vector, with no horizontal sum.
// A latent cache has no `values`: they are the first `value_width` dimensions of the keys.
//
// A cache of int16 or int8 is never latent. Its products take two numbers in a lane, and each token has two scales:
//
//   keys    [head][page][key_stride / 2][16 tokens][2 dimensions]
//   values  [head][page][8][value_stride][2 tokens]
//   scales  [head][page][key, value][16 tokens]
#pragma once

#include "blocks.h"
#include "rowwise.h"
#include "weight.h"

namespace moonlet {

constexpr int page_size = 16, key_padding = 8;
constexpr int block_keys = 64, block_pages = block_keys / page_size;  // attention takes so many at a time
template <class Integer> constexpr int value_limit = sizeof(Integer) == 1 ? 127 : 8191;  // what a token's largest is scaled to

struct Cache {
  void *keys, *values;
  float* scales;  // those of values are always finite, so that a masked one adds zero
  Type type;      // float32, float16, e4m3, int16 or int8
  int64_t heads, pages, key_width, value_width;

  int64_t key_stride() const { return round_up(key_width, key_padding); }
  int64_t value_stride() const { return round_up(value_width, 16); }

  template <class Element> Element* key_page(int64_t head, int64_t page) const {
    return (Element*)keys + (head * pages + page) * key_stride() * page_size;
  }

  template <class Element> Element* value_page(int64_t head, int64_t page) const {
    return (Element*)values + (head * pages + page) * page_size * value_stride();
  }

  float* scale_page(int64_t head, int64_t page) const { return scales + (head * pages + page) * 2 * page_size; }
};

// Normalizes and rotates queries and keys in place, and caches keys and values. Rows that are absent have no heads.
struct Store {
  Cache cache;
  Rows queries, keys, values, cos_sin;
  const int32_t* slots;  // [tokens]: page * page_size + place in the page
  const float *query_gain, *key_gain;
  int64_t normed;
  double eps;
  int64_t adjacent;
  int64_t first_rotated;  // where in a head the values that `cos_sin` covers start

  void run(Team& team) const {
    const int64_t sharing = queries.heads / cache.heads;
    team.evenly(cache.heads * keys.tokens, [&](int64_t task) {
      int64_t token = task / cache.heads, head = task % cache.heads;
      fetch_rows(token, head, sharing);
      if (keys.tokens <= decoded_tokens) fetch_page(slots[token], head);
      for (int64_t i = 0; i < sharing; i++) prepare(queries.at(token, head * sharing + i), query_gain, token);
      prepare(keys.at(token, head), key_gain, token);
      if (cache.type == Type::int16) put_integers<int16_t>(token, head);
      else if (cache.type == Type::int8) put_integers<int8_t>(token, head);
      else if (cache.type == Type::e4m3) put<E4M3>(token, head);
      else cache.type == Type::float16 ? put<Float16>(token, head) : put<float>(token, head);
    });
  }

  // Another core may have made them.
  void fetch_rows(int64_t token, int64_t head, int64_t sharing) const {
    for (int64_t i = 0; i < sharing; i++) prefetch_for_writing(queries.at(token, head * sharing + i), queries.width * sizeof(float));
    prefetch_for_writing(keys.at(token, head), keys.width * sizeof(float));
    prefetch((const char*)values.at(token, head), values.width * sizeof(float));
  }

  // A decoded token writes a little to many lines that are not in the processor's caches, and writes do not overlap their waits.
  static constexpr int decoded_tokens = 256;

  void fetch_page(int64_t slot, int64_t head) const {
    const int64_t size = cache.type == Type::float32 ? 4 : cache.type == Type::int8 || cache.type == Type::e4m3 ? 1 : 2;
    const int64_t page = head * cache.pages + slot / page_size, key_bytes = cache.key_stride() * page_size * size, row_bytes = cache.value_stride() * size;
    if (cache.values) prefetch((const char*)cache.values + (page * page_size + slot % page_size / 2 * 2) * row_bytes, 2 * row_bytes);
    if (cache.scales) prefetch<2 * page_size * sizeof(float)>((const char*)cache.scale_page(head, slot / page_size));
    // These are loads, since most of so many prefetches would be dropped.
    for (int64_t at = 0; at < key_bytes; at += 64) (void)((const volatile char*)cache.keys)[page * key_bytes + at];
  }

  void prepare(float* row, const float* gain, int64_t token) const {
    if (gain) normalize(row, row, normed, gain, nullptr, eps);
    if (cos_sin.data) rotate(row + first_rotated, cos_sin.at(token), cos_sin.width, adjacent);
  }

  template <class Element> void put(int64_t token, int64_t head) const {
    const int64_t page = slots[token] / page_size, place = slots[token] % page_size;
    Element* column = cache.key_page<Element>(head, page) + place;
    for (int64_t d = 0; d < keys.width; d += lanes) {
      Element narrowed[lanes];
      store(narrowed, load(keys.at(token, head) + d, keys.width - d));
      for (int64_t i = 0; i < std::min<int64_t>(lanes, keys.width - d); i++) column[(d + i) * page_size] = narrowed[i];
    }
    if (!cache.values) return;
    Element* row = cache.value_page<Element>(head, page) + place * cache.value_stride();
    for (int64_t d = 0; d < values.width; d += lanes) store(row + d, load(values.at(token, head) + d, values.width - d));
  }

  template <class Integer> void put_integers(int64_t token, int64_t head) const {
    const int64_t page = slots[token] / page_size, place = slots[token] % page_size;
    const float* key = keys.at(token, head);
    int16_t shorts[short_group_size];
    const float key_scale = sizeof(Integer) == 1 ? round_by_peak(key, keys.width, 127, shorts) : round_to_shorts(key, keys.width, shorts);
    Integer* column = cache.key_page<Integer>(head, page) + 2 * place;
    for (int64_t d = 0; d < cache.key_stride(); d += 2) column[d * page_size] = shorts[d], column[d * page_size + 1] = shorts[d + 1];

    const float value_scale = round_by_peak(values.at(token, head), values.width, value_limit<Integer>, shorts);
    // One at a time, since another thread may be writing the other token of the pair.
    Integer* row = cache.value_page<Integer>(head, page) + place / 2 * 2 * cache.value_stride() + place % 2;
    for (int64_t d = 0; d < values.width; d++) row[2 * d] = shorts[d];

    float* scales = cache.scale_page(head, page) + place;
    scales[0] = std::isnan(value_scale) ? NAN : key_scale;
    scales[page_size] = std::isnan(value_scale) ? 0 : value_scale;
  }

  // Like `round_to_shorts`, but it is the largest value that is scaled, to `limit`.
  static float round_by_peak(const float* x, int64_t count, int limit, int16_t* out) {
    Floats peaks = splat(1e-30f), zeros{};
    for (int64_t d = 0; d < count; d += lanes) {
      const Floats some = load(x + d, count - d);
      peaks = max(abs(some), peaks);
      zeros += some - some;  // or NaN, if one is not finite
    }
    const float peak = max_of(peaks);
    for (int64_t d = 0; d < round_up(count, short_padding); d += lanes) write(out + d, to_shorts(d < count ? load(x + d, count - d) : Floats{}, limit / peak));
    return peak / limit + sum_of(zeros);
  }
};

// Writes a latent page's values in the layout of a value page, by transposing squares of 8 by 8.
template <class Element> void unpack_latent_values(const Cache& cache, const Element* keys, Element* values) {
  using Bits = std::conditional_t<sizeof(Element) == 1, uint8_t, std::conditional_t<sizeof(Element) == 2, uint16_t, uint32_t>>;
  typedef Bits Eight __attribute__((vector_size(8 * sizeof(Bits))));
  const int64_t stride = cache.value_stride(), last = cache.key_width - 1;
  for (int64_t d = 0; d < stride; d += 8) {
    for (int token = 0; token < page_size; token += 8) {
      Eight rows[8], zipped[8];
      UNROLL for (int i = 0; i < 8; i++) std::memcpy(&rows[i], keys + std::min(d + i, last) * page_size + token, sizeof(Eight));
      // Interleaving the two halves three times over is a transposition.
      UNROLL for (int pass = 0; pass < 3; pass++) {
        UNROLL for (int i = 0; i < 4; i++) {
          const Eight &a = rows[i], &b = rows[i + 4];
          zipped[2 * i] = Eight{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
          zipped[2 * i + 1] = Eight{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
        }
        UNROLL for (int i = 0; i < 8; i++) rows[i] = zipped[i];
      }
      UNROLL for (int i = 0; i < 8; i++) std::memcpy(values + (token + i) * stride + d, &rows[i], sizeof(Eight));
    }
  }
}

}  // namespace moonlet
