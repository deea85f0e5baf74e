// What every op shares.
//
// An op is a struct of arguments with a `run` method, which hands its work to a `Team` as tasks.
// Python lays the struct out, so every field is 8 bytes wide and their order is the interface.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

namespace moonlet {

enum class Type : int64_t { float32, float16, bfloat16, int8, uint8, int16, e4m3, e8m0 };

// Calls `f` with a value of the element type that `type` names.
template <class F> INLINE auto with_float_type(Type type, F f) {
  if (type == Type::bfloat16) return f(BFloat16{});
  if (type == Type::float16) return f(Float16{});
  return f(float{});
}

// float32 [tokens, heads, width], with each row contiguous. A matrix has one head.
struct Rows {
  float* data;
  int64_t tokens, heads, width, token_stride, head_stride;

  float* at(int64_t token, int64_t head = 0) const { return data + token * token_stride + head * head_stride; }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A line that another core has read must be taken from it before it is written, which an ordinary prefetch does not do.
// Compilers emit x86's instruction only under a flag. Processors that have AVX2 but lack it skip it.
template <int Bytes> INLINE void prefetch_for_writing(const char* at) {
  UNROLL for (int line = 0; line < Bytes; line += 64) {
#ifdef __AVX2__
    asm volatile("prefetchw (%0)" : : "r"(at + line));
#else
    __builtin_prefetch(at + line, 1);
#endif
  }
}

INLINE void prefetch_for_writing(const void* at, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64) prefetch_for_writing<64>((const char*)at + line);
}

// Memory that only grows, so that a step in the steady state allocates nothing.
class Buffer {
 public:
  bool holds(size_t bytes) const { return bytes <= size_; }

  void* reserve(size_t bytes) {
    if (!holds(bytes)) {
      size_ = round_up(bytes + bytes / 4, 64);
      data_.reset(std::aligned_alloc(64, size_));
      if (!data_) throw std::bad_alloc();
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  std::unique_ptr<void, Free> data_;
  size_t size_ = 0;
};

// Memory for this thread alone, valid until its next call.
inline float* private_floats(int64_t count) {
  thread_local Buffer buffer;
  return (float*)buffer.reserve(count * sizeof(float));
}

}  // namespace moonlet
