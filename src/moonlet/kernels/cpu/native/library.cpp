// The C interface that `library.py` loads. Nothing here depends on Python or on torch.
#include "attention.h"
#include "blend.h"
#include "convolution.h"
#include "embed.h"
#include "experts.h"
#include "feedback.h"
#include "indexer.h"
#include "interleave.h"
#include "linear.h"
#include "low_rank.h"
#include "packed_attention.h"
#include "quantize.h"
#include "recurrent.h"
#include "refine.h"
#include "rowwise.h"
#include "sample.h"
#include "sparse_attention.h"
#include "streams.h"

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

EXPORT const Op moonlet_add_norm = op<AddNorm>();
EXPORT const Op moonlet_attend_packed = op<PackedAttention>();
EXPORT const Op moonlet_attention = op<Attention>();
EXPORT const Op moonlet_blend_norm = op<BlendNorm>();
EXPORT const Op moonlet_causal_conv = op<CausalConv>();
EXPORT const Op moonlet_delta_rule = op<DeltaRule>();
EXPORT const Op moonlet_gate = op<Gate>();
EXPORT const Op moonlet_convolve = op<Convolve>();
EXPORT const Op moonlet_sample = op<Sample>();
EXPORT const Op moonlet_embed = op<Embed>();
EXPORT const Op moonlet_embed_packed = op<EmbedPacked>();
EXPORT const Op moonlet_experts = op<Experts>();
EXPORT const Op moonlet_interleave = op<Interleave>();
EXPORT const Op moonlet_linear = op<Linear>();
EXPORT const Op moonlet_low_rank = op<LowRank>();
EXPORT const Op moonlet_norm = op<Norm>();
EXPORT const Op moonlet_quantize = op<Quantize>();
EXPORT const Op moonlet_recode_fp8 = op<RecodeFp8>();
EXPORT const Op moonlet_refine = op<Refine>();
EXPORT const Op moonlet_rope = op<Rope>();
EXPORT const Op moonlet_round_group = op<RoundGroup>();
EXPORT const Op moonlet_route = op<Route>();
EXPORT const Op moonlet_shorten = op<Shorten>();
EXPORT const Op moonlet_situ = op<ApplySitu>();
EXPORT const Op moonlet_snake = op<Snake>();
EXPORT const Op moonlet_store_index_keys = op<StoreIndexKeys>();
EXPORT const Op moonlet_select_groups = op<SelectGroups>();
EXPORT const Op moonlet_sparse_attention = op<SparseAttention>();
EXPORT const Op moonlet_stream_norm = op<StreamNorm>();
EXPORT const Op moonlet_mix_streams = op<MixStreams>();
EXPORT const Op moonlet_add_to_streams = op<AddToStreams>();
EXPORT const Op moonlet_gate_by_match = op<GateByMatch>();
EXPORT const Op moonlet_store = op<Store>();
EXPORT const Op moonlet_tune = op<Tune>();
EXPORT const Op moonlet_cos_sin = op<CosSin>();

EXPORT const int64_t moonlet_lanes = lanes;
EXPORT const bool moonlet_prefers_shorts = prefers_shorts;
EXPORT const bool moonlet_has_dots = has_dots;

// Runs a program, which is a sequence of (Op, arguments).
EXPORT void moonlet_run(const char* program, int64_t size, int64_t threads) {
  thread_local std::unique_ptr<Team> team;
  if (!team || team->threads != threads) team = std::make_unique<Team>(threads);
  auto run_ops = [&] {
    for (const char* at = program; at < program + size;) {
      Op next = read<Op>(at);
      next.run(at + sizeof(Op), *team);
      at += sizeof(Op) + next.size;
    }
  };
  const bool is_single_op = size == 0 || size == (int64_t)sizeof(Op) + read<Op>(program).size;
  team->lead(run_ops, is_single_op);
}

// Whether this processor runs what a compiler's flag allows. Asked of the portable library, which runs anywhere.
EXPORT bool moonlet_supports(const char* flag) {
  [[maybe_unused]] auto is = [&](const char* name) { return std::strcmp(flag, name) == 0; };
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the wide registers. Older compilers lack some names.
#define FEATURE(name) if (is("-m" name)) return __builtin_cpu_supports(name)
  FEATURE("avx2"); FEATURE("fma"); FEATURE("avx512f"); FEATURE("avx512bw"); FEATURE("avx512dq"); FEATURE("avx512vl"); FEATURE("avx512vnni");
  unsigned eax = 0, ebx, ecx, edx;
  if (is("-mf16c")) return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & 1 << 29);
  if (is("-mavxvnni")) return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
#elif defined(__aarch64__) && defined(__linux__)
  if (is("-march=armv8.2-a+dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (is("-march=armv8.2-a+dotprod")) return true;
#endif
  return false;
}
