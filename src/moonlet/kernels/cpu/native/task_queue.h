// Passes tasks from one thread, the leader, to the threads that help it.
//
// The leader waits until its tasks are done, and never until a thread arrives. So a helper that is slow does fewer
// tasks, and one that has lost its core between two tasks holds nobody up.
//
// Each thread has a share of the tasks, which others take from once they have finished their own. A task is claimed by
// an atomic addition to its share. That acquires all that the leader wrote before it posted the job, and the count of
// finished tasks releases the results. A helper reads a job only while it has a claim that it has not counted yet. The
// job cannot end meanwhile, so a helper that comes late sees either nothing to do or a task of the current job.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cores.h"
#include "simd.h"

namespace moonlet {

using Clock = std::chrono::steady_clock;

// Where threads wait for a condition on atomic variables. Those must be written and read in the default memory order.
class alignas(128) Waiters {
 public:
  template <class Condition> void wait_until(Condition holds) {
    if (holds()) return;
    for (const auto start = Clock::now(); Clock::now() - start < spin_time;)
      for (int spin = 0; spin < 16; spin++, relax())
        if (holds()) return;

    std::unique_lock lock(mutex_);
    sleepers_++;
    // The plain `wait` needs a symbol of GCC 12's library, which a Python from conda may not have loaded.
    while (!woken_.wait_for(lock, std::chrono::hours(1), holds)) {}
    sleepers_--;
  }

  // To be called once the condition holds.
  void wake() {
    if (!sleepers_) return;
    { std::lock_guard lock(mutex_); }  // A thread that has found the condition false is asleep after this.
    woken_.notify_all();
  }

 private:
  // A wait within a decode step takes microseconds. After this long the awaited thread has probably lost its core, and
  // the system can give it ours only if we sleep.
  static constexpr std::chrono::microseconds spin_time{200};

  std::atomic<int64_t> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable woken_;
};

struct Job {
  void (*run)(void* closure, int64_t task);
  void* closure;
};

class TaskQueue {
 public:
  explicit TaskQueue(int64_t threads) : threads_(threads), shares_(threads) {}

  // For the leader, which is thread 0. There must be fewer than 2^31 tasks.
  void run(Job job, int64_t tasks) {
    const int core = current_core();
    if (core != leader_core_) leader_core_ = core;  // Helpers read this cache line, and a needless write would take it from them.
    for (int64_t thread = threads_ - 1; thread >= 0; thread--)
      shares_[thread].post(job, tasks * thread / threads_, tasks * (thread + 1) / threads_);
    for (int64_t thread = 1; thread < threads_; thread++) shares_[thread].posts++;
    helpers_.wake();

    int64_t left = tasks;
    for (Share& share : shares_)
      while (share.run_next()) left--;
    left_to_helpers_ += left;
    const int64_t awaited = left_to_helpers_;
    leader_.wait_until([&] { return finished_by_helpers_ == awaited; });
  }

  // For each other thread. It returns when the queue is closed.
  void help(int64_t thread) {
    const std::atomic<int64_t>& posts = shares_[thread].posts;
    auto turn_end = Clock::now() + turn;
    while (!closed_) {
      const int64_t seen = posts;
      int64_t finished = 0;
      for (int64_t offset = 0; offset < std::min(threads_, helped + 1); offset++) {
        while (shares_[(thread + offset) % threads_].run_next()) {
          finished++;
          if (Clock::now() < turn_end) continue;
          count(std::exchange(finished, 0));
          give_way();
          turn_end = Clock::now() + turn;
        }
      }
      count(finished);
      helpers_.wait_until([&] { return posts != seen || closed_; });
    }
  }

  void close() {
    closed_ = true;
    helpers_.wake();
  }

  // For the leader, once every helper has returned.
  void reopen() { closed_ = false; }

 private:
  // On a cache line of its own, or on two where they are fetched in pairs.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the end of its tasks in the upper half, and the next one in the lower
    std::atomic<int64_t> posts{0};   // how many jobs there have been, which is what its idle helper watches
    Job job{};

    void post(Job posted, uint64_t first, uint64_t end) {
      job = posted;
      range.store(end << 32 | first, std::memory_order_release);
    }

    // Returns whether there was a task. Looking first leaves the cache line of an empty share where it is.
    bool run_next() {
      if (is_empty(range.load(std::memory_order_relaxed))) return false;
      const uint64_t claimed = range.fetch_add(1, std::memory_order_acquire);
      if (is_empty(claimed)) return false;
      job.run(job.closure, uint32_t(claimed));
      return true;
    }

    static bool is_empty(uint64_t range) { return uint32_t(range) >= range >> 32; }
  };

  // A helper looks at this many other shares, since looking at all would not scale. The leader does look at all.
  static constexpr int64_t helped = 7;

  // If another process wants a helper's core, the system takes it after a millisecond or more, most likely in the middle
  // of a task. So a helper offers its core sooner than that, between two tasks. If nobody wants it, this costs nothing.
  static constexpr std::chrono::microseconds turn{700};

  void count(int64_t finished) {
    if (!finished) return;
    finished_by_helpers_ += finished;
    leader_.wake();
  }

  // Every other thread waits for the leader, so a helper must not take turns with it on one core.
  void give_way() const {
    if (const int core = current_core(); core == leader_core_) leave_core(core);
    std::this_thread::yield();
  }

  const int64_t threads_;
  std::vector<Share> shares_;
  std::atomic<bool> closed_{false};
  std::atomic<int> leader_core_{-1};
  alignas(128) int64_t left_to_helpers_ = 0;  // over all jobs, like the next
  alignas(128) std::atomic<int64_t> finished_by_helpers_{0};
  Waiters leader_, helpers_;
};

}  // namespace moonlet
