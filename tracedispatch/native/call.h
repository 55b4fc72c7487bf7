// What a kernel is given: its buffers and options, threads, and scratch memory. Nothing here knows of XLA.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "native/simd.h"

namespace td {

// A kernel checks all that its addresses depend on before it reads anything. XLA reports a refusal as an
// error.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

enum class Type { kFloat32, kBFloat16, kFloat16, kFloat64, kSigned, kUnsigned, kBool, kOther };

// A dense array in row-major order.
struct Buffer {
  void* data;
  Type type;
  Index width;  // bytes of an element
  std::vector<Index> shape;

  Index operator[](size_t axis) const { return shape.at(axis); }
  bool has_shape(std::initializer_list<Index> sizes) const {
    return std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end());
  }
  bool is_real() const { return type == Type::kFloat32 || type == Type::kBFloat16; }
  bool is_int8() const { return type == Type::kSigned && width == 1; }
  Index size() const {
    Index product = 1;
    for (Index each : shape) product *= each;
    return product;
  }

  // These call `fn` with the data as a pointer of its own type.
  template <class Fn>
  TD_INLINE void with_reals(Fn fn) const {
    type == Type::kFloat32 ? fn(static_cast<float*>(data)) : fn(static_cast<BFloat16*>(data));
  }
  template <class Fn>
  TD_INLINE void with_weights(Fn fn) const {
    is_int8() ? fn(static_cast<int8_t*>(data)) : with_reals(fn);
  }

  __attribute__((noinline)) void read(Index first, Index count, float* to) const {
    with_reals([&](auto* from) { convert(from + first, to, count); });
  }
  __attribute__((noinline)) void write(Index first, Index count, const float* from) const {
    with_reals([&](auto* to) { convert(from, to + first, count); });
  }
};

// Uninitialised memory. Each thread keeps its smaller blocks, since fresh ones would fault on every page.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(Index count) {
    const size_t bytes = std::max<Index>(count, 1) * sizeof(T);
    if (!spare().empty()) {
      block_ = std::move(spare().back());
      spare().pop_back();
    }
    if (block_.bytes < bytes) block_ = {Memory(::operator new(bytes, kAligned)), bytes};
  }
  ~Scratch() {
    if (block_.bytes <= kMostKept && spare().size() < spare().capacity())
      spare().push_back(std::move(block_));
  }
  operator T*() const { return static_cast<T*>(block_.memory.get()); }

 private:
#if defined(TD_SANITIZED)
  static constexpr size_t kMostKept = 0;  // so that each block has its exact bounds
#else
  static constexpr size_t kMostKept = 4 << 20;
#endif
  static constexpr std::align_val_t kAligned{64};
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAligned); }
  };
  using Memory = std::unique_ptr<void, Free>;
  struct Block {
    Memory memory;
    size_t bytes = 0;
  };
  static std::vector<Block>& spare() {
    thread_local std::vector<Block> blocks;
    blocks.reserve(16);
    return blocks;
  }
  Block block_;
};

struct Call {
  std::vector<Buffer> inputs, outputs;
  std::vector<Index> options;
  std::vector<double> numbers;
  Index threads = 1;
  std::function<void(std::function<void()>)> schedule;

  const Buffer& input(size_t index) const { return inputs.at(index); }
  const Buffer& output(size_t index) const { return outputs.at(index); }

  // Bounded, so that the product of two is an Index.
  Index option(size_t index, Index least = 0, Index most = (Index{1} << 31) - 1) const {
    require(index < options.size() && least <= options[index] && options[index] <= most,
            "an option is out of range");
    return options[index];
  }

  // Runs task(0) ... task(count - 1). The caller takes tasks too, and waits only for those that have begun,
  // so a busy pool cannot block it. A helper that comes late finds none left, and touches nothing but
  // `progress`.
  void parallel_for(Index count, const std::function<void(Index)>& task) const {
    struct Progress {
      std::atomic<Index> next{0}, done{0};
      std::atomic<bool> failed{false};
      std::exception_ptr error;
    };
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, count, run = &task] {
      Index taken = 0;
      for (Index index; (index = progress->next++) < count; ++taken) {
        try {
          (*run)(index);
        } catch (...) {
          if (!progress->failed.exchange(true)) progress->error = std::current_exception();
        }
      }
      progress->done += taken;
    };
    try {
      for (Index helper = 1; helper < std::min(threads, count); ++helper) schedule(work);
    } catch (const std::bad_alloc&) {  // fewer helpers will do
    }
    work();
    while (progress->done < count) std::this_thread::yield();
    if (progress->failed) std::rethrow_exception(progress->error);
  }

  // Runs task(first, last) over `count` items of `cost` elements each, in parts that are worth a thread.
  template <class Task>
  void parallel_ranges(Index count, Index cost, Task task) const {
    const Index each = std::max(ceil_div(1 << 15, std::max<Index>(cost, 1)), ceil_div(count, 8 * threads));
    parallel_for(ceil_div(count, each),
                 [&](Index part) { task(part * each, std::min(count, (part + 1) * each)); });
  }
};

using Kernel = void (*)(const Call&);

inline std::map<std::string_view, Kernel>& kernels() {
  static std::map<std::string_view, Kernel> by_name;
  return by_name;
}

// Defines the kernel that Python calls by this name.
#define TD_KERNEL(name)                                                             \
  void name##_kernel(const Call& call);                                             \
  const bool name##_is_registered = kernels().emplace(#name, name##_kernel).second; \
  void name##_kernel(const Call& call)

}  // namespace td
