// This machine's ceilings, as one line of JSON. `machine.py` builds it for the processor at hand.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>

#include "../src/moonlet/kernels/cpu/native/simd.h"

using namespace moonlet;

// The best rate over several runs of `work`, which every thread does and which returns its amount.
template <class Work> double best_rate(Work work) {
  double best = 0;
  for (int run = 0; run < 8; run++) {
    double amount = 0, start = omp_get_wtime();
#pragma omp parallel reduction(+ : amount)
    amount += work();
    best = std::max(best, amount / (omp_get_wtime() - start));
  }
  return best;
}

volatile float sink;

template <int Streams, int Ahead> double read_rate(const char* data, int64_t size) {
  return best_rate([&] {
    const int64_t length = size / omp_get_num_threads() / Streams / 4096 * 4096 - 4096;
    const char* mine = data + omp_get_thread_num() * Streams * length;
    Ints seen{};
    for (int64_t at = 0; at < length; at += 64) {
      UNROLL for (int stream = 0; stream < Streams; stream++) {
        __builtin_prefetch(mine + stream * length + at + Ahead);
        seen |= read<Ints>(mine + stream * length + at);
      }
    }
    sink = seen[0];
    return Streams * length;
  });
}

// Twelve independent chains hide the latency of `step`, which does `operations` for each lane.
template <class Vector, class Step> double compute_rate(int operations, Step step) {
  return best_rate([&] {
    constexpr int64_t rounds = 10'000'000;
    Vector sums[12], x = __builtin_convertvector(splat(sink), Vector);
    UNROLL for (int i = 0; i < 12; i++) sums[i] = x + (short)i;
    for (int64_t round = 0; round < rounds; round++) UNROLL for (Vector& sum : sums) sum = step(sum, x);
    UNROLL for (Vector& sum : sums) sink = sum[0];
    return 12.0 * rounds * lanes * operations;
  });
}

int main() {
  const int64_t size = 1 << 30;
  char* data = (char*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, size);
  double bytes = std::max({read_rate<1, 1024>(data, size), read_rate<4, 256>(data, size), read_rate<4, 1024>(data, size),
                           read_rate<8, 256>(data, size), read_rate<8, 1024>(data, size)});
  double floats = compute_rate<Floats>(2, [](Floats sum, Floats x) { return fma(x, x, sum); });
  double integers = compute_rate<Ints>(8, [](Ints sum, Ints x) { return add_dots(sum, sum, x), sum; });
  double shorts = compute_rate<Ints>(4, [](Ints sum, Ints x) { return add_short_dots(sum, sum, x), sum; });
  // Without a dot instruction, the products of int4 are summed in 16 bits, which saves one step in three.
  double nibbles = has_dots ? integers : compute_rate<Ints>(8, [](Ints sum, Ints x) { return add_pairs(sum, pair_products(sum, x)), sum; });
  std::printf("{\"bytes\": %g, \"16-bit\": %g, \"float32\": %g, \"int8\": %g, \"int4\": %g}\n", bytes, prefers_shorts ? shorts : floats, floats, integers, nibbles);
}
