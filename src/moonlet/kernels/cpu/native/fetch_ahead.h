// Asks memory for the next block of a cache while attention works on this one.
//
// A core has only some dozens of requests in flight, so reading and arithmetic overlap only if the requests come at an
// even pace, a few lines at a time. That puts them in the innermost loops, where every instruction counts.
#pragma once

#include "op.h"

namespace moonlet {

// Goes through bytes [`begin`, `end`) of two pages of keys and two of values. It is meant to live in registers.
class PageFetcher {
 public:
  using Streams = const char* [4];

  // `steps` are the calls of `step` that it expects. There must be at least one for each cache line.
  INLINE PageFetcher(const Streams& streams, uint32_t begin, uint32_t end, uint32_t steps)
      : streams_{streams[0], streams[1], streams[2], streams[3]}, done_(begin), end_(end), pace_((end - begin + steps - 1) / steps) {}

  INLINE void step() {
    fetch();
    done_ += pace_;
  }

  // A block that is not full takes fewer steps.
  INLINE void finish() {
    for (; done_ < end_; done_ += line_bytes) fetch();
  }

 private:
  static constexpr int line_bytes = 64;

  INLINE void fetch() const {
    UNROLL for (const char* stream : streams_) __builtin_prefetch(stream + done_);
  }

  Streams streams_;
  int64_t done_, end_, pace_;
};

// For the large tiles of a prompt, which are bound by arithmetic.
struct NoFetcher {
  INLINE NoFetcher(const PageFetcher::Streams&, uint32_t, uint32_t, uint32_t) {}
  INLINE void step() {}
  INLINE void finish() {}
};

}  // namespace moonlet
