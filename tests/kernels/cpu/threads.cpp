// Checks of how tasks reach the threads. `test_threads.py` runs the one that the argument names.
#include <cstdio>
#include <future>
#include <map>
#include <numeric>
#include <string>

#include "../../../src/moonlet/kernels/cpu/native/team.h"

using namespace moonlet;

template <class F> Job job_of(F& f) {
  return {[](void* closure, int64_t task) { (*(F*)closure)(task); }, &f};
}

// Each job reads what other tasks wrote in the job before, in memory that is not atomic, and counts its own calls.
bool tasks_run_once_and_in_order_of_their_jobs() {
  bool is_right = true;
  for (int64_t threads : {1, 2, 3, 11}) {
    Team team(threads);
    std::vector<int64_t> before(200), after(200);
    for (int64_t job = 0; job < 1500; job += 3) {
      team.lead([&] {
        for (int64_t round = job; round < job + 3; round++) {
          const int64_t tasks = round * 7 % 200;
          std::fill(after.begin(), after.end(), 0);
          auto add = [&](int64_t task) {
            if (task % 50 == 1 && round % 20 == 0) std::this_thread::yield();  // lets helpers in, even on one core
            after[task] += before[199 - task] + 1;
          };
          if (round % 2) team.each(tasks, add);
          else team.evenly(tasks, add);
          for (int64_t task = 0; task < 200; task++) is_right &= after[task] == (task < tasks ? before[199 - task] + 1 : 0);
          before.swap(after);
        }
      });
    }
  }
  return is_right;
}

bool helpers_that_never_come_are_not_waited_for() {
  TaskQueue queue(12);
  std::vector<int64_t> done, wanted(100);
  auto note = [&](int64_t task) { done.push_back(task); };
  queue.run(job_of(note), 100);
  std::iota(wanted.begin(), wanted.end(), 0);
  return done == wanted;
}

// The helper's first task ends only after all others, the rest of its share included. The leader goes on only once the
// helper has that task, so this also hangs if a sleeping helper is not woken, or if the leader is not.
bool a_stuck_helper_keeps_only_its_task() {
  constexpr int64_t tasks = 40;
  TaskQueue queue(2);
  std::thread helper(&TaskQueue::help, &queue, 1);
  const auto leader = std::this_thread::get_id();
  auto outlast_spinning = [] { std::this_thread::sleep_for(std::chrono::milliseconds(5)); };
  std::promise<void> stuck, rest_done;
  int64_t by_leader = 0, by_helper = 0;
  auto work = [&](int64_t) {
    if (std::this_thread::get_id() == leader) {
      if (by_leader == 0) stuck.get_future().wait();
      if (++by_leader == tasks - 1) rest_done.set_value();
    } else {
      stuck.set_value();
      rest_done.get_future().wait();
      outlast_spinning();
      by_helper++;
    }
  };
  outlast_spinning();
  queue.run(job_of(work), tasks);
  const bool is_right = by_leader == tasks - 1 && by_helper == 1;
  queue.close();
  helper.join();
  return is_right;
}

// The two tasks of a job wait for each other, so one thread alone would hang.
bool a_team_has_helpers() {
  Team team(2);
  std::atomic<int> started{0};
  for (int program = 1; program <= 3; program++) {
    team.lead([&] {
      team.each(2, [&](int64_t) {
        started++;
        while (started < 2 * program) std::this_thread::yield();
      });
    });
  }
  return started == 6;
}

// A thread that may use all cores, then one that is pinned to all but one of them, and so on down to a single core.
bool a_thread_that_leaves_its_core_keeps_its_affinity() {
#ifdef __linux__
  cpu_set_t before, after;
  sched_getaffinity(0, sizeof before, &before);
  for (int cores = CPU_COUNT(&before); cores > 0; cores--) {
    const int core = current_core();
    leave_core(core);
    sched_getaffinity(0, sizeof after, &after);
    if (!CPU_EQUAL(&before, &after)) return false;
    CPU_CLR(core, &before);
    sched_setaffinity(0, sizeof before, &before);
  }
#endif
  return true;
}

int main(int, char** arguments) {
#define CHECK(name) {#name, name}
  const std::map<std::string, bool (*)()> checks = {
      CHECK(tasks_run_once_and_in_order_of_their_jobs), CHECK(helpers_that_never_come_are_not_waited_for),
      CHECK(a_stuck_helper_keeps_only_its_task), CHECK(a_team_has_helpers),
      CHECK(a_thread_that_leaves_its_core_keeps_its_affinity)};
  return !checks.at(arguments[1])();
}
