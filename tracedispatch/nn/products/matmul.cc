// Products of dense matrices. With few rows the time goes to reading the weights, so they are not packed.

#include "nn/products/blocked.h"

namespace td::matmul {
namespace {

constexpr Index kFewRows = 12;
constexpr int kStreams = 4;  // rows of the weights that are read side by side
constexpr Index kTaskWeights = 1 << 16;

// Asks for what is read kStreams rows later. That may lie past the array, which a prefetch is allowed to.
template <class T>
TD_INLINE void read_ahead(const T* at, Index step) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(at) + kStreams * step * sizeof(T)),
                     0, 2);
}

// sums[row][column] += x[row][k] * w[k][column], for `Streams` values of k.
template <int Rows, int Streams, class T>
TD_INLINE void add_scaled_rows(const float* x, Index x_step, const T* w, Index w_step, Index columns,
                               float* sums, Index width) {
  Vec factors[Rows][Streams];
  TD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TD_UNROLL
    for (int s = 0; s < Streams; ++s) factors[row][s] = splat(x[row * x_step + s]);
  }
  const auto add = [&](Index i, Index count) __attribute__((always_inline)) {
    Vec weights[Streams];
    TD_UNROLL
    for (int s = 0; s < Streams; ++s) {
      weights[s] = load(w + s * w_step + i, count);
      read_ahead(w + s * w_step + i, w_step);
    }
    TD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Vec total = load(sums + row * width + i);
      TD_UNROLL
      for (int s = 0; s < Streams; ++s) total += factors[row][s] * weights[s];
      store(sums + row * width + i, total);
    }
  };
  Index i = 0;
  for (; i + kLanes <= columns; i += kLanes) add(i, kLanes);
  if (i < columns) add(i, columns - i);
}

// sums[row][column] = x[row] · w[column], for `Streams` columns. The rows of x end in zeros.
template <int Rows, int Streams, class T>
TD_INLINE void dot_rows(const float* x, Index x_step, const T* w, Index depth, float* sums, Index width) {
  Vec totals[Rows][Streams] = {};
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
    TD_UNROLL
    for (int s = 0; s < Streams; ++s) {
      const Vec weights = load(w + s * depth + k, count);
      read_ahead(w + s * depth + k, depth);
      TD_UNROLL
      for (int row = 0; row < Rows; ++row) totals[row][s] += load(x + row * x_step + k) * weights;
    }
  };
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) add(k, kLanes);
  if (k < depth) add(k, depth - k);
  TD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TD_UNROLL
    for (int s = 0; s < Streams; ++s) sums[row * width + s] = sum(totals[row][s]);
  }
}

// Calls fn(first row, count as a constant) for groups of rows whose factors or sums fit in the registers.
template <class Fn>
TD_INLINE void in_groups(Index rows, Fn fn) {
  constexpr int kMost = kRegisters / 8;
  Index row = 0;
  for (; row + kMost <= rows; row += kMost) fn(row, std::integral_constant<int, kMost>{});
  for (; row < rows; ++row) fn(row, std::integral_constant<int, 1>{});
}

// Each task reads one stretch of the weights. Where that is part of the depth, its sums are added up
// afterwards.
template <class T>
void multiply_few_rows(const Call& call, const Product& p, const T* w, const Epilogue& epilogue) {
  const Index x_step = round_up(p.depth, kLanes);
  Scratch<> x(p.rows * x_step);
  std::fill_n(+x, p.rows * x_step, 0.f);
  p.left.copy(0, {0, p.rows, 0, p.depth}, x, x_step);

  const Index most_columns =
      p.right_is_transposed ? ceil_div(kTaskWeights, p.depth) : std::max<Index>(4096 / p.rows, 512);
  const Index width = even_part(p.columns, most_columns, std::max<Index>(kLanes, epilogue.column_unit));
  const Index across = ceil_div(p.columns, width);
  const Index most_depth =
      std::max<Index>({ceil_div(kTaskWeights, width), ceil_div(p.depth * across, 64), 64});
  const Index depth = p.right_is_transposed ? p.depth : even_part(p.depth, most_depth, kStreams);
  const Index parts = ceil_div(p.depth, depth), each = p.rows * width;
  Scratch<> all_sums(across * parts * each);
  std::vector<std::atomic<Index>> finished(across);

  call.parallel_for(across * parts, [&](Index task) {
    const Index block = task / parts, first = block * width, columns = std::min(width, p.columns - first);
    float* sums = all_sums + task * each;
    std::fill_n(sums, each, 0.f);
    const Index start = p.right_is_transposed ? 0 : task % parts * depth;
    const Index end = p.right_is_transposed ? columns : std::min(p.depth, start + depth);
    const auto take = [&](Index i, auto streams) {
      in_groups(p.rows, [&](Index row, auto rows) {
        const float* from = x + row * x_step;
        p.right_is_transposed
            ? dot_rows<decltype(rows)::value, decltype(streams)::value>(from, x_step, w + (first + i) * depth,
                                                                        depth, sums + row * width + i, width)
            : add_scaled_rows<decltype(rows)::value, decltype(streams)::value>(
                  from + i, x_step, w + i * p.columns + first, p.columns, columns, sums + row * width, width);
      });
    };
    Index i = start;
    for (; i + kStreams <= end; i += kStreams) take(i, std::integral_constant<int, kStreams>{});
    for (; i < end; ++i) take(i, std::integral_constant<int, 1>{});
    if (++finished[block] < parts) return;
    float* total = all_sums + block * parts * each;
    for (Index part = 1; part < parts; ++part) {
      for (Index i = 0; i < each; i += kLanes)
        store(total + i, load(total + i) + load(total + part * each + i));
    }
    epilogue.finish(total, width, {0, p.rows, first, columns});
  });
}

// Inputs: left and right, with a leading axis of matrices, and the epilogue's operands.
// Options: whether each of the two is transposed, and the epilogue's steps.
TD_KERNEL(matmul) {
  const Buffer &left = call.input(0), &right = call.input(1), &result = call.output(0);
  const bool flips_left = call.option(0, 0, 1), flips_right = call.option(1, 0, 1);
  const Index matrices = result[0], rows = result[1], columns = result[2], depth = left[flips_left ? 1 : 2];
  require(result.shape.size() == 3 && result.size() > 0 && depth > 0, "a matrix is empty");
  require(flips_left ? left.has_shape({matrices, depth, rows}) : left.has_shape({matrices, rows, depth}),
          "the left operand does not fit");
  require(
      flips_right ? right.has_shape({matrices, columns, depth}) : right.has_shape({matrices, depth, columns}),
      "the right operand does not fit");
  require((left.is_real() || left.is_int8()) && (right.is_real() || right.is_int8()),
          "operands must be float32, bfloat16 or int8");
  const Dense dense(left);
  multiply_dense(call, {matrices, rows, depth, columns, dense, flips_left, right, flips_right},
                 Epilogue(call, 2, 2));
}

}  // namespace
}  // namespace td::matmul

void td::multiply_dense(const Call& call, const Product& p, const Epilogue& epilogue) {
  if (p.rows > matmul::kFewRows || p.matrices > 1 || p.left_is_transposed) return multiply(call, p, epilogue);
  p.right.with_weights([&](auto* weights) { matmul::multiply_few_rows(call, p, weights, epilogue); });
}
