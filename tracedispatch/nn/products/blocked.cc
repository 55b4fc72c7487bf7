#include "nn/products/blocked.h"

#include "native/slabs.h"

namespace td {
namespace {

// The packed block of the right operand is packed again for each block of rows, whose sums a thread holds.
constexpr Index kMostRows = 2048;

// A way to multiply holds a packed block of the right operand, which stays in the second-level cache, and
// multiplies one band of the left operand after another by it.
class InFloats {
 public:
  static constexpr Index kMostDepth = 384, kMostColumns = 256;
  static constexpr Index kRows = kTileRows, kColumns = kPanel, kDepth = kLanes;  // the units of a block
  // A transposed left operand is copied in wider bands, so that whole cache lines are read.
  static constexpr Index band(bool is_transposed) { return (is_transposed ? 8 : 2) * kTileRows; }

  InFloats(Index depth, Index columns) : right(depth, columns) {}

  bool multiply(Left a, Index rows, Index depth, Index columns, float* c, Index c_step, bool adds,
                Upcoming& upcoming) {
    int tiles = ceil_div(rows, kTileRows) * ceil_div(columns, kPanel);
    for (Index column = 0; column < columns; column += kPanel) {
      for (Index i = 0; i < rows; i += kTileRows) {
        multiply_tile(depth, columns - column, a.from(i, 0), right.at(0, column), c + i * c_step + column,
                      c_step, adds, upcoming.share(tiles--));
      }
    }
    return true;
  }

  Panels right;
};

#if defined(__AVX512BF16__)
template <int LeftParts, int RightParts>
class InBFloat16 {
 public:
  static constexpr Index kMostDepth = LeftParts * RightParts == 1 ? 768 : 256, kMostColumns = 512;
  static constexpr Index kRows = kSlab, kColumns = kSlab, kDepth = kSlab;
  static constexpr Index band(bool) { return kSlab; }

  InBFloat16(Index depth, Index columns) : right(depth, columns), left_(depth, kSlab) {}

  bool multiply(Left a, Index rows, Index depth, Index columns, float* c, Index c_step, bool adds,
                Upcoming& upcoming) {
    a.depth_step == 1 ? left_.pack_columns(a.data, a.row_step, depth, rows)
                      : left_.pack_rows(a.data, a.depth_step, depth, rows);
    bool holds = true;
    for (Index column = 0; column < columns; column += kSlab) {
      holds &= multiply_slabs<LeftParts, RightParts>(depth, left_.at(0), right.at(column), c + column, c_step,
                                                     adds, upcoming.share(ceil_div(columns - column, kSlab)));
    }
    return holds;
  }

  Slabs<RightParts, false> right;

