// The threads that help the library's caller.
//
// As a rule they are OpenMP's. Those spin for milliseconds after each of torch's ops, and a second pool would have to
// fight them for the cores. But a parallel region can neither start nor end without every one of its threads. So while
// the machine is busy, and that wait is long, recorded steps get the pool's own threads, which nobody waits for. Single
// ops never do, since they take turns with torch's.
#pragma once

#include <memory>
#include <system_error>

#include "task_queue.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moonlet {

class ThreadPool {
 public:
  explicit ThreadPool(int64_t threads) : threads_(threads), openmp_queue_(threads) {}
  ThreadPool(const ThreadPool&) = delete;

  ~ThreadPool() {
    if (own_queue_) own_queue_->close();
  }

  // Calls `program` on this thread, with helpers for the jobs that it runs.
  template <class Program> void lead(Program program, [[maybe_unused]] bool is_single_op) {
    if (threads_ == 1) return program();
#ifdef _OPENMP
    if (is_single_op || Clock::now() >= busy_until_) return lead_openmp(program);
#endif
    lead_own_threads(program);
  }

  void run(Job job, int64_t tasks) {
    if (threads_ > 1 && tasks > 1) return queue_->run(job, tasks);
    for (int64_t task = 0; task < tasks; task++) job.run(job.closure, task);
  }

 private:
  // The machine counts as busy for a while when stalls have taken a twentieth of a window.
  static constexpr std::chrono::microseconds least_stall{200};
  static constexpr std::chrono::milliseconds window{200}, most_stalled = window / 20, busy_time{3000};

  // The leader's time on its core is judged over at least this much work.
  static constexpr std::chrono::milliseconds judged_work{10};

#ifdef _OPENMP
  template <class Program> void lead_openmp(Program program) {
    queue_ = &openmp_queue_;
    queue_->reopen();
    const auto start = Clock::now();
    Clock::duration working{};
#pragma omp parallel num_threads(threads_)
    if (const int thread = omp_get_thread_num()) {
      queue_->help(thread);
    } else {
      const auto entered = Clock::now();
      program();
      queue_->close();
      working = Clock::now() - entered;
    }
    const auto end = Clock::now();
    note_wait(end - start - working, end);
  }
#endif

  // Under OMP_PROC_BIND the leader is pinned, and any threads that it started would all share its core.
  static bool openmp_pins_threads() {
#if defined(_OPENMP) && defined(__linux__)
    return omp_get_proc_bind() != omp_proc_bind_false;
#else
    return false;
#endif
  }

  void note_wait(Clock::duration waited, Clock::time_point now) {
    if (waited < least_stall || openmp_pins_threads()) return;
    if (now >= window_end_) {
      window_end_ = now + window;
      stalled_ = {};
    }
    stalled_ += std::min<Clock::duration>(waited, most_stalled / 3);  // One long stall does not make a busy machine.
    if (stalled_ > most_stalled) busy_until_ = now + busy_time;
  }

  template <class Program> void lead_own_threads(Program program) {
    if (!own_queue_) start_own_threads();
    queue_ = own_queue_.get();
    const auto start = Clock::now();
    const auto on_core = time_on_core();
    program();
    note_time(Clock::now() - start, time_on_core() - on_core);
  }

  // While another process has the leader's core, all threads stand still. A helper copes better there, so they swap.
  void note_time(Clock::duration passed, Clock::duration on_core) {
    passed_ += passed;
    on_core_ += on_core;
    if (passed_ < judged_work) return;
    if (on_core_ < passed_ * 3 / 4) leave_core(current_core());
    passed_ = on_core_ = {};
  }

  // They sleep while they are not needed. They share their queue's ownership, so nobody waits for their end either.
  void start_own_threads() {
    own_queue_ = std::make_shared<TaskQueue>(threads_);
    try {
      for (int64_t thread = 1; thread < threads_; thread++) std::thread(&TaskQueue::help, own_queue_, thread).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads, and the leader does their shares.
    }
  }

  const int64_t threads_;
  TaskQueue openmp_queue_;
  std::shared_ptr<TaskQueue> own_queue_;
  TaskQueue* queue_ = &openmp_queue_;  // that of the current program
  Clock::time_point window_end_, busy_until_;
  Clock::duration stalled_{}, passed_{}, on_core_{};
};

}  // namespace moonlet
