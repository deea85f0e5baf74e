// Reading a strip's weights as floats.
#pragma once

#include "codes.h"
#include "fp8.h"

namespace moonlet {

// The few inputs from `k` on that a loop takes at a time. `value` gives the `i`th of them, for a panel whose unit is `at`.
template <class Element> struct Unit {
  static constexpr int inputs = 1, bytes = sizeof(Element);
  INLINE Unit(const Weight&, Place, int64_t) {}
  INLINE Floats value(const char* at, int, int) const { return load((const Element*)at); }
};

template <> struct Unit<BFloat16> {
  static constexpr int inputs = 2, bytes = 4;
  INLINE Unit(const Weight&, Place, int64_t) {}
  INLINE Floats value(const char* at, int, int i) const { return (Floats)(i ? read<Words>(at) & 0xffff0000 : read<Words>(at) << 16); }
};

// The scales are float32, and 256 times the true ones.
template <> struct Unit<E4M3> {
  static constexpr int inputs = 8, bytes = 8;
  const float* scales;
  INLINE Unit(const Weight& weight, Place strip, int64_t k) : scales((const float*)strip.scales + (k >> weight.coding.group_shift) * strip_rows) {}
  INLINE Floats value(const char* at, int panel, int i) const { return load_256th((const E4M3*)at + i * lanes) * load(scales + panel * lanes); }
};

template <> struct Unit<RecodedFp8> : Unit<E4M3> {
  using Unit<E4M3>::Unit;
  INLINE Floats value(const char* at, int panel, int i) const {
    const Ints two = RecodedFp8::two(at, i / 2);
    return to_floats((i % 2 ? two : (Ints)((Words)two << 16)) >> 16) * load(scales + panel * lanes);
  }
};

// The record of a strip whose codes have been spread to bytes. `Factors` follow it, [group][panel].
struct alignas(64) SpreadRecord {
  const int16_t* g_idx[strip_panels];  // if the groups are scattered

  Factors* factors() const { return (Factors*)(this + 1); }
};

struct InOrder {};
struct Scattered {};

INLINE Floats weight_of(const char* bytes, int i, const Factors& group) {
  return (to_floats((Ints)(read<Words>(bytes) >> 8 * i & 255)) - group.zero) * group.scale - group.minimum;
}

template <> struct Unit<InOrder> {
  static constexpr int inputs = 4, bytes = 4;
  const Factors* group;
  INLINE Unit(const Weight& weight, Place strip, int64_t k)
      : group(((const SpreadRecord*)strip.scales)->factors() + (k >> weight.coding.group_shift) * strip_panels) {}
  INLINE Floats value(const char* at, int panel, int i) const { return weight_of(at, i, group[panel]); }
};

template <> struct Unit<Scattered> {
  static constexpr int inputs = 4, bytes = 4;
  const SpreadRecord* record;
  int64_t k;
  INLINE Unit(const Weight&, Place strip, int64_t k) : record((const SpreadRecord*)strip.scales), k(k) {}
  INLINE Floats value(const char* at, int panel, int i) const {
    return weight_of(at, i, record->factors()[record->g_idx[panel][k + i] * strip_panels + panel]);
  }
};

// Calls `f` with a value of the type whose `Unit` reads a quantized weight.
template <class F> INLINE auto with_unit(const Weight& weight, F f) {
  return weight.type == Type::e4m3 ? f(E4M3{}) : weight.coding.g_idx_at ? f(Scattered{}) : f(InOrder{});
}

}  // namespace moonlet
