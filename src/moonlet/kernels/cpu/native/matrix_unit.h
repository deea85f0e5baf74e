// The instructions that multiply small matrices of bytes: Intel's AMX and Arm's i8mm.
//
// They are written as assembly, so that the library of the next lower instruction set can hold them and no other has
// to be built. `multiply` gives the same integers as `add_dots` does, for one group of a strip and several tokens.
// `panel_at(p)` is where a panel has that group, with a byte for each code.
#pragma once

#include "blocks.h"
#include "weight.h"

#if defined(__AVX512VNNI__) && defined(__linux__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define MOONLET_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace moonlet::amx {

// Linux saves a process's tiles only if it asks: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA.
inline bool permitted() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 24 & 3) == 3 && syscall(SYS_arch_prctl, 0x1023, 18) == 0;
}

INLINE void configure(const void* shapes) { asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory"); }
INLINE void release() { asm volatile("tilerelease"); }
template <int T> INLINE void zero() { asm volatile("tilezero %%tmm%c0" : : "i"(T)); }
template <int T> INLINE void load(const void* from, int64_t stride) { asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(T) : "memory"); }
template <int T> INLINE void store(void* to, int64_t stride) { asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(T) : "memory"); }
template <int Sums, int Signed, int Unsigned> INLINE void add_dots() { asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Signed), "i"(Unsigned)); }

}  // namespace moonlet::amx
#endif

#if defined(MOONLET_AMX)  // tests define it too, with a model of the instructions
#include <setjmp.h>
#include <signal.h>

namespace moonlet {

// Tiles 0 to 3 hold the panels' sums, 4 the activations, and 5 to 7 take turns with the weights. A group of a panel
// lies in memory as the instruction wants it: eight rows, with four inputs of each output.
class MatrixUnit {
 public:
  static constexpr int tokens = 16, fewest_tokens = 8;

  // torch shares these threads and sets up the tiles for itself, so their shapes cannot be left in place.
  MatrixUnit() {
    struct Shapes {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    alignas(64) static constexpr Shapes shapes{1, {}, {64, 64, 64, 64, group_size, 64, 64, 64}, {tokens, tokens, tokens, tokens, tokens, 8, 8, 8}};
    amx::configure(&shapes);
  }

  ~MatrixUnit() { amx::release(); }

  template <bool Wide, class AnyBlock, class PanelAt> INLINE void multiply(const AnyBlock* const* x, int64_t group, PanelAt panel_at, Ints (*dots)[strip_panels]) const {
    alignas(64) int8_t inputs[tokens][group_size];
    UNROLL for (int t = 0; t < tokens; t++) std::memcpy(inputs[t], x[t][group].values, group_size);
    amx::load<4>(inputs, group_size);
    add<0>(panel_at(0)), add<1>(panel_at(1)), add<2>(panel_at(2)), add<3>(panel_at(3));
    amx::store<0>(*dots, sizeof *dots), amx::store<1>(*dots + 1, sizeof *dots), amx::store<2>(*dots + 2, sizeof *dots), amx::store<3>(*dots + 3, sizeof *dots);
  }

  static bool usable() {
    static const bool found = amx::permitted() && survives_a_product();
    return found;
  }

 private:
  template <int Panel> static INLINE void add(const char* weights) {
    amx::zero<Panel>();
    amx::load<5 + Panel % 3>(weights, sizeof(Ints));
    amx::add_dots<Panel, 4, 5 + Panel % 3>();
  }

  // A processor or a hypervisor that refuses the shapes does so with a signal.
  static bool survives_a_product() {
    static sigjmp_buf refused;
    struct sigaction trap = {}, illegal, protection;
    trap.sa_handler = [](int) { siglongjmp(refused, 1); };
    sigaction(SIGILL, &trap, &illegal), sigaction(SIGSEGV, &trap, &protection);
    volatile bool survived = false;
    if (!sigsetjmp(refused, 1)) {
      const Block block{}, *x[tokens];
      std::fill_n(x, tokens, &block);
      Ints weights[group_size / 4] = {}, dots[tokens][strip_panels];
      MatrixUnit().multiply<true>(x, 0, [&](int) { return (const char*)weights; }, dots);
      survived = true;
    }
    sigaction(SIGILL, &illegal, nullptr), sigaction(SIGSEGV, &protection, nullptr);
    return survived;
  }
};

}  // namespace moonlet

#elif defined(__ARM_FEATURE_DOTPROD) && defined(__linux__) && __GNUC__ >= 10  // Clang calls itself 4
#include <sys/auxv.h>

namespace moonlet {

// `smmla` takes eight inputs of two tokens and of two outputs. Eight tokens' inputs stay in 16 registers for all of a
// group, beside a panel's 8 sums. With the shuffles that is 208 instructions, where `sdot` takes 256.
struct MatrixUnit {
  static constexpr int tokens = 8, fewest_tokens = 7;

  template <bool Wide, class AnyBlock, class PanelAt> INLINE void multiply(const AnyBlock* const* x, int64_t group, PanelAt panel_at, Ints (*dots)[strip_panels]) const {
    Ints inputs[tokens / 2][group_size / 8];
    UNROLL for (int pair = 0; pair < tokens / 2; pair++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const Ints a = read<Ints>(x[2 * pair][group].values + 16 * half), b = read<Ints>(x[2 * pair + 1][group].values + 16 * half);
        inputs[pair][2 * half] = lows(a, b), inputs[pair][2 * half + 1] = highs(a, b);
      }
    }
    UNROLL for (int p = 0; p < strip_panels; p++) {
      const char* at = panel_at(p);
      Ints sums[tokens / 2][2] = {};
      UNROLL for (int step = 0; step < group_size / 8; step++) {
        const int32_t flip = Wide ? 0x80808080 : 0;
        const Ints a = read<Ints>(at + 2 * step * sizeof(Ints)) ^ flip, b = read<Ints>(at + (2 * step + 1) * sizeof(Ints)) ^ flip;
        const Ints w[] = {vzip1q_s32(a, b), vzip2q_s32(a, b)};
        UNROLL for (int pair = 0; pair < tokens / 2; pair++)
          UNROLL for (int i = 0; i < 2; i++) asm(".arch_extension i8mm\nsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums[pair][i]) : "w"(inputs[pair][step]), "w"(w[i]));
      }
      UNROLL for (int pair = 0; pair < tokens / 2; pair++)
        dots[2 * pair][p] = lows(sums[pair][0], sums[pair][1]), dots[2 * pair + 1][p] = highs(sums[pair][0], sums[pair][1]);
    }
  }

  static bool usable() { return getauxval(AT_HWCAP2) & 1 << 13; }  // HWCAP2_I8MM

  static INLINE Ints lows(Ints a, Ints b) { return (Ints)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
  static INLINE Ints highs(Ints a, Ints b) { return (Ints)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }
};

}  // namespace moonlet

#else

namespace moonlet {

struct MatrixUnit {
  static constexpr int tokens = 0, fewest_tokens = 0;
  static bool usable() { return false; }
};

}  // namespace moonlet

#endif
