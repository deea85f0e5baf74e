// Attention in which each token sees only some groups of keys.
//
// A vector of the cache holds one dimension of many tokens, so a group cannot be multiplied where it lies. Its keys and
// values are copied into new pages, and the usual kernel reads those. A copy keeps every bit, so a token that sees all
// its keys gets the same result here as from dense attention.
#pragma once

#include <numeric>
#include <vector>

#include "attention.h"

namespace moonlet {

struct SparseAttention {
  Rows q, out;
  Cache cache;
  const int32_t *groups, *lengths;  // `Selection` in index_cache.py
  int64_t groups_stride;
  int64_t group_size;  // It is even, so that it parts no pair of values in an integer cache.
  double scale;

  static constexpr int64_t rows_in_place = 64;

  void run(Team& team) const {
    // A row's copy takes some megabytes, and should stay in the last cache. It is about ten tasks for the team.
    const int64_t copied_rows = ceil_div(team.threads, 2);
    for (int64_t first = 0, end; first < q.tokens; first = end) {
      const bool in_place = has_whole_pages(first);
      const int64_t limit = std::min(q.tokens, first + (in_place ? rows_in_place : copied_rows));
      for (end = first + 1; end < limit && has_whole_pages(end) == in_place;) end++;
      attend(team, first, end - first, in_place);
    }
  }

 private:
  int64_t groups_in_page() const { return page_size / group_size; }
  int64_t pages_in_row() const { return ceil_div(groups_stride, groups_in_page()); }

  // Whether the row's groups are a list of pages as they lie in the cache, as they are up to the indexer's budget.
  bool has_whole_pages(int64_t row) const {
    const int32_t* own = groups + row * groups_stride;
    const int32_t last_place = groups_in_page() - 1;  // and a mask, since the count is a power of two
    for (int32_t i = 0; i * group_size < lengths[row]; i++)
      if (i & last_place ? own[i] != own[i - 1] + 1 : own[i] & last_place) return false;
    return true;
  }

  // Each row is a sequence of its own.
  void attend(Team& team, int64_t first, int64_t rows, bool in_place) const {
    const int64_t columns = pages_in_row();
    std::vector<int32_t> starts(rows + 1), table(rows * columns);
    std::iota(starts.begin(), starts.end(), 0);
    std::iota(table.begin(), table.end(), 0);
    for (int64_t row = 0; in_place && row < rows; row++)
      for (int64_t column = 0; column < columns; column++) table[row * columns + column] = group_at(first + row, column, 0) / groups_in_page();

    Attention dense{};
    dense.q = some_of(q, first, rows);
    dense.out = some_of(out, first, rows);
    dense.cache = in_place ? cache : copy_rows(team, first, rows);
    dense.query_starts = starts.data();
    dense.page_table = table.data();
    dense.ends = dense.lengths = lengths + first;
    dense.sequences = rows;
    dense.table_stride = columns;
    dense.scale = scale;
    dense.run(team);
  }

  static Rows some_of(Rows rows, int64_t first, int64_t count) {
    rows.data = rows.at(first);
    rows.tokens = count;
    return rows;
  }

  int64_t group_at(int64_t row, int64_t column, int64_t place) const {
    return groups[row * groups_stride + std::min(column * groups_in_page() + place, groups_stride - 1)];
  }

  int64_t element_bytes() const { return cache.type == Type::float32 ? 4 : cache.type == Type::int8 || cache.type == Type::e4m3 ? 1 : 2; }
  int64_t key_page_bytes() const { return cache.key_stride() * page_size * element_bytes(); }
  int64_t value_page_bytes() const { return cache.value_stride() * page_size * element_bytes(); }

  Cache copy_rows(Team& team, int64_t first, int64_t rows) const {
    const int64_t columns = pages_in_row(), pages = cache.heads * rows * columns;
    char* room = team.shared<char>(Commons::inputs, pages * (key_page_bytes() + value_page_bytes() + 2 * page_size * sizeof(float)));
    Cache copy = cache;
    copy.pages = rows * columns;
    copy.keys = room;
    copy.values = room + pages * key_page_bytes();
    if (cache.scales) copy.scales = (float*)(room + pages * (key_page_bytes() + value_page_bytes()));
    team.each(pages, [&](int64_t task) {
      const int64_t head = task / copy.pages, page = task % copy.pages;
      copy_page(head, first + page / columns, page % columns, copy, page);
    });
    return copy;
  }

  // A row's last page is filled up with its last group, which keeps the scales finite.
  void copy_page(int64_t head, int64_t row, int64_t column, const Cache& copy, int64_t page) const {
    const int64_t in_page = groups_in_page(), value_bytes = value_page_bytes() / in_page;
    // A line of a page of keys has one dimension of its 16 tokens, or two if they are integers.
    const int64_t line_bytes = page_size * element_bytes() * (cache.scales ? 2 : 1), run_bytes = line_bytes / in_page;
    const int64_t target = head * copy.pages + page;
    const char* keys[page_size];
    for (int64_t place = 0; place < in_page; place++) {
      const int64_t group = group_at(row, column, place), source_page = group / in_page, source_place = group % in_page;
      const int64_t source = head * cache.pages + source_page;
      keys[place] = (const char*)cache.keys + source * key_page_bytes() + source_place * run_bytes;
      std::memcpy((char*)copy.values + (target * in_page + place) * value_bytes, (const char*)cache.values + (source * in_page + source_place) * value_bytes, value_bytes);
      for (int kind = 0; cache.scales && kind < 2; kind++)
        std::copy_n(cache.scale_page(head, source_page) + kind * page_size + source_place * group_size, group_size, copy.scale_page(head, page) + kind * page_size + place * group_size);
    }

    char* to = (char*)copy.keys + target * key_page_bytes();
    auto copy_keys = [&](auto bytes, auto places) {
      for (int64_t line = 0, end = key_page_bytes(); line < end; line += bytes * places)
        for (int64_t place = 0; place < places; place++) std::memcpy(to + line + place * bytes, keys[place] + line, bytes);
    };
    // With constant sizes each copy is one instruction. These are the sizes for groups of four.
    if (in_page == 4 && run_bytes == 16) copy_keys(std::integral_constant<int, 16>(), std::integral_constant<int, 4>());
    else if (in_page == 4 && run_bytes == 8) copy_keys(std::integral_constant<int, 8>(), std::integral_constant<int, 4>());
    else copy_keys(run_bytes, in_page);
  }
};

}  // namespace moonlet
