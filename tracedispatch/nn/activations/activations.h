// The activations that kernels apply, numbered as `BY_NAME` in operators.py.
#pragma once

#include "native/functions.h"

namespace td {

enum class Activation { kRelu, kRelu6, kSilu, kGelu, kGeluTanh, kCount };

TD_INLINE Vec relu(Vec x) { return x <= 0.f ? Vec{} : x; }
TD_INLINE Vec bell(Vec x) { return exp_of_negative(-0.5f * x * x); }

// (1 + tanh(u)) / 2 is sigmoid(2u), so this is twice the usual root of 2 / pi.
constexpr float kGeluRoot = 1.59576912f, kGeluCubic = 0.044715f;
TD_INLINE Vec gelu_tanh_cdf(Vec x) { return sigmoid(kGeluRoot * x * (1.f + kGeluCubic * x * x)); }

// Calls `use` with the activation as a function of a vector.
template <class Use>
TD_INLINE void with_activation(Activation activation, Use use) {
  switch (activation) {
    case Activation::kRelu: return use([](Vec x) { return relu(x); });
    case Activation::kRelu6: return use([](Vec x) { return x > 6.f ? splat(6) : relu(x); });
    case Activation::kSilu: return use([](Vec x) { return x * sigmoid(x); });
    case Activation::kGelu: return use([](Vec x) { return x * normal_cdf(x, bell(x)); });
    default: return use([](Vec x) { return x * gelu_tanh_cdf(x); });
  }
}

TD_INLINE Vec gelu_slope(Vec x) {
  const Vec height = bell(x);
  return normal_cdf(x, height) + x * height * 0.398942280f;
}

TD_INLINE Vec gelu_tanh_slope(Vec x) {
  const Vec cdf = gelu_tanh_cdf(x);
  return cdf + x * (cdf * (1.f - cdf) * kGeluRoot * (1.f + 3 * kGeluCubic * x * x));
}

}  // namespace td
