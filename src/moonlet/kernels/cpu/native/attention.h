// Attention over a paged cache, for prompts, decoding and encoders alike.
//
// Keys are visited in blocks with a running softmax, so no score matrix is ever built. The softmax starts afresh in
// each split of the context, and the splits are merged in order: on the way for a prompt, and afterwards for decoding,
// whose splits go to different threads. Blocks and splits start at fixed positions and a masked key adds exactly zero,
// so a query's result does not depend on the threads, on how the prompt was cut into steps or on the rest of the batch.
#pragma once

#include <vector>

#include "key_block.h"

namespace moonlet {

struct Attention {
  Rows q, out;
  Cache cache;
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* page_table;    // [sequences, table_stride]
  const int32_t *begins, *ends;  // [tokens]: the keys that each sees; without `begins`, the window decides
  int64_t sequences, table_stride;
  double scale;
  const int32_t* lengths;  // [tokens]: each one's place in its sequence, plus one
  int64_t window;          // 0 if a token sees all keys before it
  const float* sinks;      // [query heads], or none: scores that join the softmax and have no value

  static constexpr int64_t max_queries = 8 * tile_tokens;  // of a task
  static constexpr int split_keys = 8 * block_keys;
  static constexpr int decoded_tokens = 8;  // the most, drafts included, of a sequence whose splits are tasks

  // Some queries that share one head of one sequence's cache, and the keys that they go through.
  struct Task {
    int64_t sequence, head, first, count;
    int32_t begin, end;
    int64_t split, splits;
  };

  // Where a sequence's tasks and its partial results start, and how many tasks share a query.
  struct Share {
    int64_t task, partial, splits;
    int64_t first_split;  // those before it have left the window
  };

  void run(Team& team) const {
    if constexpr (prefers_shorts) {
      if (cache.type == Type::int16) return run<KeyBlock<int16_t>>(team);
      if (cache.type == Type::int8) return run<KeyBlock<int8_t>>(team);
    }
    if (cache.type == Type::float16) run<KeyBlock<Float16>>(team);
    else if (cache.type == Type::e4m3) run<KeyBlock<E4M3>>(team);
    else run<KeyBlock<float>>(team);
  }

 private:
  int64_t sharing() const { return q.heads / cache.heads; }
  int64_t tokens_of(int64_t sequence) const { return query_starts[sequence + 1] - query_starts[sequence]; }

  int32_t begin_of(int64_t token) const {
    if (begins) return begins[token];
    return window ? std::max<int64_t>(0, lengths[token] - window) : 0;
  }

  template <class Keys> void run(Team& team) const {
    std::vector<Share> shares(sequences + 1);
    int64_t work = 0;
    for (int64_t s = 0; s < sequences; s++) {
      const int64_t tokens = tokens_of(s);
      const bool decoding = !begins && tokens > 0 && tokens <= decoded_tokens;
      shares[s].first_split = decoding ? begin_of(query_starts[s]) / split_keys : 0;
      shares[s].splits = decoding ? ceil_div(ends[query_starts[s + 1] - 1], split_keys) - shares[s].first_split : 1;
      work += tokens * q.heads * std::max<int64_t>(1, shares[s].splits / 2);
    }
    // Few queries to a task when there is little work, so that one short sequence with one head still fills the team.
    const int64_t size = std::clamp<int64_t>(ceil_div(work, team.threads), 1, max_queries);
    for (int64_t s = 0; s < sequences; s++) {
      const auto [task, partial, splits, first_split] = shares[s];
      shares[s + 1].task = task + cache.heads * ceil_div(tokens_of(s) * sharing(), size) * splits;
      shares[s + 1].partial = partial + (splits > 1 ? tokens_of(s) * q.heads * splits : 0);
    }

    const int64_t tasks = shares.back().task, stride = Partial::stride(cache);
    float* partials = team.shared<float>(Commons::hidden, shares.back().partial * stride);  // [token][head][split]
    team.each(tasks, [&](int64_t index) {
      const Task task = task_at(shares, size, index);
      attend<Keys>(task, task_at(shares, size, std::min(index + 1, tasks - 1)), partials + shares[task.sequence].partial * stride);
    });
    if (!shares.back().partial) return;

    team.evenly(sequences * q.heads, [&](int64_t index) {
      const int64_t s = index / q.heads, head = index % q.heads, splits = shares[s].splits;
      for (int64_t token = 0; splits > 1 && token < tokens_of(s); token++) {
        float* first = partials + (shares[s].partial + (token * q.heads + head) * splits) * stride;
        for (int64_t split = 1; split < splits; split++) merge<Keys>(first, first + split * stride);
        finish<Keys>(first, head, out.at(query_starts[s] + token, head));
      }
    });
  }

