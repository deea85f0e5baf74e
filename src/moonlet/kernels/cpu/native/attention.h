// Attention over a paged cache, for prompts, decoding and encoders alike.
//
// Keys are visited in blocks with a running softmax, so no score matrix is ever built. Blocks start
// at fixed positions and a masked key adds exactly zero, so a query's result does not depend on
// how the prompt was cut into steps or on the rest of the batch.
#pragma once

#include <vector>

#include "key_block.h"

namespace moonlet {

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
      if (cache.type == Type::int16) attend<KeyBlock<int16_t>>(s, head, first, count);
      else if (cache.type == Type::float16) attend<KeyBlock<Float16>>(s, head, first, count);
      else attend<KeyBlock<float>>(s, head, first, count);
    });
  }

  template <class Keys> void attend(int64_t sequence, int64_t head, int64_t first, int count) const {
    const int64_t sharing = q.heads / cache.heads, stride = cache.value_stride(), q_stride = Keys::query_stride(q.width);
    float* sums = private_floats((count + block_keys) * stride + count * q_stride);
    float *latent_values = sums + count * stride, *copies = latent_values + block_keys * stride;
    std::fill_n(sums, count * stride, 0.0f);

    auto token_of = [&](int r) { return query_starts[sequence] + (first + r) / sharing; };
    auto row_of = [&](const Rows& rows, int r) { return rows.at(token_of(r), head * sharing + (first + r) % sharing); };
    for (int r = 0; r < count; r++) {
      for (int64_t d = 0; d < q.width; d += 16) __builtin_prefetch(row_of(q, r) + d);
      for (int64_t d = 0; d < out.width; d += 16) __builtin_prefetch(row_of(out, r) + d, 1, 2);
    }

    Query queries[max_queries];
    int32_t begin = INT32_MAX, end = 0;
    for (int r = 0; r < count; r++) {
      queries[r] = {nullptr, 0, sums + r * stride, begins ? begins[token_of(r)] : 0, ends[token_of(r)]};
      Keys::prepare(queries[r], row_of(q, r), q.width, scale, copies + r * q_stride);
      begin = std::min(begin, queries[r].begin);
      end = std::max(end, queries[r].end);
    }

    for (int32_t key = begin / block_keys * block_keys; key < end; key += block_keys) {
      const Keys keys(cache, find(page_table + sequence * table_stride, head, key, end), latent_values);
      for (int r = 0; r < count; r += tile_tokens) attend(keys, queries + r, count - r);
    }

    for (int r = 0; r < count; r++) {
      float inverse = 1 / sum_of(queries[r].mass), *result = row_of(out, r);
      for (int64_t d = 0; d < out.width; d += lanes) store(result + d, load(queries[r].sums + d) * inverse, out.width - d);
    }
  }

  template <class Keys, int Size = tile_tokens> static void attend(const Keys& keys, Query* queries, int left) {
    if (left >= Size) keys.template attend<Size>(queries);
    else if constexpr (Size > 1) attend<Keys, Size - 1>(keys, queries, left);
  }

  BlockPages find(const int32_t* pages, int64_t head, int32_t first, int32_t end) const {
    // After a head's last block, a decoding thread goes on to the first of the next head.
    const bool more = first + block_keys < end;
    const int32_t last = (end - 1) / page_size, next = more ? first + block_keys : 0;
    BlockPages block{head, more ? head : std::min(head + 1, cache.heads - 1), first, std::min(block_keys, end - first), {}, {}};
    for (int p = 0; p < block_pages; p++) {
      block.pages[p] = pages[std::min(first / page_size + p, last)];
      block.next_pages[p] = pages[std::min(next / page_size + p, last)];
    }
    return block;
  }
};

}  // namespace moonlet
