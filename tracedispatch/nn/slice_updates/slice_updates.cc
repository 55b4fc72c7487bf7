// Replacing a slice of an array, in the array's own buffer.

#include "native/call.h"

namespace td::slice_updates {
namespace {

// Inputs: the array, whose buffer is also the result's; the update; and its start along each axis, which is
// clamped so that the update fits.
TD_KERNEL(update_slice) {
  const Buffer &x = call.input(0), &update = call.input(1), &result = call.output(0);
  const size_t rank = x.shape.size();
  require(result.data == x.data && result.shape == x.shape && result.width == x.width,
          "the result must be the array itself");
  require(update.shape.size() == rank && update.width == x.width, "the update does not fit");
  std::vector<Index> steps(rank);
  Index first = 0, step = x.width;
  for (size_t axis = rank; axis-- > 0; step *= x[axis]) {
    const Buffer& start = call.input(2 + axis);
    require(update[axis] <= x[axis], "the update does not fit");
    require(start.type == Type::kSigned && start.width >= 4, "a start must be int32 or int64");
    const Index at =
        start.width == 4 ? *static_cast<int32_t*>(start.data) : *static_cast<int64_t*>(start.data);
    steps[axis] = step;
    first += std::clamp<Index>(at, 0, x[axis] - update[axis]) * step;
  }

  // The last axes make one run of memory, up to the first that the update does not span.
  size_t outer = rank;
  Index length = 1;
  while (outer > 0) {
    length *= update[--outer];
    if (update[outer] < x[outer]) break;
  }
  const Index bytes = length * x.width;
  call.parallel_ranges(update.size() / length, length, [&](Index begin, Index end) {
    for (Index run = begin; run < end; ++run) {
      char* to = static_cast<char*>(x.data) + first;
      Index rest = run;
      for (size_t axis = outer; axis-- > 0; rest /= update[axis]) to += rest % update[axis] * steps[axis];
      std::memmove(to, static_cast<char*>(update.data) + run * bytes, bytes);
    }
  });
}

}  // namespace
}  // namespace td::slice_updates
