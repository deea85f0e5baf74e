// Asks memory for the next block of a cache while attention works on this one.
//
// A core has only some dozens of requests in flight, and Zen drops a prefetch that finds no room. So the requests come
// at an even pace, a few lines at a time, from the innermost loops. They also go through the pages in order: only then
// does the L2 cache's own prefetcher join in, and without it a core reads a fifth more slowly.
#pragma once

#include "cache.h"

namespace moonlet {

struct PageAddresses {
  const char *keys, *values;
};

// Goes through a part of a block's pages, keys and values side by side. It is meant to live in registers.
class PageFetcher {
 public:
  // Positions count in fractions of a page, whatever its size.
  static constexpr uint32_t whole_page = 1 << 16, whole_block = block_pages * whole_page;

  // It goes from position `begin` to `end` in `steps` calls of `step`, each of which covers two cache lines at most.
  INLINE PageFetcher(const PageAddresses* pages, uint32_t page_bytes, uint32_t begin, uint32_t end, uint32_t steps)
      : pages_(pages), page_bytes_(page_bytes), position_(begin), end_(end), pace_((end - begin) / steps) {}

  INLINE void step() {
    const PageAddresses& page = pages_[position_ % whole_block / whole_page];  // wide values may take more steps
    const uint64_t offset = position_ % whole_page * page_bytes_ / whole_page;
    UNROLL for (int line = 0; line < 128; line += 64) {
      __builtin_prefetch(page.keys + offset + line);
      __builtin_prefetch(page.values + offset + line);
    }
    position_ += pace_;
  }

  // A block that is not full takes fewer steps.
  INLINE void finish() {
    while (pace_ && position_ + pace_ <= end_) step();
  }

 private:
  const PageAddresses* pages_;
  uint64_t page_bytes_, position_, end_, pace_;
};

// For the large tiles of a prompt, which are bound by arithmetic.
struct NoFetcher {
  INLINE NoFetcher(const PageAddresses*, uint32_t, uint32_t, uint32_t, uint32_t) {}
  INLINE void step() {}
  INLINE void finish() {}
};

}  // namespace moonlet
