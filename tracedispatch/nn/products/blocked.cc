#include "nn/products/blocked.h"

namespace td {
namespace {

// The packed block of the right operand, depth by columns, stays in the second-level cache.
constexpr Index kMostDepth = 384, kMostColumns = 256;
// It is packed again for each block of rows, whose sums a thread holds.
constexpr Index kMostRows = 2048;
// A transposed left operand is copied this many rows at a time, so that whole cache lines are read.
constexpr Index kBand = 8 * kTileRows;

// The size of the fewest equal parts of at most about `most`, as a multiple of `unit`.
Index even_part(Index total, Index most, Index unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

void multiply_block(const Product& p, const Epilogue& epilogue, Index matrix, Block out) {
  const Index most_depth = even_part(p.depth, kMostDepth, kLanes), width = round_up(out.columns, kLanes);
  const Index band = p.left_is_transposed ? kBand : 2 * kTileRows;
  const Index left_step = p.left_is_transposed ? band : most_depth + kLanes;
  const bool is_one_pass = most_depth >= p.depth;
  Upcoming upcoming;
  Panels right(most_depth, out.columns);
  Scratch<> left(band * (most_depth + kLanes)), sums((is_one_pass ? band : round_up(out.rows, band)) * width);
  std::fill_n(+left, band * (most_depth + kLanes), 0.f);  // the last tile may have rows to spare

  for (Index k = 0; k < p.depth; k += most_depth) {
    const Index depth = std::min(most_depth, p.depth - k);
    const bool is_last = k + depth == p.depth;
    p.right.with_weights([&](auto* data) {
      data += matrix * p.depth * p.columns;
      p.right_is_transposed
          ? right.pack_columns(data + out.column * p.depth + k, p.depth, depth, out.columns)
          : right.pack_rows(data + k * p.columns + out.column, p.columns, depth, out.columns);
    });
    for (Index first = 0; first < out.rows; first += band) {
      const Index row = out.row + first, rows = std::min(band, out.rows - first);
      const Index coming = std::min(band, out.rows - first - rows);
      const auto of_left = [&](Index from, Index count) {
        return p.left_is_transposed ? Block{k, depth, from, count} : Block{from, count, k, depth};
      };
      p.left.copy(matrix, of_left(row, rows), left, left_step);
      const Left a = p.left_is_transposed ? Left{left, 1, left_step} : Left{left, left_step, 1};
      float* c = sums + (is_one_pass ? 0 : first * width);
      const Block done{matrix * p.rows + row, rows, out.column, out.columns};

      upcoming.clear();
      if (is_last) epilogue.expect(done, upcoming);
      if (coming > 0) p.left.expect(matrix, of_left(row + band, coming), upcoming);
      if (coming > 0 && !is_one_pass) upcoming.add(c + band * width, coming * width);
      if (!is_last) {  // this band's share of the right operand's next block
        const Index next = k + depth, next_depth = std::min(most_depth, p.depth - next);
        const Index lines = p.right_is_transposed ? out.columns : next_depth;
        const Index from = lines * first / out.rows, count = lines * (first + rows) / out.rows - from;
        p.right_is_transposed
            ? expect_block(p.right, p.depth,
                           {matrix * p.columns + out.column + from, count, next, next_depth}, upcoming)
            : expect_block(p.right, p.columns,
                           {matrix * p.depth + next + from, count, out.column, out.columns}, upcoming);
      }
      int tiles = ceil_div(rows, kTileRows) * ceil_div(out.columns, kPanel);
      for (Index column = 0; column < out.columns; column += kPanel) {
        for (Index i = 0; i < rows; i += kTileRows) {
          multiply_tile(depth, out.columns - column, a.from(i, 0), right.at(0, column),
                        c + i * width + column, width, k > 0, upcoming.share(tiles--));
        }
      }
      if (is_last) epilogue.finish(c, width, done);
    }
  }
}

}  // namespace

// The depth is never split between threads, so their number does not change the result.
void multiply(const Call& call, const Product& p, const Epilogue& epilogue) {
  require(p.matrices > 0 && p.rows > 0 && p.depth > 0 && p.columns > 0, "a matrix is empty");
  Index rows = even_part(p.rows, kMostRows, kTileRows), columns = even_part(p.columns, kMostColumns, kPanel);
  const auto blocks = [&] { return ceil_div(p.rows, rows) * ceil_div(p.columns, columns); };
  // Smaller blocks share the work more evenly, but pack the same operands more often.
  while (call.threads > 1 && p.matrices * blocks() < 3 * call.threads) {
    if (rows >= 2 * columns || (columns == kPanel && rows > kBand)) {
      rows = even_part(p.rows, ceil_div(rows, 2), kTileRows);
    } else if (columns > kPanel) {
      columns = even_part(p.columns, round_up(columns / 2, kPanel), kPanel);
    } else {
      break;
    }
  }
  const Index across = ceil_div(p.columns, columns), each = blocks();
  call.parallel_for(p.matrices * each, [&](Index task) {
    const Index row = task % each / across * rows, column = task % across * columns;
    multiply_block(p, epilogue, task / each,
                   {row, std::min(rows, p.rows - row), column, std::min(columns, p.columns - column)});
  });
}

}  // namespace td
