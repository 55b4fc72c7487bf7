// A matmul in blocks that fit the caches. An operand may be a matrix that exists only in parts.
#pragma once

#include "native/tiles.h"
#include "nn/products/epilogue.h"

namespace td {

class Source {
 public:
  explicit Source(const Buffer& buffer) : buffer(buffer) {}

  // Copies a block of one of its matrices to rows that are `step` apart.
  virtual void copy(Index matrix, Block block, float* to, Index step) const = 0;
  // Notes what copying a block will read.
  virtual void expect(Index /*matrix*/, Block, Upcoming&) const {}

  const Buffer& buffer;  // that its elements come from

 protected:
  ~Source() = default;
};

// Matrices that lie in their buffer as they are.
struct Dense final : Source {
  explicit Dense(const Buffer& buffer) : Source(buffer), rows(buffer[1]), columns(buffer[2]) {}

  void copy(Index matrix, Block block, float* to, Index step) const override {
    buffer.with_weights([&](auto* from) {
      from += (matrix * rows + block.row) * columns + block.column;
      for (Index i = 0; i < block.rows; ++i) convert(from + i * columns, to + i * step, block.columns);
    });
  }
  void expect(Index matrix, Block block, Upcoming& upcoming) const override {
    block.row += matrix * rows;
    expect_block(buffer, columns, block, upcoming);
  }

  const Index rows, columns;
};

struct Product {
  Index matrices, rows, depth, columns;
  const Source& left;  // [rows][depth], or [depth][rows] if it is transposed
  bool left_is_transposed;
  const Buffer& right;  // [matrices][depth][columns], or [matrices][columns][depth]
  bool right_is_transposed;
  const Source* decoder = nullptr;  // if `right` holds codes, this gives its elements
};

// The size of the fewest equal parts of at most about `most`, as a multiple of `unit`.
inline Index even_part(Index total, Index most, Index unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

void multiply(const Call& call, const Product& product, const Epilogue& epilogue);

// The same for a product without a decoder, which may stream the right operand instead of packing it.
void multiply_dense(const Call& call, const Product& product, const Epilogue& epilogue);

}  // namespace td
