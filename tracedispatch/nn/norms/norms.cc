// Layer norm and its gradient, a row at a time.

#include <cmath>

#include "native/call.h"

namespace td::norms {
namespace {

// One row of floats, with zeros up to a whole vector.
struct Row {
  explicit Row(Index size) : size(size), data(round_up(size, kLanes)) {
    std::fill_n(+data, round_up(size, kLanes), 0.f);
  }
  Row(const Buffer& vector) : Row(vector.size()) { read(vector, 0); }
  void read(const Buffer& from, Index row) { from.read(row * size, size, data); }
  Vec operator[](Index i) const { return load(data + i); }

  template <class Fn>
  TD_INLINE float mean(Fn term) const {
    constexpr Index kTerms = 64 * kLanes;  // summed apart, so that the error does not grow with the row
    double total = 0;
    for (Index first = 0; first < size; first += kTerms) {
      Vec some = {};
      for (Index i = first; i < std::min(size, first + kTerms); i += kLanes)
        some += first_lanes(term(i), size - i, 0);
      total += sum(some);
    }
    return float(total) / size;
  }
  template <class Fn>
  TD_INLINE void assign(Fn value) {
    for (Index i = 0; i < size; i += kLanes) store(data + i, first_lanes(value(i), size - i, 0));
  }
  // Adds `other`, and leaves zeros there.
  void take(Row& other) {
    assign([&](Index i) { return (*this)[i] + other[i]; });
    other.assign([](Index) { return Vec{}; });
  }

  const Index size;
  Scratch<> data;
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
  Moments moments(const Row& row) const {
    const float mean = row.mean([&](Index i) { return row[i]; }), centre = is_fast ? 0 : mean;
    const float squares = row.mean([&](Index i) { return (row[i] - centre) * (row[i] - centre); });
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
    Row x(p.size), weight(call.input(1)), bias(call.input(2));
    for (Index row = first; row < last; ++row) {
      x.read(p.x, row);
      const auto m = p.moments(x);
      x.assign([&](Index i) { return (x[i] - m.mean) * (m.factor * weight[i]) + bias[i]; });
      call.output(0).write(row * p.size, p.size, x.data);
    }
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
    Row x(p.size), grad(p.size), weight(call.input(1)), dweight(p.size), dbias(p.size);
    Row dweights(p.size),
        dbiases(p.size);  // the sums of groups of rows, which are more accurate than one long sum
    const Index last = std::min(p.rows, (part + 1) * each);
    for (Index row = part * each; row < last; ++row) {
      x.read(p.x, row);
      grad.read(call.input(2), row);
      const auto m = p.moments(x);
      x.assign([&](Index i) { return (x[i] - m.mean) * m.factor; });
      dweight.assign([&](Index i) { return dweight[i] + grad[i] * x[i]; });
      dbias.assign([&](Index i) { return dbias[i] + grad[i]; });
      grad.assign([&](Index i) { return grad[i] * weight[i]; });
      const float slope = !p.is_fast || m.variance > 0 ? 1
                          : m.variance == 0            ? 0.5f
                                                       : 0;  // of max(0, variance)
      const float through_mean = grad.mean([&](Index i) { return grad[i]; });
      const float through_variance = slope * grad.mean([&](Index i) { return grad[i] * x[i]; });
      grad.assign([&](Index i) { return m.factor * (grad[i] - through_mean - x[i] * through_variance); });
      call.output(0).write(row * p.size, p.size, grad.data);
      if (row % 128 == 127 || row == last - 1) dweights.take(dweight), dbiases.take(dbias);
    }
    sums.write(2 * part * p.size, p.size, dweights.data);
    sums.write((2 * part + 1) * p.size, p.size, dbiases.data);
  });
}

}  // namespace
}  // namespace td::norms
