// Matmuls whose rows come in groups, each with a matrix of its own. A group is one call of the matmul kernel.

#include <cmath>
#include <cstring>

#include "native/call.h"

namespace td::ragged {
namespace {

// The rows [first, last) of each group. As in JAX, those past the end of the array are left out.
std::vector<std::pair<Index, Index>> spans_of(const Buffer& sizes, Index rows) {
  require(sizes.type == Type::kSigned && sizes.width == 4 && sizes.shape.size() == 1,
          "the sizes of the groups must be a vector of int32");
  std::vector<std::pair<Index, Index>> spans;
  Index end = 0, taken = 0;
  for (Index group = 0; group < sizes[0]; ++group) {
    const Index first = std::clamp<Index>(end, 0, rows);
    end += static_cast<const int32_t*>(sizes.data)[group];
    spans.emplace_back(first, std::clamp(end, first, rows));
    if (spans.back().second == first) continue;
    require(first >= taken, "a negative size makes two groups of ragged_dot overlap");
    taken = spans.back().second;
  }
  return spans;
}

// One matrix of `rows` by `columns`, which begins at that element.
Buffer part(const Buffer& whole, Index first, Index rows, Index columns) {
  return {static_cast<char*>(whole.data) + first * whole.width, whole.type, whole.width, {1, rows, columns}};
}

void clear(const Buffer& matrix) { std::memset(matrix.data, 0, matrix.size() * matrix.width); }

void multiply(const Call& call, Buffer left, Buffer right, Buffer result, bool flips_left, bool flips_right) {
  kernels().at("matmul")(
      {{left, right}, {result}, {flips_left, flips_right}, {}, call.threads, call.schedule});
}

bool is_finite(const Call& call, const Buffer& matrix) {
  std::atomic<bool> holds{true};
  call.parallel_ranges(matrix.size(), 1, [&](Index first, Index last) {
    Vec spoiled = {};
    matrix.with_reals([&](auto* data) {
      for (Index i = first; i < last; i += kLanes) spoiled += 0.f * load(data + i, last - i);
    });
    if (sum(spoiled) != 0) holds = false;
  });
  return holds;
}

// JAX multiplies every group's matrix by zeros for the other rows, so a weight that is not finite spoils
// them.
void spread_nans(const Buffer& weights, bool is_flipped, std::pair<Index, Index> own, const Buffer& result) {
  std::vector<bool> is_spoiled(result[1]);
  Scratch<> row(round_up(weights[2], kLanes));
  for (Index i = 0; i < weights[1]; ++i) {
    weights.read(i * weights[2], weights[2], row);
    for (Index j = 0; j < weights[2]; ++j) {
      if (!std::isfinite(row[j])) is_spoiled[is_flipped ? i : j] = true;
    }
  }
  float nans[kLanes];
  std::fill_n(nans, kLanes, NAN);
  for (Index i = 0; i < result[0]; ++i) {
    for (Index j = 0; j < result[1] && (i < own.first || i >= own.second); ++j) {
      if (is_spoiled[j]) result.write(i * result[1] + j, 1, nans);
    }
  }
}

// Inputs: [rows, depth], [groups, depth, columns] and the sizes. Option: whether each matrix is transposed.
TD_KERNEL(ragged_matmul) {
  const Buffer &left = call.input(0), &right = call.input(1), &result = call.output(0);
  const bool flips = call.option(0, 0, 1);
  const Index rows = result[0], columns = result[1], depth = left[1];
  const auto spans = spans_of(call.input(2), rows);
  const Index groups = spans.size();
  require(left.is_real() && right.is_real() && result.is_real() && result.has_shape({rows, columns}) &&
              left.has_shape({rows, depth}) &&
              right.has_shape({groups, flips ? columns : depth, flips ? depth : columns}),
          "an array does not fit");
  const auto weights = [&](Index group) { return part(right, group * depth * columns, right[1], right[2]); };
  std::vector<Index> spoiled;
  Index done = 0;
  for (Index group = 0; group < groups; ++group) {
    const auto [first, last] = spans[group];
    const Buffer out = part(result, first * columns, last - first, columns);
    if (last > first) {
      clear(part(result, done * columns, first - done, columns));
      multiply(call, part(left, first * depth, last - first, depth), weights(group), out, false, flips);
      done = last;
    }
    // Such a weight shows in every row of its own group.
    if (!is_finite(call, last > first ? part(out, 0, 1, columns) : weights(group))) spoiled.push_back(group);
  }
  clear(part(result, done * columns, rows - done, columns));
  for (Index group : spoiled) spread_nans(weights(group), flips, spans[group], result);
}

// The gradient of the weights. Inputs: [rows, depth], [rows, columns] and the sizes.
TD_KERNEL(ragged_outer_products) {
  const Buffer &left = call.input(0), &right = call.input(1), &result = call.output(0);
  const Index rows = left[0], depth = left[1], columns = right[1];
  const auto spans = spans_of(call.input(2), rows);
  const Index groups = spans.size();
  require(left.is_real() && right.is_real() && result.is_real() && left.has_shape({rows, depth}) &&
              right.has_shape({rows, columns}) && result.has_shape({groups, depth, columns}),
          "an array does not fit");
  for (Index group = 0; group < groups; ++group) {
    const Index first = spans[group].first, count = spans[group].second - first;
    const Buffer out = part(result, group * depth * columns, depth, columns);
    count == 0 ? clear(out)
               : multiply(call, part(left, first * depth, count, depth),
                          part(right, first * columns, count, columns), out, true, false);
  }
}

}  // namespace
}  // namespace td::ragged
