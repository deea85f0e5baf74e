// Reading a strip's weights as floats.
#pragma once

#include "codes.h"

namespace moonlet {

// `value` gives input `k` + `i` of a panel, from the unit `at` that starts with input `k`.
template <class Element> struct Unit {
  static constexpr int inputs = 1, bytes = sizeof(Element);
  Unit(const Weight&, Place) {}
  INLINE Floats value(const char* at, int, int64_t, int) const { return load((const Element*)at); }
};

template <> struct Unit<BFloat16> {
  static constexpr int inputs = 2, bytes = 4;
  Unit(const Weight&, Place) {}
  INLINE Floats value(const char* at, int, int64_t, int i) const {
    return (Floats)(i ? read<Words>(at) & 0xffff0000 : read<Words>(at) << 16);
  }
};

// Four units at a time. The scales are float32, and 256 times the true ones.
template <> struct Unit<E4M3> {
  static constexpr int inputs = 4, bytes = 4;
  const float* scales;
  int64_t shift;
  Unit(const Weight& weight, Place strip) : scales((const float*)strip.scales), shift(weight.coding.group_shift) {}
  INLINE Floats value(const char* at, int panel, int64_t k, int i) const {
    return load_256th((const E4M3*)at + i * lanes) * load(scales + (k >> shift) * strip_rows + panel * lanes);
  }
};

// The record of a strip whose codes have been spread to bytes. `Factors` follow it, [group][panel].
struct alignas(64) Scattered {
  const int16_t* g_idx[strip_panels];

  Factors* factors() const { return (Factors*)(this + 1); }
};

// The same for groups that are in order, and leave `g_idx` unused.
struct InOrder : Scattered {};

template <> struct Unit<InOrder> {
  static constexpr int inputs = 4, bytes = 4;
  const Scattered record;
  const Factors* factors;
  int64_t shift;
  Unit(const Weight& weight, Place strip) : record(*(const Scattered*)strip.scales), factors(((const Scattered*)strip.scales)->factors()), shift(weight.coding.group_shift) {}
  INLINE Floats value(const char* at, int panel, int64_t k, int i) const { return in_group(k >> shift, at, panel, i); }
  INLINE Floats in_group(int64_t index, const char* at, int panel, int i) const {
    const Factors& group = factors[index * strip_panels + panel];
    return (to_floats((Ints)(read<Words>(at) >> 8 * i & 255)) - group.zero) * group.scale - group.minimum;
  }
};

template <> struct Unit<Scattered> : Unit<InOrder> {
  using Unit<InOrder>::Unit;
  INLINE Floats value(const char* at, int panel, int64_t k, int i) const { return in_group(record.g_idx[panel][k + i], at, panel, i); }
};

// Calls `f` with a value of the type whose `Unit` reads a quantized weight.
template <class F> INLINE auto with_unit(const Weight& weight, F f) {
  return weight.type == Type::e4m3 ? f(E4M3{}) : weight.coding.g_idx_at ? f(Scattered{}) : f(InOrder{});
}

}  // namespace moonlet
