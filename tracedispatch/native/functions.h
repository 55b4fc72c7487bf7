// Elementary functions of vectors, good to a few units in the last place. Each passes a NaN on.
#pragma once

#include "native/simd.h"

namespace td {

// Coefficients from the constant up.
template <class... Rest>
TD_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

// For x <= 0. It is 2^n e^r, where n is whole and |r| <= log(2) / 2. A result below 2^-126 is 0, as in XLA.
TD_INLINE Vec exp_of_negative(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  const Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r =
      x - n * 0.693359375f + n * 2.12194440e-4f;  // log(2) in two parts, of which the first is exact
  const Vec fitted =
      polynomial(r, 1.f, 1.f, 0.499999886f, 0.166665184f, 0.0416695376f, 0.00836891947f, 0.00137511148f);
  return x < -87.3365f ? Vec{} : fitted * Vec((Bits(shifted) + 127) << 23);
}

TD_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_of_negative(-magnitude(x));
  return (x < 0.f ? e : splat(1)) / (1.f + e);
}

TD_INLINE Vec tanh(Vec x) {
  const Vec e = exp_of_negative(-2.f * magnitude(x)), far = (1.f - e) / (1.f + e);
  const Vec near = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return magnitude(x) < 0.25f ? near : x < 0.f ? -far : far;
}

// The standard normal distribution function, given bell = exp(-x² / 2).
// It uses erfc(z) = exp(-z²) t Q(t) for t = 1 / (1 + z / 2), where Q is a least-squares fit for z up to 10.4.
TD_INLINE Vec normal_cdf(Vec x, Vec bell) {
  const Vec t = 1.f / (1.f + 0.353553391f * magnitude(x));
  const Vec q = polynomial(t, 0.28208196f, 0.282461188f, 0.242423229f, 0.205592892f, -0.0339713827f,
                           0.28937697f, -0.497607816f, 0.289832968f, -0.060190059f);
  const Vec tail = 0.5f * bell * t * q;
  return x < 0.f ? tail : 1.f - tail;
}

}  // namespace td
