// GELU and its gradient, whose error function XLA is slow at. Arrays are flat.

#include "nn/activations/activations.h"

#include "native/call.h"

namespace td::activations {
namespace {

// result = fn(x), times `factor` if there is one.
template <class Fn>
void map(const Call& call, const Buffer* factor, Fn fn) {
  const Buffer &x = call.input(0), &result = call.output(0);
  for (const Buffer* each : {&x, factor, &result}) {
    require(!each || (each->is_real() && each->type == x.type && each->size() == x.size()),
            "an array does not fit");
  }
  call.parallel_ranges(ceil_div(x.size(), kLanes), kLanes, [&, size = x.size()](Index first, Index last) {
    x.with_reals([&](auto* from) {
      const auto by = static_cast<decltype(from)>(factor ? factor->data : nullptr),
                 to = static_cast<decltype(from)>(result.data);
      for (Index i = first * kLanes; i < last * kLanes; i += kLanes) {
        const Vec y = fn(load(from + i, size - i));
        store(to + i, by ? y * load(by + i, size - i) : y, size - i);
      }
    });
  });
}

// Option: whether it is the approximation by tanh.
TD_KERNEL(gelu) {
  if (call.option(0, 0, 1)) return map(call, nullptr, [](Vec x) { return x * gelu_tanh_cdf(x); });
  map(call, nullptr, [](Vec x) { return x * normal_cdf(x, bell(x)); });
}

// Inputs: x, and the cotangent.
TD_KERNEL(gelu_backward) {
  if (call.option(0, 0, 1)) return map(call, &call.input(1), [](Vec x) { return gelu_tanh_slope(x); });
  map(call, &call.input(1), [](Vec x) { return gelu_slope(x); });
}

}  // namespace
}  // namespace td::activations
