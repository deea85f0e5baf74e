// The C interface that `library.py` loads. Nothing here depends on Python or on torch.
#include "attention.h"
#include "experts.h"
#include "interleave.h"
#include "linear.h"
#include "quantize.h"
#include "refine.h"
#include "rowwise.h"

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_thread_num() { return 0; }
static int omp_get_num_threads() { return 1; }
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace moonlet;

struct Op {
  void (*run)(const char* arguments, Team&);
  int64_t size;  // of the arguments
};

template <class Arguments> constexpr Op op() {
  return {[](const char* arguments, Team& team) { read<Arguments>(arguments).run(team); }, sizeof(Arguments)};
}

EXPORT const Op moonlet_attention = op<Attention>();
EXPORT const Op moonlet_embed = op<Embed>();
EXPORT const Op moonlet_experts = op<Experts>();
EXPORT const Op moonlet_interleave = op<Interleave>();
EXPORT const Op moonlet_linear = op<Linear>();
EXPORT const Op moonlet_norm = op<Norm>();
EXPORT const Op moonlet_quantize = op<Quantize>();
EXPORT const Op moonlet_refine = op<Refine>();
EXPORT const Op moonlet_rope = op<Rope>();
EXPORT const Op moonlet_route = op<Route>();
EXPORT const Op moonlet_shorten = op<Shorten>();
EXPORT const Op moonlet_store = op<Store>();
EXPORT const Op moonlet_cos_sin = op<CosSin>();

EXPORT const int64_t moonlet_lanes = lanes;
EXPORT const bool moonlet_prefers_shorts = prefers_shorts;

// Runs a program, a sequence of (Op, arguments), in one parallel region.
EXPORT void moonlet_run(const char* program, int64_t size, int64_t threads) {
  thread_local Commons commons_by_caller;
  Commons& commons = commons_by_caller;
  commons.prepare(threads);
#pragma omp parallel num_threads(threads)
  {
    Team team(commons, omp_get_thread_num(), omp_get_num_threads());
    for (const char* at = program; at < program + size;) {
      Op next = read<Op>(at);
      next.run(at + sizeof(Op), team);
      at += sizeof(Op) + next.size;
    }
  }
}

// Asked of the portable library, which runs anywhere. The builtin also checks that the operating
// system saves the wide registers. Every processor with AVX2 and FMA has F16C.
EXPORT bool moonlet_supports(const char* instruction_set) {
  auto is = [&](const char* name) { return std::strcmp(instruction_set, name) == 0; };
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned eax = 0, ebx, ecx, edx;
  if (is("avx2")) return avx2;
  if (is("avx2_vnni")) return avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (is("neon_dot")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (is("neon_dot")) return true;
#endif
  return is("portable");
}
