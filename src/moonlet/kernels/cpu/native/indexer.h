// The indexer of sparse attention, which keeps a key for each group of tokens and selects the groups that a token sees.
//
// A group's key is made from the raw keys as the cache holds them, and each score is one sum in a fixed order. So a
// selection does not depend on the threads, on how the prompt was cut into steps or on the rest of the batch.
#pragma once

#include <functional>
#include <vector>

#include "cache.h"

namespace moonlet {

// `IndexCache` in index_cache.py.
struct IndexCache {
  void *keys, *cos_sin, *raw_keys;
  Type type;  // float32 or float16
  int64_t page_stride, group_size, width, rotary_width;

  int64_t groups_in_page() const { return page_size / group_size; }

  // These take a slot: a page times `page_size`, plus a place in the page.
  template <class Element> Element* raw_key(int64_t slot) const {
    return (Element*)raw_keys + slot / page_size * page_stride + slot % page_size * width;
  }
  template <class Element> Element* group_key(int64_t slot) const {
    return (Element*)keys + slot / page_size * page_stride + slot % page_size / group_size * width;
  }
  template <class Element> Element* group_cos_sin(int64_t slot) const {
    return (Element*)cos_sin + slot / page_size * page_stride + slot % page_size / group_size * rotary_width;
  }
};

struct StoreIndexKeys {
  IndexCache cache;
  Rows raw_keys, cos_sin;
  const int32_t* slots;
  const float* gain;
  double eps;

  void run(Team& team) const { cache.type == Type::float16 ? run<Float16>(team) : run<float>(team); }

 private:
  template <class Element> void run(Team& team) const {
    team.evenly(raw_keys.tokens, [&](int64_t token) {
      put(raw_keys.at(token), cache.width, cache.raw_key<Element>(slots[token]));
      if (slots[token] % cache.group_size == 0) put(cos_sin.at(token), cache.rotary_width, cache.group_cos_sin<Element>(slots[token]));
    });
    team.evenly(raw_keys.tokens, [&](int64_t token) {
      if ((slots[token] + 1) % cache.group_size == 0) finish_group<Element>(slots[token] + 1 - cache.group_size);
    });
  }

  template <class Element> void finish_group(int64_t first_slot) const {
    const int64_t width = cache.width, rotary_width = cache.rotary_width;
    float *key = private_floats(width + rotary_width), *angles = key + width;
    for (int64_t d = 0; d < width; d += lanes) {
      Floats sum{};
      for (int64_t member = 0; member < cache.group_size; member++) sum += load(cache.raw_key<Element>(first_slot + member) + d, width - d);
      store(key + d, sum / (float)cache.group_size, width - d);
    }
    for (int64_t d = 0; d < rotary_width; d += lanes)
      store(angles + d, load(cache.group_cos_sin<Element>(first_slot) + d, rotary_width - d), rotary_width - d);
    normalize(key, key, width, gain, nullptr, eps);
    rotate(key, angles, rotary_width, false);
    put(key, width, cache.group_key<Element>(first_slot));
  }

  template <class Element> static void put(const float* from, int64_t count, Element* to) {
    for (int64_t d = 0; d < count; d += lanes) {
      Element narrowed[lanes];
      store(narrowed, load(from + d, count - d));
      std::copy_n(narrowed, std::min<int64_t>(lanes, count - d), to + d);
    }
  }
};

struct SelectGroups {
  Rows q;
  IndexCache cache;
  const int32_t *query_starts, *page_table, *lengths;
  int64_t sequences, table_stride;
  int64_t count;
  int32_t *selected_groups, *selected_lengths;  // `Selection` in index_cache.py

  static constexpr int64_t batch_rows = 64;    // whose scores are held at once
  static constexpr int64_t task_groups = 512;  // Their keys stay in the L2 cache for all rows of a batch.
  static constexpr int tile_heads = 4;
  static constexpr int64_t pages_ahead = 4;

