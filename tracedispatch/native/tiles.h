// The innermost matmul, whose sums stay in registers, and the layout in which it reads its right operand.
#pragma once

#include "native/call.h"

namespace td {

// A tile's sums take three quarters of the registers. The rest hold a row of the right operand and one
// number.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Index kPanel = kTileVectors * kLanes;

// Element (row, k) of a left operand is data[row * row_step + k * depth_step].
struct Left {
  const float* data;
  Index row_step, depth_step;

  Left from(Index row, Index k) const {
    return {data + row * row_step + k * depth_step, row_step, depth_step};
  }
};

// Cache lines that will soon be needed. Tiles ask for them between their multiplications; many requests at
// once would queue, and stall the core.
class Upcoming {
 public:
  struct Lines {
    const void *const *next = nullptr, *const *end = nullptr;
  };

  void clear() { taken_ = count_ = 0; }
  template <class T>
  void add(const T* from, Index count) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(from), end = start + count * sizeof(T);
    Index held = count_;
    for (uintptr_t line = start & -64; line < end && held < kMost; line += 64)
      lines_[held++] = reinterpret_cast<void*>(line);
    count_ = held;
  }
  // For the next of so many tiles.
  Lines share(int tiles) {
    const Index first = taken_;
    taken_ += int(count_ - taken_ + tiles - 1) / tiles;
    return {lines_ + first, lines_ + taken_};
  }

 private:
  static constexpr Index kMost = 4096;
  Scratch<const void*> lines_{kMost};
  Index taken_ = 0, count_ = 0;
};

template <int Vectors>
TD_INLINE void tile(Index depth, Left a, const float* b, float* c, Index c_step, bool adds,
                    Upcoming::Lines lines) {
  Vec sums[kTileRows][Vectors] = {};
  const float* const end = b + depth * kPanel;
  const auto step = [&]() __attribute__((always_inline)) {
    Vec right[Vectors];
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    TD_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      const float left = a.data[row * a.row_step];
      TD_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] += left * right[v];
    }
    a.data += a.depth_step, b += kPanel;
  };
  // A line for every two steps. Unrolled, GCC would shuffle the sums between registers.
  for (Index i = 0, count = std::min<Index>(2 * (lines.end - lines.next), depth); i < count; ++i) {
    __builtin_prefetch(lines.next[i >> 1], 0, 2);
    step();
  }
  while (b != end) step();
  TD_UNROLL
  for (int row = 0; row < kTileRows; ++row) {
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + row * c_step + v * kLanes;
      store(to, adds ? load(to) + sums[row][v] : sums[row][v]);
    }
  }
}

// c = a · b, or c += a · b, for kTileRows rows and one panel. `columns` is rounded up to whole vectors.
__attribute__((noinline)) inline void multiply_tile(Index depth, Index columns, Left a, const float* b,
                                                    float* c, Index c_step, bool adds,
                                                    Upcoming::Lines lines = {}) {
  if (columns <= kLanes) return tile<1>(depth, a, b, c, c_step, adds, lines);
  if constexpr (kTileVectors > 2) {
    if (columns <= 2 * kLanes) return tile<2>(depth, a, b, c, c_step, adds, lines);
    if (columns <= 3 * kLanes) return tile<3>(depth, a, b, c, c_step, adds, lines);
  }
  tile<kTileVectors>(depth, a, b, c, c_step, adds, lines);
}

// A right operand as panels of kPanel columns, each of which is [depth][kPanel]. Spare lanes are zero.
class Panels {
 public:
  Panels(Index depth, Index columns)
      : step_(depth * kPanel + kLanes), data_(step_ * ceil_div(columns, kPanel)) {}

  float* at(Index k, Index column) const {
    return data_ + column / kPanel * step_ + k * kPanel + column % kPanel;
  }

  // From a matrix [depth][columns], whose rows are `step` apart.
  template <class T>
  void pack_rows(const T* from, Index step, Index depth, Index columns) {
    for (Index k = 0; k < depth; ++k, from += step) {
      if (k + kAhead < depth) prefetch(from + kAhead * step, columns);
      for (Index first = 0; first < columns; first += kPanel) {
        float* to = at(k, first);
        const Index count = columns - first;
        TD_UNROLL
        for (int i = 0; i < kPanel; i += kLanes) {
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
          TD_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * step + k);
          TD_UNROLL
          for (int i = 0; i < kLanes; ++i) prefetch(from + (i < later ? kLanes + i : i) * step + k, 1);
          transpose(square);
          TD_UNROLL
          for (int i = 0; i < kLanes; ++i) store(to + i * kPanel, square[i]);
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
