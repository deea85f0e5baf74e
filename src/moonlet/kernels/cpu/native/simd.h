// Everything that differs between instruction sets. The kernels are written once against these
// types and compiled into one library per set.
//
// The build forbids floating-point contraction, so the only fused operations are the calls to
// `fma`. A result therefore does not depend on which tile shape happened to compute it.
#pragma once

#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#ifndef UNROLL  // the emulated tests build much sooner without
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace moonlet {

#if defined(__AVX512BW__) || defined(MOONLET_WIDE_TILES)  // tests use the latter on processors without AVX-512
constexpr int lanes = 16, registers = 32;
#elif defined(__AVX2__)
constexpr int lanes = 8, registers = 16;
#elif defined(__aarch64__)
constexpr int lanes = 4, registers = 32;
#else
constexpr int lanes = 4, registers = 16;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Pairs = uint16_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(2 * lanes)));

struct Float16 { uint16_t bits; };
struct BFloat16 { uint16_t bits; };
struct E4M3 { int8_t bits; };
struct E8M0 { uint8_t bits; };

template <class T> INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T> INLINE void write(void* to, T value) { std::memcpy(to, &value, sizeof value); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b where either is NaN
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// Floats near 1.5 * 2^23 are one apart, so adding it rounds to nearest, ties to even.
constexpr float rounder = 12582912.0f;
INLINE Floats round(Floats x) { return (x + rounder) - rounder; }
INLINE Ints to_ints(Floats x) { return (Ints)(x + rounder) - (Ints)splat(rounder); }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

// `extend` loads a byte into each lane, and `load_shorts` two, as int16. `look_up` replaces every byte, which is below
// 16, by that entry of a table which `repeat_16_bytes` has made.
//
// Byte products: each 32-bit lane of `w` holds four unsigned bytes; `pair_products` multiplies them
// with the signed bytes of `x` into two 16-bit sums, and `join_pairs` adds those into one of 32 bits.
#if defined(__AVX512BW__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Halves narrow(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words extend(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Ints extend(const uint8_t* from) { return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
INLINE Ints extend(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
INLINE Halves extend_to_halves(const int8_t* from) { return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
INLINE Ints load_shorts(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes); }
INLINE Ints pair_products(Ints w, Ints x) { return (Ints)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE Ints join_pairs(Ints x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }

#elif defined(__AVX2__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Halves narrow(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Ints extend(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Ints extend(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Halves extend_to_halves(const int8_t* from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Ints load_shorts(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes); }
INLINE Ints pair_products(Ints w, Ints x) { return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE Ints join_pairs(Ints x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }

#else

using Bytes = int8_t __attribute__((vector_size(lanes)));
using Shorts = int16_t __attribute__((vector_size(2 * lanes)));

#ifdef __aarch64__  // GCC would widen these one lane at a time
INLINE Words extend(Halves x) { return vmovl_u16(x); }
INLINE Halves extend_to_halves(const int8_t* from) { return (Halves)vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))); }
INLINE Ints extend(const int8_t* from) { return vmovl_s16((int16x4_t)extend_to_halves(from)); }
INLINE Ints load_shorts(const int8_t* from) { return (Ints)vmovl_s8(vld1_s8(from)); }
#else
INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Halves extend_to_halves(const int8_t* from) { return (Halves)__builtin_convertvector(read<Bytes>(from), Shorts); }
INLINE Ints extend(const int8_t* from) { return __builtin_convertvector((Shorts)extend_to_halves(from), Ints); }
INLINE Ints load_shorts(const int8_t* from) {
  const Halves halves[] = {extend_to_halves(from), extend_to_halves(from + lanes)};
  return read<Ints>(halves);
}
#endif

INLINE Ints extend(const uint8_t* from) { return extend((const int8_t*)from) & 255; }

#ifdef __aarch64__
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats widen(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Halves narrow(Floats x) { return (Halves)vcvt_f16_f32(x); }
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

__attribute__((noinline, const)) inline Ints look_up(Ints table, Ints bytes) {
  for (size_t i = 0; i < sizeof bytes; i++) ((uint8_t*)&bytes)[i] = ((uint8_t*)&table)[((uint8_t*)&bytes)[i]];
  return bytes;
}

// float16 and float32 exponents differ by 112; multiplying by 2^112 also gets subnormals right.
INLINE Floats widen(Halves x) {
  Words bits = extend(x), size = bits & 0x7fff;
  Words infinite = (Words)(size >= 0x7c00) & 0x7f800000;
  return (Floats)((Words)((Floats)(size << 13) * 0x1p112f) | infinite | (bits & 0x8000) << 16);
}

// For NaN, or magnitudes up to 65504. Subnormal results are multiples of 2^-24.
INLINE Halves narrow(Floats x) {
  Floats size = abs(x);
  Words bits = (Words)size;
  Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words half = size < 0x1p-14f ? (Words)to_ints(size * 0x1p24f) : normal;
  half = size == size ? half : Words{} + 0x7e00;
  return __builtin_convertvector(half | ((Words)x >> 16 & 0x8000), Halves);
}
#endif

INLINE Ints pair_products(Ints w, Ints x) {
  using Signed = int16_t __attribute__((vector_size(4 * lanes)));
  return (Ints)(((Pairs)w & 255) * (Pairs)((Signed)((Pairs)x << 8) >> 8) + ((Pairs)w >> 8) * (Pairs)((Signed)x >> 8));
}
INLINE Ints join_pairs(Ints x) { return ((Ints)((Words)x << 16) >> 16) + (x >> 16); }

#endif

INLINE Ints repeat_16_bytes(const void* from) {
  Ints repeated;
  UNROLL for (size_t at = 0; at < sizeof repeated; at += 16) std::memcpy((char*)&repeated + at, from, 16);
  return repeated;
}

// The sums of an inner loop. On x86 they are spelled as instructions that update a register in
// place: left to itself, the compiler reorders and copies them until it has to spill. The copy
// is for an array's sake, which stays in memory if an instruction names one of its elements.
#ifdef __AVX2__
#define UPDATE(sum, instruction, ...) auto copy = sum; asm volatile(instruction : "+v"(copy) : __VA_ARGS__); sum = copy
INLINE void add_product(Floats& sum, Floats a, Floats b) { UPDATE(sum, "vfmadd231ps %2, %1, %0", "v"(a), "v"(b)); }
INLINE void add_ints(Ints& sum, Ints x) { UPDATE(sum, "vpaddd %1, %0, %0", "v"(x)); }
INLINE void add_pairs(Ints& sum, Ints x) { UPDATE(sum, "vpaddw %1, %0, %0", "v"(x)); }
INLINE Ints now(Ints x) { asm volatile("" : "+v"(x)); return x; }  // computed here, and not where it is first used
#else
INLINE Ints now(Ints x) { return x; }
INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
INLINE void add_ints(Ints& sum, Ints x) { sum += x; }
INLINE void add_pairs(Ints& sum, Ints x) { sum = (Ints)((Pairs)sum + (Pairs)x); }
#endif

// One instruction for all four byte products of a lane, where there is one. Arm's takes signed weights.
#if defined(__AVX512VNNI__)
constexpr bool has_dots = true, signed_dots = false;
INLINE void add_dots(Ints& sum, Ints w, Ints x) { UPDATE(sum, "vpdpbusd %2, %1, %0", "v"(w), "v"(x)); }
#elif defined(__AVXVNNI__)
constexpr bool has_dots = true, signed_dots = false;
INLINE void add_dots(Ints& sum, Ints w, Ints x) { UPDATE(sum, "%{vex%} vpdpbusd %2, %1, %0", "v"(w), "v"(x)); }
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool has_dots = true, signed_dots = true;
INLINE void add_dots(Ints& sum, Ints w, Ints x) { sum = vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
#else
#ifdef MOONLET_WIDE_TILES
constexpr bool has_dots = true, signed_dots = false;
#else
constexpr bool has_dots = false, signed_dots = false;
#endif
INLINE void add_dots(Ints& sum, Ints w, Ints x) { add_ints(sum, join_pairs(pair_products(w, x))); }
#endif

// The four activations that every lane multiplies. Arm's instruction takes them from one lane of a register, which
// saves a load that repeats them and would occupy a vector unit. That load reads four more bytes, which must exist.
#ifdef __ARM_FEATURE_DOTPROD
INLINE int8x8_t load_four(const int8_t* from) { return vld1_s8(from); }
INLINE void add_dots(Ints& sum, Ints w, int8x8_t x) { sum = vdotq_lane_s32(sum, (int8x16_t)w, x, 0); }
#else
INLINE Ints load_four(const int8_t* from) { return splat(read<int32_t>(from)); }
#endif

// Both int16 products of a lane. x86 does twice as many of them in an instruction as it does of float32; Arm does not.
#if defined(__AVX512VNNI__)
INLINE void add_short_dots(Ints& sum, Ints w, Ints x) { UPDATE(sum, "vpdpwssd %2, %1, %0", "v"(w), "v"(x)); }
#elif defined(__AVXVNNI__)
INLINE void add_short_dots(Ints& sum, Ints w, Ints x) { UPDATE(sum, "%{vex%} vpdpwssd %2, %1, %0", "v"(w), "v"(x)); }
#elif defined(__AVX512BW__)
INLINE void add_short_dots(Ints& sum, Ints w, Ints x) { add_ints(sum, (Ints)_mm512_madd_epi16((__m512i)w, (__m512i)x)); }
#elif defined(__AVX2__)
INLINE void add_short_dots(Ints& sum, Ints w, Ints x) { add_ints(sum, (Ints)_mm256_madd_epi16((__m256i)w, (__m256i)x)); }
#else
INLINE void add_short_dots(Ints& sum, Ints w, Ints x) {
  sum += ((Ints)((Words)w << 16) >> 16) * ((Ints)((Words)x << 16) >> 16) + (w >> 16) * (x >> 16);
}
#endif

// Several vectors times one, each into its own sum. Where that takes two instructions, a pair of products comes before
// its two additions: Zen's ports then fill a twentieth better than if they alternate.
template <int Count, class Multiply, class Add> INLINE void add_in_twos(Ints (&sums)[Count], const Ints (&w)[Count], Multiply multiply, Add add) {
  UNROLL for (int i = 0; i < Count; i += 2) {
    const Ints first = now(multiply(w[i])), second = i + 1 < Count ? now(multiply(w[i + 1])) : Ints{};
    add(sums[i], first);
    if (i + 1 < Count) add(sums[i + 1], second);
  }
}

template <int Count> INLINE void add_short_dots(Ints (&sums)[Count], const Ints (&w)[Count], Ints x) {
#if defined(__AVX2__) && !defined(__AVX512BW__) && !defined(__AVXVNNI__)
  add_in_twos(sums, w, [&](Ints each) { return (Ints)_mm256_madd_epi16((__m256i)each, (__m256i)x); }, [](Ints& sum, Ints y) { add_ints(sum, y); });
#else
  UNROLL for (int i = 0; i < Count; i++) add_short_dots(sums[i], w[i], x);
#endif
}

// Four inputs of narrow codes. Without a dot instruction, each lane keeps two sums of 16 bits, which may wrap around.
template <int Count, class Four> INLINE void add_narrow_dots(Ints (&sums)[Count], const Ints (&w)[Count], Four x) {
  if constexpr (has_dots) {
    UNROLL for (int i = 0; i < Count; i++) add_dots(sums[i], w[i], x);
  } else {
    add_in_twos(sums, w, [&](Ints each) { return pair_products(each, x); }, [](Ints& sum, Ints y) { add_pairs(sum, y); });
  }
}

#if defined(__AVX2__) || defined(MOONLET_WIDE_TILES)
constexpr bool prefers_shorts = true;
#else
constexpr bool prefers_shorts = false;
#endif

// Tells the core that this is a spin loop, so that it favours its other hardware thread.
INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Keeps a pointer in a register of its own. The compiler would derive it from others, and load those again and again.
template <class T> INLINE T* in_register(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Loading a value again is cheaper than the register that the compiler would keep it in.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// x * factor as int16, which it must fit.
INLINE Halves to_shorts(Floats x, float factor) { return __builtin_convertvector((Words)fma(x, splat(factor), splat(rounder)), Halves); }

// Of each 32 bits at `a` and at `b`, `a` gets both low halves and `b` both high ones.
template <class Unsigned> INLINE void interleave_halves(void* a, void* b) {
  const Unsigned x = read<Unsigned>(a), y = read<Unsigned>(b);
  write(a, (x & 0xffff) | y << 16);
  write(b, x >> 16 | (y & 0xffff0000));
}

// 32 integers that fit a byte each.
INLINE void store_bytes(int8_t* to, const Ints (&x)[32 / lanes]) {
#if defined(__AVX512BW__)
  UNROLL for (int v = 0; v < 2; v++) write(to + 16 * v, _mm512_cvtepi32_epi8((__m512i)x[v]));
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  write(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));  // packing keeps to each half
#else
  int32_t ints[32];
  std::memcpy(ints, x, sizeof ints);
  for (int i = 0; i < 32; i++) to[i] = ints[i];
#endif
}

INLINE int32_t sum_of_32_bytes(const int8_t* bytes) {
#ifdef __AVX2__
  // The instruction adds up unsigned bytes in eights, so each is raised by 128 first.
  const __m256i eights = _mm256_sad_epu8(read<__m256i>(bytes) ^ _mm256_set1_epi8(-128), __m256i{});
  const __m128i halves = _mm256_castsi256_si128(eights) + _mm256_extracti128_si256(eights, 1);
  return halves[0] + halves[1] - 32 * 128;
#else
  return std::accumulate(bytes, bytes + 32, 0);
#endif
}

INLINE Ints load_shorts(const int16_t* from) { return read<Ints>(from); }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const Float16* from) { return widen(read<Halves>(from)); }
INLINE Floats load(const BFloat16* from) { return (Floats)(extend(read<Halves>(from)) << 16); }
INLINE Floats load(const int8_t* from) { return to_floats(extend(from)); }
INLINE Floats load(const E8M0* from) { return (Floats)(extend(&from->bits) << 23); }  // the least, 2^-127, gives 0

// An e4m3 has the bits of a float16 that is 256 times smaller, subnormals included. NaN gives 480.
INLINE Floats load_256th(const E4M3* from) { return widen(extend_to_halves(&from->bits) << 7 & 0xbf80); }
INLINE Floats load(const E4M3* from) { return load_256th(from) * 256; }

INLINE void store(float* to, Floats x) { write(to, x); }
INLINE void store(Float16* to, Floats x) { write(to, narrow(min(splat(65504.0f), max(splat(-65504.0f), x)))); }

// To the nearest, ties to even. Adding 2^20 times a value's power of two leaves it three bits after the first.
INLINE void store(E4M3* to, Floats x) {
  const Floats size = min(splat(448.0f), abs(x)), large = (Floats)((Words)max(size, splat(0x1p-6f)) & 0x7f800000) * 0x1p20f;
  const Halves half = narrow((size + large - large) * (1.0f / 256));
  for (int i = 0; i < lanes; i++) to[i].bits = (half[i] >> 7 & 127) | (x[i] != x[i] ? 127 : 0) | (x[i] < 0 ? 128 : 0);
}

// The first `count` lanes, for the end of a row. The other lanes load as zero.
template <class Element> INLINE Floats load(const Element* from, int64_t count) {
  if (count >= lanes) return load(from);
  Element some[lanes] = {};
  if (count) std::memcpy(some, from, count * sizeof(Element));
  return load(some);
}

INLINE void store(float* to, Floats x, int64_t count) {
  if (count >= lanes) store(to, x);
  else std::memcpy(to, &x, count * sizeof(float));
}

template <int Distance, int... Lane> INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance = lanes / 2, class Combine> INLINE float across(Floats x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x, std::make_integer_sequence<int, lanes>()));
  if constexpr (Distance == 1) return x[0];
  else return across<Distance / 2>(x, combine);
}

INLINE float sum_of(Floats x) { return across(x, [](Floats a, Floats b) { return a + b; }); }
INLINE float max_of(Floats x) { return across(x, [](Floats a, Floats b) { return max(a, b); }); }

}  // namespace moonlet
