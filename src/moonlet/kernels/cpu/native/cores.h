// Which core a thread is on. Only Linux tells that, and lets a thread move.
#pragma once

#include <sched.h>
#include <time.h>

#include <chrono>
#include <cstring>

namespace moonlet {

#ifdef __linux__

inline int current_core() { return sched_getcpu(); }

// Since version 6.2, Linux holds a thread to the cores that it last asked for, even when its container is given others.
// So a thread asks for all cores, and names them only if that gives it more than it had, as it does a pinned rank.
inline void restore_cores(const cpu_set_t& allowed) {
  cpu_set_t all, granted;
  std::memset(&all, 0xff, sizeof all);
  const bool is_granted = sched_setaffinity(0, sizeof all, &all) == 0 && sched_getaffinity(0, sizeof granted, &granted) == 0;
  if (!is_granted || !CPU_EQUAL(&granted, &allowed)) sched_setaffinity(0, sizeof allowed, &allowed);
}

// Moves this thread to another of the cores that it may use, if there is one. It is free to come back afterwards.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) restore_cores(allowed);
}

#else

inline int current_core() { return -1; }
inline void leave_core(int) {}

#endif

// How long this thread has had a core.
inline std::chrono::nanoseconds time_on_core() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace moonlet
