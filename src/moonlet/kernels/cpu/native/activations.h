// Vector exp and the activation functions, each within a few float32 roundings unless it says otherwise.
#pragma once

#include "simd.h"

namespace moonlet {

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where the Taylor series to r^6 is within 2e-7.
// Exactly 1 at 0 and exactly 0 below -87, which attention's masking relies on. NaN stays NaN.
INLINE Floats exp(Floats x) {
  Floats bounded = min(splat(88.0f), x);
  Floats shifted = fma(bounded, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
  // ln(2) in two parts; the first is short enough for its product with n to be exact.
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, r, splat(term));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// 2^x for x <= 0, within 4e-6, for results that are then rounded to int16. Exactly 0 from -127 down. NaN stays NaN.
INLINE Floats rough_exp2(Floats x) {
  Floats bounded = max(splat(-127.0f), x), shifted = bounded + (rounder + 127), r = bounded - (shifted - (rounder + 127));
  Floats series = splat(9.5828e-3f);  // a minimax fit on [-1/2, 1/2]
  UNROLL for (float term : {5.59064e-2f, 0.24024099f, 0.69312419f, 1.0f}) series = fma(series, r, splat(term));
  return series * (Floats)((Words)shifted << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957691 is 2 * sqrt(2 / pi).
INLINE Floats gelu_tanh(Floats x) { return x / (1.0f + exp(-1.5957691f * x * fma(0.044715f * x, x, splat(1.0f)))); }

// erfc by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7.
INLINE Floats gelu(Floats x) {
  Floats z = abs(x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Floats series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

enum class Activation : int64_t { none, silu, gelu, gelu_tanh };

// Several vectors at once, so that their long chains of dependent steps overlap.
template <int Count> INLINE void activate(Activation activation, Floats (&x)[Count]) {
  auto apply = [&](auto f) { UNROLL for (Floats& each : x) each = f(each); };
  if (activation == Activation::silu) apply([](Floats each) { return silu(each); });
  if (activation == Activation::gelu) apply([](Floats each) { return gelu(each); });
  if (activation == Activation::gelu_tanh) apply([](Floats each) { return gelu_tanh(each); });
}

}  // namespace moonlet
