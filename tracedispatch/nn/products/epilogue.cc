#include "nn/products/epilogue.h"

namespace td {

void Epilogue::expect(Block block, Upcoming& upcoming) const {
  expect_block(result_, columns_, block, upcoming);
  for (const Step& step : steps_) {
    if (step.row_step) expect_block(*step.operand, columns_, block, upcoming);
  }
}

void Epilogue::finish(float* sums, Index step, Block block) const {
  const auto update = [=](auto fn) {
    for (Index row = 0; row < block.rows; ++row) {
      float* at = sums + row * step;
      for (Index i = 0; i < block.columns; i += kLanes) store(at + i, fn(load(at + i), block.row + row, i));
    }
  };
  for (const Step& each : steps_) {
    if (each.operand == nullptr) {
      with_activation(Activation(each.kind - kFirstActivation),
                      [&](auto activation) { update([=](Vec x, Index, Index) { return activation(x); }); });
      continue;
    }
    each.operand->with_reals([&](auto* operand) {
      update([=, kind = each.kind, row_step = each.row_step](Vec x, Index row, Index i) {
        const Vec y = load(operand + row * row_step + block.column + i, block.columns - i);
        return kind == kAdd ? x + y : kind == kSubtract ? x - y : x * y;
      });
    });
  }
  result_.with_reals([&](auto* to) {
    for (Index row = 0; row < block.rows; ++row) {
      convert(sums + row * step, to + (block.row + row) * columns_ + block.column, block.columns);
    }
  });
}

}  // namespace td
