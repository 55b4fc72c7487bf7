// Products of dense matrices. With few rows the time goes to reading the weights, so they are not packed.

#include "nn/products/few_rows.h"

namespace td::matmul {
namespace {

// Rows of the weights that are read side by side. They lie far apart, so that each is part of one long run of
// addresses. Neighbouring rows would share pages, and the processor would not see what comes next.
constexpr int kStreams = 4;
constexpr Index kLineBytes = 64, kAheadBytes = 512;

// Calls add(index, count, number within the line) for each vector of a row, and ask(index) for each cache
// line.
template <class T, class Add, class Ask>
TD_INLINE void along_row(Index length, Add add, Ask ask) {
  constexpr Index kLine = kLineBytes / sizeof(T);
  Index i = 0;
  for (; i + kLine <= length; i += kLine) {
    ask(i);
    TD_UNROLL
    for (int v = 0; v < kLine / kLanes; ++v) add(i + v * kLanes, kLanes, v);
  }
  if (i < length) ask(i);
  for (; i < length; i += kLanes) add(i, length - i, 0);
}

// The rows of one step of each stream.
template <class T>
struct Streams {
  const T* first;
  Index apart, length;
  Index gap;  // from the end of a row to the start of the stream's next

  const T* operator[](int stream) const { return first + stream * apart; }

  template <int Count>
  TD_INLINE void read_ahead(Index i) const {
    constexpr Index kAhead = kAheadBytes / sizeof(T);
    const Index due = i + (gap == 0 ? kAhead : std::min(kAhead, length));
    TD_UNROLL
    for (int s = 0; s < Count; ++s) prefetch_at((*this)[s], due < length ? due : due + gap);
  }
};

// sums[row][column] += x[row][k] * w[k][column], for `Count` values of k that are `spacing` apart.
template <int Rows, int Count, class T>
TD_INLINE void add_scaled_rows(const float* x, Index x_step, Streams<T> w, Index spacing, float* sums,
                               Index width) {
  Vec factors[Rows][Count];
  TD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TD_UNROLL
    for (int s = 0; s < Count; ++s) factors[row][s] = splat(x[row * x_step + s * spacing]);
  }
  const auto add = [&](Index i, Index count, int) __attribute__((always_inline)) {
    Vec weights[Count];
    TD_UNROLL
    for (int s = 0; s < Count; ++s) weights[s] = load(w[s] + i, count);
    TD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Vec total = load(sums + row * width + i);
      TD_UNROLL
      for (int s = 0; s < Count; ++s) total += factors[row][s] * weights[s];
      store(sums + row * width + i, total);
    }
  };
  along_row<T>(w.length, add, [&](Index i) { w.template read_ahead<Count>(i); });
}

// sums[row][column] = x[row] · w[column], for `Count` columns that are `spacing` apart. The rows of x end in
// zeros.
template <int Rows, int Count, class T>
TD_INLINE void dot_rows(const float* x, Index x_step, Streams<T> w, Index spacing, float* sums, Index width) {
  constexpr int kChains = Rows == 1 ? 2 : 1;  // of additions, enough to hide the latency of each
  Vec totals[Rows][Count][kChains] = {};
  const auto add = [&](Index k, Index count, int number) __attribute__((always_inline)) {
    TD_UNROLL
    for (int s = 0; s < Count; ++s) {
      const Vec weights = load(w[s] + k, count);
      TD_UNROLL
      for (int row = 0; row < Rows; ++row)
        totals[row][s][number % kChains] += load(x + row * x_step + k) * weights;
    }
  };
  along_row<T>(w.length, add, [&](Index k) { w.template read_ahead<Count>(k); });
  TD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    TD_UNROLL
    for (int s = 0; s < Count; ++s) {
      const Vec* chains = totals[row][s];
      sums[row * width + s * spacing] = sum(kChains == 1 ? chains[0] : chains[0] + chains[kChains - 1]);
    }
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

// Calls fn(first, spacing, count as a constant) for each step of the streams through `total` rows.
template <class Fn>
TD_INLINE void in_streams(Index total, Fn fn) {
  const Index spacing = total / kStreams;
  for (Index i = 0; i < spacing; ++i) fn(i, spacing, std::integral_constant<int, kStreams>{});
  for (Index i = kStreams * spacing; i < total; ++i) fn(i, 0, std::integral_constant<int, 1>{});
}

Split split_for(const Call& call, const Product& p, Index unit) {
  const Sizes sizes{1, p.rows, p.depth, p.columns, p.depth * p.columns * p.right.width};
  if (p.right_is_transposed) {
    return {sizes, even_part(p.columns, ceil_div(p.columns, sizes.tasks()), unit), p.depth};
  }
  // One row is held up by memory, and wants long runs of it. The sums of several stay in the nearest cache.
  const Index widest = p.rows == 1 ? (32 << 10) / p.right.width : 8192 / p.rows;
  return split_depth_first(call, sizes, {widest, unit, kStreams});
}

// Each task reads one stretch of the weights, which is a block of columns or a part of its depth.
template <class T>
void multiply_few_rows(const Call& call, const Product& p, const T* w, const Epilogue& epilogue) {
  const Index x_step = round_up(p.depth, kLanes);
  Scratch<> input(p.rows * x_step);
  std::fill_n(+input, p.rows * x_step, 0.f);
  p.left.copy(0, {0, p.rows, 0, p.depth}, input, x_step);

  const Split split = split_for(call, p, std::max<Index>(kLanes, epilogue.column_unit));
  const Index width = split.width, part = split.part_depth;

  const auto add = [=, x = +input, depth = p.depth, columns = p.columns,
                    is_transposed = p.right_is_transposed](Block block, Index number, float* sums) {
    const Index start = number * part;
    const auto step = [&](Index i, Index spacing, auto count) {
      in_groups(block.rows, [&](Index row, auto rows) {
        constexpr int kRows = decltype(rows)::value, kCount = decltype(count)::value;
        const float* from = x + row * x_step;
        if (is_transposed) {
          const Streams<T> streams{w + (block.column + i) * depth, spacing * depth, depth, 0};
          dot_rows<kRows, kCount>(from, x_step, streams, spacing, sums + row * width + i, width);
        } else {
          const Streams<T> streams{w + (start + i) * columns + block.column, spacing * columns, block.columns,
                                   columns - block.columns};
          add_scaled_rows<kRows, kCount>(from + start + i, x_step, streams, spacing, sums + row * width,
                                         width);
        }
      });
    };
    in_streams(is_transposed ? block.columns : std::min(part, depth - start), step);
  };
  sum_in_parts(call, split, epilogue, add);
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
  if (p.rows > kFewRows || p.matrices > 1 || p.left_is_transposed) return multiply(call, p, epilogue);
  p.right.with_weights([&](auto* weights) { matmul::multiply_few_rows(call, p, weights, epilogue); });
}
