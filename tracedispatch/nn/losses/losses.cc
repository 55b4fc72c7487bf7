// What cross-entropy needs of a row of logits, which is read from memory once.

#include <cmath>

#include "native/call.h"
#include "native/functions.h"

namespace td::losses {
namespace {

struct Exponentials {
  float shift, total;
  bool has_finite_peak;
};

// Replaces a row by exp(row - shift). As in `jax.nn.logsumexp`, the shift is its maximum if that is finite.
Exponentials exponentiate(float* row, Index size) {
  std::fill(row + size, row + round_up(size, kLanes), -kInfinity);
  Vec peaks = splat(-kInfinity);
  for (Index i = 0; i < size; i += kLanes) peaks = larger(load(row + i), peaks);
  const float peak = largest(peaks);
  double total = 0;
  if (!std::isfinite(peak)) {
    for (Index i = 0; i < size; ++i) total += row[i] = std::exp(row[i]);
    return {0, float(total), false};
  }
  constexpr Index kTerms = 128 * kLanes;  // summed apart, for accuracy
  for (Index first = 0; first < size; first += kTerms) {
    Vec some = {};
    for (Index i = first; i < std::min(size, first + kTerms); i += kLanes) {
      const Vec each = exp_of_negative(load(row + i) - peak);
      store(row + i, each);
      some += each;
    }
    total += sum(some);
  }
  return {peak, float(total), true};
}

template <class Use>
void for_each_row(const Call& call, Use use) {
  const Buffer& logits = call.input(0);
  require(logits.is_real() && logits.shape.size() == 2 && logits.size() > 0,
          "the logits must be rows of reals");
  call.parallel_ranges(logits[0], logits[1], [&, size = logits[1]](Index first, Index last) {
    Scratch<> row(round_up(size, kLanes));
    for (Index index = first; index < last; ++index) {
      logits.read(index * size, size, row);
      use(index, row, exponentiate(row, size));
    }
  });
}

bool has_one_a_row(const Call& call, const Buffer& b, Type type) {
  return b.type == type && b.width == 4 && b.has_shape({call.input(0)[0]});
}

TD_KERNEL(logsumexp) {
  require(has_one_a_row(call, call.output(0), Type::kFloat32), "the result does not fit");
  for_each_row(call, [&](Index index, float*, Exponentials found) {
    static_cast<float*>(call.output(0).data)[index] = std::log(found.total) + found.shift;
  });
}

// Inputs: the logits, int32 labels, and the float32 cotangent. A label out of range picks nothing.
// Option: whether a row whose maximum is not finite gives NaN throughout, as a softmax does.
TD_KERNEL(cross_entropy_backward) {
  const Buffer &labels = call.input(1), &grads = call.input(2), &result = call.output(0);
  require(has_one_a_row(call, labels, Type::kSigned) && has_one_a_row(call, grads, Type::kFloat32) &&
              result.is_real() && result.shape == call.input(0).shape,
          "an array does not fit");
  const bool is_softmax = call.option(0, 0, 1);
  for_each_row(call, [&, size = result[1]](Index index, float* row, Exponentials found) {
    const float grad = static_cast<float*>(grads.data)[index];
    const float share = is_softmax && !found.has_finite_peak ? NAN : grad / found.total;
    for (Index i = 0; i < size; i += kLanes) store(row + i, load(row + i) * share);
    if (const Index label = static_cast<int32_t*>(labels.data)[index]; 0 <= label && label < size)
      row[label] -= grad;
    result.write(index * size, size, row);
  });
}

}  // namespace
}  // namespace td::losses