  Task task_at(const std::vector<Share>& shares, int64_t size, int64_t index) const {
    const int64_t s = std::partition_point(shares.begin(), shares.end(), [&](const Share& each) { return each.task <= index; }) - shares.begin() - 1;
    const int64_t splits = shares[s].splits, split = (index - shares[s].task) % splits, tile = (index - shares[s].task) / splits;
    const int64_t queries = tokens_of(s) * sharing(), per_head = ceil_div(queries, size), first = tile % per_head * size;
    Task task{s, tile / per_head, first, std::min(size, queries - first), INT32_MAX, 0, split, splits};
    for (int64_t token = query_starts[s] + first / sharing(); token <= query_starts[s] + (first + task.count - 1) / sharing(); token++) {
      task.begin = std::min(task.begin, begin_of(token));
      task.end = std::max(task.end, ends[token]);
    }
    if (splits > 1) {
      const int32_t split_begin = (shares[s].first_split + split) * split_keys;
      task.begin = std::max(task.begin, split_begin);
      task.end = std::min(task.end, split_begin + split_keys);
    }
    return task;
  }

  // For a task's query `r`. Tokens count from the start of their sequence's chunk.
  int64_t token_of(const Task& task, int r) const { return (task.first + r) / sharing(); }
  int64_t head_of(const Task& task, int r) const { return task.head * sharing() + (task.first + r) % sharing(); }
  float* row_of(const Rows& rows, const Task& task, int r) const {
    return rows.at(query_starts[task.sequence] + token_of(task, r), head_of(task, r));
  }

  // A query's result is about to be written, and the next task's query in its place to be read.
  void fetch_rows(const Task& task, const Task& next, int r) const {
    if (task.splits == 1) prefetch_for_writing(row_of(out, task, r), out.width * sizeof(float));
    if (r < next.count) prefetch((const char*)row_of(q, next, r), q.width * sizeof(float));
  }

  template <class Keys> void attend(const Task& task, const Task& next, float* partials) const {
    const int64_t stride = Partial::stride(cache), q_stride = Keys::query_stride(q.width), count = task.count;
    float* totals = private_floats((2 * count + block_keys) * stride + count * q_stride);
    float *later = totals + count * stride, *latent_values = later + count * stride, *copies = latent_values + block_keys * stride;

    Query queries[max_queries];
    for (int r = 0; r < count; r++) {
      const int64_t token = query_starts[task.sequence] + token_of(task, r);
      queries[r].begin = begin_of(token);
      queries[r].end = ends[token];
      Keys::prepare(queries[r], row_of(q, task, r), q.width, scale, copies + r * q_stride);
    }

    float* sums = totals;
    int fetched_rows = 0;
    for (int32_t key = task.begin / block_keys * block_keys; key < task.end || sums == totals; sums = later) {
      for (int r = 0; r < count; r++) queries[r].start(sums + r * stride, stride);
      for (const int32_t stop = std::min(task.end, (key / split_keys + 1) * split_keys); key < stop; key += block_keys) {
        Keys keys(cache, find(task, next, key), latent_values);
        for (int r = 0; r < count;) {
          // A few before each tile, since a burst of prefetches would be dropped.
          for (int row = 0; row < 2 && fetched_rows < count; row++) fetch_rows(task, next, fetched_rows++);
          r += attend(keys, queries + r, count - r);
        }
      }
      for (int r = 0; r < count; r++) {
        write(queries[r].sums + cache.value_stride(), Partial{queries[r].peak, sum_of(queries[r].mass)});
        if (sums == later) merge<Keys>(totals + r * stride, later + r * stride);
      }
    }

    for (int r = 0; r < count; r++) {
      const int64_t query = token_of(task, r) * q.heads + head_of(task, r);
      if (task.splits == 1) finish<Keys>(totals + r * stride, head_of(task, r), row_of(out, task, r));
      else std::copy_n(totals + r * stride, stride, partials + (query * task.splits + task.split) * stride);
    }
  }

