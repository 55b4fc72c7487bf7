// The innermost matmul, whose sums stay in registers, and the layout in which it reads its right operand.
#pragma once

#include "native/call.h"

namespace td {

// A tile's sums take three quarters of the registers. The rest hold a row of the right operand and one number.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Index kPanel = kTileVectors * kLanes;

// Element (row, k) of a left operand is data[row * row_step + k * depth_step].
struct Left {
  const float* data;
  Index row_step, depth_step;

  Left from(Index row, Index k) const { return {data + row * row_step + k * depth_step, row_step, depth_step}; }
};

template <int Vectors>
TD_INLINE void tile(Index depth, Left a, const float* b, float* c, Index c_step, bool adds) {
  Vec sums[kTileRows][Vectors] = {};
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k, a.data += a.depth_step, b += kPanel) {
    Vec right[Vectors];
    TD_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    TD_UNROLL for (int row = 0; row < kTileRows; ++row) {
      const float left = a.data[row * a.row_step];
      TD_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] += left * right[v];
    }
  }
  TD_UNROLL for (int row = 0; row < kTileRows; ++row) {
    TD_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* to = c + row * c_step + v * kLanes;
      store(to, adds ? load(to) + sums[row][v] : sums[row][v]);
    }
  }
}

// c = a · b, or c += a · b, for kTileRows rows and one panel. `columns` is rounded up to whole vectors.
__attribute__((noinline)) inline void multiply_tile(Index depth, Index columns, Left a, const float* b, float* c,
                                                    Index c_step, bool adds) {
  if (columns <= kLanes) return tile<1>(depth, a, b, c, c_step, adds);
  if constexpr (kTileVectors > 2) {
    if (columns <= 2 * kLanes) return tile<2>(depth, a, b, c, c_step, adds);
    if (columns <= 3 * kLanes) return tile<3>(depth, a, b, c, c_step, adds);
  }
  tile<kTileVectors>(depth, a, b, c, c_step, adds);
}

// A right operand as panels of kPanel columns, each of which is [depth][kPanel]. Spare lanes are zero.
class Panels {
 public:
  Panels(Index depth, Index columns) : step_(depth * kPanel + kLanes), data_(step_ * ceil_div(columns, kPanel)) {}

  float* at(Index k, Index column) const { return data_ + column / kPanel * step_ + k * kPanel + column % kPanel; }

  // From a matrix [depth][columns], whose rows are `step` apart.
  template <class T>
  void pack_rows(const T* from, Index step, Index depth, Index columns) {
    for (Index k = 0; k < depth; ++k, from += step) {
      if (k + kAhead < depth) prefetch(from + kAhead * step, columns);
      for (Index first = 0; first < columns; first += kPanel) {
        float* to = at(k, first);
        const Index count = columns - first;
        TD_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
          if (i < count) store(to + i, load(from + first + i, count - i));
        }
      }
    }
  }

  // From a matrix [columns][depth].
  template <class T>
  void pack_columns(const T* from, Index step, Index depth, Index columns) {
    for (Index column = 0; column < columns; column += kLanes, from += kLanes * step) {
      const Index rows = std::min<Index>(kLanes, columns - column), later = columns - column - kLanes;
      for (Index k = 0; k < depth; k += kLanes) {
        Vec square[kLanes];
        float* to = at(k, column);
        if (rows == kLanes && k + kLanes <= depth) {
          TD_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * step + k);
          TD_UNROLL for (int i = 0; i < kLanes; ++i) prefetch(from + (i < later ? kLanes + i : i) * step + k, 1);
          transpose(square);
          TD_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kPanel, square[i]);
        } else {
          Vec edge[kLanes] = {};
          for (int i = 0; i < rows; ++i) edge[i] = load(from + i * step + k, depth - k);
          transpose(edge);
          for (int i = 0; i < std::min<Index>(kLanes, depth - k); ++i) store(to + i * kPanel, edge[i]);
        }
      }
    }
  }

 private:
  static constexpr Index kAhead = 6;  // rows; the hardware does not prefetch across pages
  Index step_;                        // with one vector more, so that the panels fall in different cache sets
  Scratch<> data_;
};

}  // namespace td