  void run(Team& team) const {
    for (int64_t first = 0; first < q.tokens; first += batch_rows) {
      const int64_t rows = std::min(batch_rows, q.tokens - first);
      const int64_t most = *std::max_element(lengths + first, lengths + first + rows) / cache.group_size;
      float* scores = team.shared<float>(Commons::hidden, rows * most);
      if (most > count) {
        team.each(ceil_div(most, task_groups) * rows, [&](int64_t task) {
          const int64_t row = first + task % rows, begin = task / rows * task_groups;
          float* own = scores + task % rows * most;
          cache.type == Type::float16 ? score<Float16>(row, begin, own) : score<float>(row, begin, own);
        });
      }
      team.each(rows, [&](int64_t row) { select(first + row, scores + row * most); });
    }
  }

 private:
  const int32_t* pages_of(int64_t row) const {
    const int64_t sequence = std::upper_bound(query_starts, query_starts + sequences, row) - query_starts - 1;
    return page_table + sequence * table_stride;
  }

  template <class Element> void score(int64_t row, int64_t begin, float* scores) const {
    const int64_t whole = lengths[row] / cache.group_size, end = std::min(whole, begin + task_groups);
    if (whole <= count) return;
    const int32_t* pages = pages_of(row);
    const int64_t in_page = cache.groups_in_page(), last_column = (whole - 1) / in_page;
    for (int64_t column = begin / in_page; column * in_page < end; column++) {
      const Element* later = (const Element*)cache.keys + pages[std::min(column + pages_ahead, last_column)] * cache.page_stride;
      prefetch((const char*)later, in_page * cache.width * sizeof(Element));
      const Element* key = (const Element*)cache.keys + pages[column] * cache.page_stride;
      for (int64_t group = column * in_page; group < std::min(end, (column + 1) * in_page); group++, key += cache.width) {
        float total = 0;
        int64_t head = 0;
        for (; head + tile_heads <= q.heads; head += tile_heads) total += positive_products<tile_heads>(row, head, key);
        for (; head < q.heads; head++) total += positive_products<1>(row, head, key);
        scores[group] = total;
      }
    }
  }

  template <int Heads, class Element> INLINE float positive_products(int64_t row, int64_t first_head, const Element* key) const {
    Floats sums[Heads] = {};
    auto add = [&](int64_t d, int64_t left) {
      const Floats some = load(key + d, left);
      UNROLL for (int head = 0; head < Heads; head++) sums[head] = fma(load(q.at(row, first_head + head) + d, left), some, sums[head]);
    };
    int64_t d = 0;
    for (; d + lanes <= q.width; d += lanes) add(d, lanes);
    if (d < q.width) add(d, q.width - d);
    float total = 0;
    UNROLL for (int head = 0; head < Heads; head++) total += std::max(0.0f, sum_of(sums[head]));  // NaN counts as 0.
    return total;
  }

  void select(int64_t row, const float* scores) const {
    const int64_t whole = lengths[row] / cache.group_size, tail = lengths[row] % cache.group_size, in_page = cache.groups_in_page();
    const int32_t* pages = pages_of(row);
    int32_t *const first = selected_groups + row * (count + 1), *next = first;
    auto take = [&](int64_t group) { *next++ = pages[group / in_page] * in_page + group % in_page; };

    if (whole <= count) {
      for (int64_t group = 0; group < whole; group++) take(group);
    } else {
      // The bits of floats that are not negative are in the floats' order. Of equal scores, the earlier group ranks higher.
      auto rank = [&](int64_t group) { return (uint64_t)read<uint32_t>(scores + group) << 32 | (uint32_t)~group; };
      thread_local std::vector<uint64_t> ranks;
      ranks.resize(whole);
      for (int64_t group = 0; group < whole; group++) ranks[group] = rank(group);
      std::nth_element(ranks.begin(), ranks.begin() + count - 1, ranks.end(), std::greater<>());
      const uint64_t least = ranks[count - 1];
      for (int64_t group = 0; group < whole; group++)
        if (rank(group) >= least) take(group);
    }
    selected_lengths[row] = (next - first) * cache.group_size + tail;
    if (tail) take(whole);
    std::fill(next, first + count + 1, +next[-1]);
  }
};

}  // namespace moonlet