  // Takes the largest tile that fits, and returns its size. Every size lengthens the build, so few are odd.
  // The last seven or eight queries go in two small tiles, which fetch ahead, and not in a large and a tiny one.
  template <class Keys, int Size = tile_tokens> static int attend(Keys& keys, Query* queries, int left) {
    if constexpr (Size > 1)
      if (left < Size || (Size == tile_tokens && (left == 7 || left == 8)))
        return attend<Keys, Size - (Size == tile_tokens || (Size == 4 && !Keys::usual) ? 2 : 1)>(keys, queries, left);
    keys.template attend<Size>(queries, left);
    return Size;
  }

  // A query's softmax over some splits is a row: its sums of values, and then this.
  struct Partial {
    float peak, mass;

    static int64_t stride(const Cache& cache) { return cache.value_stride() + 16; }
  };

  template <class Keys> void merge(float* total, const float* part) const {
    const int64_t width = cache.value_stride();
    const Partial a = read<Partial>(total + width), b = read<Partial>(part + width);
    const float peak = std::max(a.peak, b.peak);
    const Floats kept = Keys::power(splat(a.peak - peak)), added = Keys::power(splat(b.peak - peak));
    for (int64_t d = 0; d < width; d += lanes) store(total + d, fma(load(part + d), added, load(total + d) * kept));
    write(total + width, Partial{peak, b.mass * added[0] + a.mass * kept[0]});
  }

  template <class Keys> void finish(const float* total, int64_t head, float* result) const {
    const Partial softmax = read<Partial>(total + cache.value_stride());
    float inverse = 1 / softmax.mass;
    if (sinks) {
      const float sink = sinks[head] * Keys::score_unit, peak = std::max(softmax.peak, sink);
      const float kept = Keys::power(splat(softmax.peak - peak))[0];
      inverse = kept / (softmax.mass * kept + Keys::power(splat(sink - peak))[0]);
    }
    for (int64_t d = 0; d < out.width; d += lanes) store(result + d, load(total + d) * inverse, out.width - d);
  }

  // The pages of the block at `first`, and of the one after it, which may be the next task's first.
  BlockPages find(const Task& task, const Task& next, int32_t first) const {
    const bool is_last = first + block_keys >= task.end;
    const Task& following = is_last ? next : task;
    BlockPages block{task.head, following.head, first, std::min(block_keys, task.end - first), std::max(0, task.begin - first) / page_size, {}, {}};
    find_pages(task, first, block.pages);
    find_pages(following, is_last ? next.begin / block_keys * block_keys : first + block_keys, block.next_pages);
    return block;
  }

  void find_pages(const Task& task, int32_t first, int32_t* pages) const {
    const int32_t* table = page_table + task.sequence * table_stride;
    const int32_t lowest = task.begin / page_size, highest = (task.end - 1) / page_size;
    for (int p = 0; p < block_pages; p++) pages[p] = table[std::min(std::max(first / page_size + p, lowest), highest)];
  }
};

}  // namespace moonlet
