// The threads that run a program together.
//
// They are OpenMP's, so that torch and the kernels share one pool. The waiting is our own: a decode
// step has hundreds of barriers, and OpenMP's make a system call, or sleep if they think the machine is full.
#pragma once

#include <sched.h>

#include <atomic>
#include <vector>

#include "op.h"

namespace moonlet {

// What a team's threads have in common. It outlives a program, so that its buffers are reused.
struct Commons {
  enum Slot { inputs, hidden, hidden_inputs, grouping, slots };

  // On a cache line of its own, or on two where they are fetched in pairs.
  struct alignas(128) Counter {
    std::atomic<int64_t> value{0};
  };

  Buffer buffers[slots];
  Counter arrivals;
  std::vector<Counter> claims;  // [2][threads]: tasks taken from each thread's share, in alternate rounds

  void prepare(int64_t threads) {
    if ((int64_t)claims.size() < 2 * threads) claims = std::vector<Counter>(2 * threads);
    for (Counter& counter : claims) counter.value = 0;
    arrivals.value = 0;
  }
};

// One thread's view of the team. Every thread must make the same calls in the same order.
class Team {
 public:
  const int64_t threads;

  Team(Commons& commons, int64_t index, int64_t threads) : threads(threads), commons_(commons), index_(index) {}

  // Runs all tasks. A thread starts on a run of its own, so that it reads memory in order and can
  // fetch ahead, and then helps those that are behind.
  template <class F> void each(int64_t tasks, F f) {
    Commons::Counter* claims = &commons_.claims[rounds_ % 2 * threads];
    commons_.claims[++rounds_ % 2 * threads + index_].value.store(0, std::memory_order_relaxed);
    for (int64_t offset = 0; offset < std::min(threads, helped + 1); offset++) {
      const int64_t owner = (index_ + offset) % threads, first = tasks * owner / threads, end = tasks * (owner + 1) / threads;
      for (int64_t task; (task = first + claims[owner].value.fetch_add(1, std::memory_order_relaxed)) < end;) f(task);
    }
    wait();
  }

  // The same for small tasks of equal cost, which are not worth claiming one by one.
  template <class F> void evenly(int64_t tasks, F f) {
    for (int64_t task = ceil_div(tasks * index_, threads); task < ceil_div(tasks * (index_ + 1), threads); task++) f(task);
    wait();
  }

  template <class T> T* shared(Commons::Slot slot, int64_t count) {
    Buffer& buffer = commons_.buffers[slot];
    const size_t bytes = count * sizeof(T);
    if (!buffer.holds(bytes)) {
      wait();  // until all have seen that it is too small
      evenly(1, [&](int64_t) { buffer.reserve(bytes); });
    }
    return (T*)buffer.reserve(bytes);
  }

 private:
  static constexpr int64_t helped = 7;  // looking at every thread's counter would not scale

  void wait() {
    std::atomic<int64_t>& arrivals = commons_.arrivals.value;
    const int64_t all = ++barriers_ * threads;
    arrivals.fetch_add(1, std::memory_order_acq_rel);
    for (int spins = 0; arrivals.load(std::memory_order_acquire) < all; spins++) {
      // After some microseconds, the thread that is late may well be waiting for this very core.
      if (spins > 500) sched_yield();
      else relax();
    }
  }

  Commons& commons_;
  const int64_t index_;
  int64_t rounds_ = 0, barriers_ = 0;
};

}  // namespace moonlet
