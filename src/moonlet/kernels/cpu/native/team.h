// How an op hands its work to the threads.
//
// Only the thread that called the library runs an op's `run`. It cuts the work into tasks, which any thread may do, in
// any order. So a task must not depend on who does it, and takes its `private_floats` for itself.
#pragma once

#include <vector>

#include "op.h"
#include "thread_pool.h"

namespace moonlet {

// The buffers that an op's tasks have in common. They outlive a program, so that they are reused.
struct Commons {
  enum Slot { inputs, hidden, hidden_inputs, grouping, slots };

  Buffer buffers[slots];
};

class Team {
 public:
  const int64_t threads;

  explicit Team(int64_t threads) : threads(threads), pool_(threads) {}

  // Calls `program`, which runs ops. Outside it, their tasks may all be left to this thread.
  template <class Program> void lead(Program program, bool is_single_op = false) { pool_.lead(program, is_single_op); }

  // Returns when `f(task)` has been called for every task. A thread starts on a run of tasks of its own, so that it
  // reads memory in order and can fetch ahead.
  template <class F> void each(int64_t tasks, F f) {
    pool_.run({[](void* closure, int64_t task) { (*(F*)closure)(task); }, &f}, tasks);
  }

  // The same for small tasks of equal cost, which are not worth claiming one by one.
  template <class F> void evenly(int64_t tasks, F f) {
    const int64_t runs = std::clamp(tasks / least_run, std::min(tasks, threads), runs_per_thread * threads);
    each(runs, [&](int64_t run) {
      const int64_t end = tasks * (run + 1) / runs;
      for (int64_t task = tasks * run / runs; task < end; task++) f(task);
    });
  }

  template <class T> T* shared(Commons::Slot slot, int64_t count) { return (T*)commons_.buffers[slot].reserve(count * sizeof(T)); }

 private:
  static constexpr int64_t least_run = 8, runs_per_thread = 8;

  Commons commons_;
  ThreadPool pool_;
};

}  // namespace moonlet