 private:
  Slabs<LeftParts, true> left_;
  [[maybe_unused]] SlabRegisters registers_;
};
#endif

// False if this way cannot multiply these values. The block is then unfinished.
template <class Way>
bool multiply_block(const Product& p, const Epilogue& epilogue, Index matrix, Block out) {
  const Index most_depth = even_part(p.depth, Way::kMostDepth, Way::kDepth);
  const Index width = round_up(out.columns, Way::kDepth), band = Way::band(p.left_is_transposed);
  const Index left_step = p.left_is_transposed ? band : most_depth + kLanes;
  const bool is_one_pass = most_depth >= p.depth;
  Upcoming upcoming;
  Way way(most_depth, out.columns);
  Scratch<> left(band * (most_depth + kLanes)), sums((is_one_pass ? band : round_up(out.rows, band)) * width);
  std::fill_n(+left, band * (most_depth + kLanes), 0.f);  // the last tile may have rows to spare

  for (Index k = 0; k < p.depth; k += most_depth) {
    const Index depth = std::min(most_depth, p.depth - k);
    const bool is_last = k + depth == p.depth;
    const auto pack = [&](const auto* data, Index step) {
      p.right_is_transposed ? way.right.pack_columns(data, step, depth, out.columns)
                            : way.right.pack_rows(data, step, depth, out.columns);
    };
    const Block part = p.right_is_transposed ? Block{out.column, out.columns, k, depth}
                                             : Block{k, depth, out.column, out.columns};
    if (p.decoder) {
      Scratch<> decoded(part.rows * part.columns);
      p.decoder->copy(matrix, part, decoded, part.columns);
      pack(+decoded, part.columns);
    } else {
      const Index step = p.right_is_transposed ? p.depth : p.columns;
      p.right.with_weights([&](auto* data) {
        pack(data + matrix * p.depth * p.columns + part.row * step + part.column, step);
      });
    }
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
      if (!is_last && !p.decoder) {  // this band's share of the right operand's next block
        const Index next = k + depth, next_depth = std::min(most_depth, p.depth - next);
        const Index lines = p.right_is_transposed ? out.columns : next_depth;
        const Index from = lines * first / out.rows, count = lines * (first + rows) / out.rows - from;
        p.right_is_transposed
            ? expect_block(p.right, p.depth,
                           {matrix * p.columns + out.column + from, count, next, next_depth}, upcoming)
            : expect_block(p.right, p.columns,
                           {matrix * p.depth + next + from, count, out.column, out.columns}, upcoming);
      }
      if (!way.multiply(a, rows, depth, out.columns, c, width, k > 0, upcoming)) return false;
      if (is_last) epilogue.finish(c, width, done);
    }
  }
  return true;
}

// The depth is never split between threads, so their number does not change the order of a sum.
template <class Way>
void multiply_blocks(const Call& call, const Product& p, const Epilogue& epilogue) {
  Index rows = even_part(p.rows, kMostRows, Way::kRows);
  const Index unit = std::max(Way::kColumns, epilogue.column_unit);
  Index columns = even_part(p.columns, Way::kMostColumns, unit);
  const auto blocks = [&] { return ceil_div(p.rows, rows) * ceil_div(p.columns, columns); };
  // Smaller blocks share the work more evenly, but pack the same operands more often.
  while (p.matrices * blocks() < 3 * call.threads && p.matrices * blocks() % call.threads != 0) {
    if (rows >= 2 * columns || (columns == unit && rows > Way::band(true))) {
      rows = even_part(p.rows, ceil_div(rows, 2), Way::kRows);
    } else if (columns > unit) {
      columns = even_part(p.columns, round_up(columns / 2, unit), unit);
    } else {
      break;
    }
  }
  const Index across = ceil_div(p.columns, columns), each = blocks();
  call.parallel_for(p.matrices * each, [&](Index task) {
    const Index row = task % each / across * rows, column = task % across * columns;
    const Block block{row, std::min(rows, p.rows - row), column, std::min(columns, p.columns - column)};
    if (!multiply_block<Way>(p, epilogue, task / each, block)) {
      multiply_block<InFloats>(p, epilogue, task / each, block);
    }
  });
}

}  // namespace

void multiply(const Call& call, const Product& p, const Epilogue& epilogue) {
  require(p.matrices > 0 && p.rows > 0 && p.depth > 0 && p.columns > 0, "a matrix is empty");
#if defined(__AVX512BF16__)
  const bool splits_left = p.left.buffer.type == Type::kFloat32,
             splits_right = p.right.type == Type::kFloat32 || p.decoder;
  if (!splits_left && !splits_right) return multiply_blocks<InBFloat16<1, 1>>(call, p, epilogue);
#if defined(__AMX_BF16__)
  // On smaller matrices the splitting takes as long as it saves.
  if (p.rows >= 48 && p.depth >= 32 && p.columns >= 96 && 1.0 * p.rows * p.depth * p.columns >= 0x1p21) {
    if (!splits_left) return multiply_blocks<InBFloat16<1, kFloatParts>>(call, p, epilogue);
    if (!splits_right) return multiply_blocks<InBFloat16<kFloatParts, 1>>(call, p, epilogue);
    return multiply_blocks<InBFloat16<kFloatParts, kFloatParts>>(call, p, epilogue);
  }
#endif
#endif
  multiply_blocks<InFloats>(call, p, epilogue);
}

}  // namespace td
