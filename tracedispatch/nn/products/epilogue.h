// The pointwise steps that follow a product, applied to its sums while they are in the cache.
#pragma once

#include "native/tiles.h"
#include "nn/activations/activations.h"

namespace td {

struct Block {
  Index row, rows, column, columns;
};

// Notes the lines of a block of a buffer whose rows are `step` long.
inline void expect_block(const Buffer& buffer, Index step, Block block, Upcoming& upcoming) {
  const char* data = static_cast<char*>(buffer.data);
  for (Index row = block.row; row < block.row + block.rows; ++row) {
    upcoming.add(data + (row * step + block.column) * buffer.width, block.columns * buffer.width);
  }
}

class Epilogue {
 public:
  // As `STEPS` in epilogues.py. Each of these takes the next operand, and the activations are numbered after
  // them.
  enum { kAdd, kSubtract, kMultiply, kFirstActivation };

  // The steps are the call's last options, and their operands its last inputs: rows, or arrays like the
  // result.
  Epilogue(const Call& call, size_t first_option, size_t first_input, Index column_unit = 1)
      : column_unit(column_unit), result_(call.output(0)), columns_(result_[result_.shape.size() - 1]) {
    require(result_.is_real(), "the result must be float32 or bfloat16");
    for (size_t i = first_option; i < call.options.size(); ++i) {
      Step step{call.option(i, 0, kFirstActivation + Index(Activation::kCount) - 1), nullptr, 0};
      if (step.kind < kFirstActivation) {
        step.operand = &call.input(first_input++);
        const Index size = step.operand->size();
        require(step.operand->is_real() && (size == columns_ || size == result_.size()),
                "a step's operand does not fit");
        step.row_step = size == columns_ ? 0 : columns_;
      }
      steps_.push_back(step);
    }
  }

  void expect(Block block, Upcoming& upcoming) const;

  // Writes a block of the result. The rows of `sums` are `step` apart, hold whole vectors, and are
  // overwritten.
  virtual void finish(float* sums, Index step, Block block) const;

  const Index column_unit;  // a power of two; a block must begin at a multiple of it

 private:
  struct Step {
    Index kind;
    const Buffer* operand;
    Index row_step;
  };
  const Buffer& result_;
  Index columns_;
  std::vector<Step> steps_;
};

}  // namespace td
