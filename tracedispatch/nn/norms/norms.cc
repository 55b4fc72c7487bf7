// Layer norm and its gradient, a row at a time.

#include <cmath>

#include "native/call.h"

namespace td::norms {
namespace {

// Calls fn(index, count) for each vector of `size` elements. Only the last may have a count below kLanes.
template <class Fn>
TD_INLINE void along(Index size, Fn fn) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) fn(i, kLanes);
  if (i < size) fn(i, size - i);
}

// The mean of the vectors term(index, count).
template <class Fn>
TD_INLINE float mean_of(Index size, Fn term) {
  constexpr int kChains = 4;              // of additions, to hide the latency of each
  constexpr Index kTerms = 256 * kLanes;  // summed apart, so that the error does not grow with the row
  double total = 0;
  for (Index first = 0; first < size; first += kTerms) {
    const Index last = std::min(size, first + kTerms);
    Vec some[kChains] = {};
    Index i = first;
    for (; i + kChains * kLanes <= last; i += kChains * kLanes) {
      TD_UNROLL
      for (int chain = 0; chain < kChains; ++chain) some[chain] += term(i + chain * kLanes, kLanes);
    }
    along(last - i, [&](Index j, Index count) { some[0] += first_lanes(term(i + j, count), count, 0); });
    total += sum((some[0] + some[1]) + (some[2] + some[3]));
  }
  return float(total) / size;
}

// One row of floats, with room for a whole last vector.
struct Row : Scratch<> {
  explicit Row(Index size) : Scratch(round_up(size, kLanes)) {
    std::fill_n(+*this, round_up(size, kLanes), 0.f);
  }
  explicit Row(const Buffer& vector) : Row(vector.size()) { vector.read(0, vector.size(), *this); }
};

// Inputs: x [rows, size], the weight, and one more. Option: fast_variance. Number: epsilon.
struct Problem {
  explicit Problem(const Call& call)
      : x(call.input(0)), rows(x[0]), size(x[1]), is_fast(call.option(0, 0, 1)), epsilon(call.numbers.at(0)) {
    require(x.size() > 0 && is_like_x(x) && is_like_x(call.output(0)) && is_vector(call.input(1)),
            "an array does not fit");
  }
  bool is_like_x(const Buffer& b) const { return b.is_real() && b.has_shape({rows, size}); }
  bool is_vector(const Buffer& b) const { return b.is_real() && b.has_shape({size}); }

  struct Moments {
    float mean, variance, factor;
  };
  template <class T>
  TD_INLINE Moments moments(const T* row) const {
    const float mean = mean_of(size, [=](Index i, Index count) { return load(row + i, count); });
    const float squares = mean_of(size, [row, centre = is_fast ? 0 : mean](Index i, Index count) {
      const Vec centred = load(row + i, count) - centre;
      return centred * centred;
    });
    const volatile float square =
        is_fast ? mean * mean : 0;  // rounded, so that a constant row has no variance
    const float variance = squares - square;
    return {mean, variance, 1 / std::sqrt((variance < 0 ? 0 : variance) + epsilon)};
  }

  const Buffer& x;
  const Index rows, size;
  const bool is_fast;
  const float epsilon;
};

// The third input is the bias.
TD_KERNEL(layer_norm) {
  const Problem p(call);
  require(p.is_vector(call.input(2)), "the bias does not fit");
  call.parallel_ranges(p.rows, p.size, [&](Index first, Index last) {
    const Row weights(call.input(1)), biases(call.input(2));
    p.x.with_reals([&](auto* xs) {
      call.output(0).with_reals([&, size = p.size, weight = +weights, bias = +biases](auto* results) {
        for (Index row = first; row < last; ++row) {
          const auto* x = xs + row * size;
          const auto m = p.moments(x);
          along(size, [=, to = results + row * size](Index i, Index count) {
            prefetch_at(x + i, size);
            store(to + i, (load(x + i, count) - m.mean) * (m.factor * load(weight + i)) + load(bias + i),
                  count);
          });
        }
      });
    });
  });
}

// The third input is the cotangent. Results: x's, and [parts, 2, size] for the weight and the bias, to be
// summed.
TD_KERNEL(layer_norm_backward) {
  const Problem p(call);
  const Buffer& sums = call.output(1);
  const Index parts = sums[0];
  require(p.is_like_x(call.input(2)) && sums.is_real() && parts > 0 && sums.has_shape({parts, 2, p.size}),
          "a cotangent does not fit");
  call.parallel_for(parts, [&, each = ceil_div(p.rows, parts)](Index part) {
    const Index size = p.size, last = std::min(p.rows, (part + 1) * each);
    // The sums are taken over groups of rows first, which is more accurate than one long sum.
    const Row x_row(size), grad_row(size), weight_row(call.input(1));
    const Row dweight_of_group(size), dbias_of_group(size), dweight_of_part(size), dbias_of_part(size);
    float *x = x_row, *grad = grad_row, *weight = weight_row;
    float *dweight = dweight_of_group, *dbias = dbias_of_group;
    float *dweights = dweight_of_part, *dbiases = dbias_of_part;
    for (Index row = part * each; row < last; ++row) {
      p.x.read(row * size, size, x);
      call.input(2).read(row * size, size, grad);
      const auto m = p.moments(x);
      along(size, [=](Index i, Index) {
        const Vec normal = (load(x + i) - m.mean) * m.factor, g = load(grad + i);
        store(x + i, normal);
        store(dweight + i, load(dweight + i) + g * normal);
        store(dbias + i, load(dbias + i) + g);
        store(grad + i, g * load(weight + i));
      });
      const float slope = !p.is_fast || m.variance > 0 ? 1
                          : m.variance == 0            ? 0.5f
                                                       : 0;  // of max(0, variance)
      const float through_mean = mean_of(size, [=](Index i, Index) { return load(grad + i); });
      const float through_variance =
          slope * mean_of(size, [=](Index i, Index) { return load(grad + i) * load(x + i); });
      call.output(0).with_reals([&](auto* results) {
        along(size, [=, to = results + row * size](Index i, Index count) {
          store(to + i, m.factor * (load(grad + i) - through_mean - load(x + i) * through_variance), count);
        });
      });
      for (Index i = 0; (row % 128 == 127 || row == last - 1) && i < size; ++i)
        dweights[i] += std::exchange(dweight[i], 0.f), dbiases[i] += std::exchange(dbias[i], 0.f);
    }
    sums.write(2 * part * p.size, p.size, dweights);
    sums.write((2 * part + 1) * p.size, p.size, dbiases);
  });
}

}  // namespace
}  // namespace td::norms
