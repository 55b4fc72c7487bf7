// Sharing a matmul of few rows between threads. All of it takes microseconds, and each cache line that
// passes from one core to another can take 0.3 of one. So the tasks are few, and share little.
#pragma once

#include "nn/products/blocked.h"

namespace td {

constexpr Index kFewRows = 12;

struct Sizes {
  Index matrices, rows, depth, columns, weight_bytes;

  // The number of tasks does not depend on the threads, so neither does the order of a sum.
  Index tasks() const {
    constexpr Index kLeastShared = 64 << 10, kTaskBytes = 256 << 10, kMostTasks = 64;
    if (weight_bytes * rows <= kLeastShared) return 1;
    return std::min(round_up(ceil_div(weight_bytes * rows, kTaskBytes), 2), kMostTasks);
  }
};

// The result of each matrix is cut into blocks of `width` columns, and each block's sum into parts.
struct Split {
  Sizes sizes;
  Index width, part_depth;
};

// What a kernel asks of a split: the largest width, and what the width and a part's depth are multiples of.
struct Grain {
  Index widest, column_unit, depth_unit;
};

// For weights that lie row by row. Long rows are read quickest, so the depth is cut first. But the sums of
// each part have to be stored and added up, so the parts are few, unless long sums would lose accuracy. More
// threads get narrower blocks, which leaves the order of each sum as it is.
inline Split split_depth_first(const Call& call, Sizes sizes, Grain grain) {
  constexpr Index kFewParts = 8, kLeastDepth = 128, kAccurateDepth = 1024;
  const Index matrices = sizes.matrices, depth = sizes.depth, columns = sizes.columns;
  const Index most_parts = std::max(kFewParts, ceil_div(depth, kAccurateDepth));
  const Index tasks = sizes.tasks(), blocks = matrices * ceil_div(columns, grain.widest);
  const Index parts = std::min({ceil_div(tasks, blocks), ceil_div(depth, kLeastDepth), most_parts});
  const Index across = ceil_div(std::min(ceil_div(tasks, 2), call.threads), matrices * parts);
  const Index width =
      even_part(columns, std::min(grain.widest, ceil_div(columns, across)), grain.column_unit);
  return {sizes, width, round_up(ceil_div(depth, parts), grain.depth_unit)};
}

// Each task calls add(block, part, sums) on zeros, whose rows are `width` apart. The last to finish a block
// adds up its parts, in order.
template <class Add>
void sum_in_parts(const Call& call, Split split, const Epilogue& epilogue, Add add) {
  const Index rows = split.sizes.rows, columns = split.sizes.columns, width = split.width;
  const Index across = ceil_div(columns, width), blocks = split.sizes.matrices * across, each = rows * width;
  const Index parts = ceil_div(split.sizes.depth, split.part_depth), shared = parts > 1 ? blocks : 0;
  Scratch<> shared_sums(shared * parts * each);
  std::vector<std::atomic<Index>> counts(shared);

  call.parallel_for(blocks * parts, [=, &epilogue, all = +shared_sums, finished = counts.data()](Index task) {
    const Index number = task / parts, first = number % across * width;
    const Block block{number / across * rows, rows, first, std::min(width, columns - first)};
    Scratch<> sums(each);
    std::fill_n(+sums, each, 0.f);
    add(block, task % parts, +sums);
    if (parts > 1) {
      std::copy_n(+sums, each, all + task * each);
      if (++finished[number] < parts) return;
      const float* from = all + number * parts * each;
      std::copy_n(from, each, +sums);
      for (Index part = 1; part < parts; ++part) {
        for (Index i = 0; i < each; i += kLanes)
          store(sums + i, load(sums + i) + load(from + part * each + i));
      }
    }
    epilogue.finish(sums, width, block);
  });
}

}  // namespace td
