// The one handler through which XLA calls the kernels, and the check of what the processor can run.

#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "native/call.h"
#include "xla/ffi/api/ffi.h"

namespace td {
namespace {

namespace ffi = xla::ffi;

Type type_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return Type::kFloat32;
    case ffi::BF16: return Type::kBFloat16;
    case ffi::F16: return Type::kFloat16;
    case ffi::F64: return Type::kFloat64;
    case ffi::S8:
    case ffi::S16:
    case ffi::S32:
    case ffi::S64: return Type::kSigned;
    case ffi::U8:
    case ffi::U16:
    case ffi::U32:
    case ffi::U64: return Type::kUnsigned;
    case ffi::PRED: return Type::kBool;
    default: return Type::kOther;
  }
}

// Arrays come flat. `shapes` has the rank and then the sizes of each in turn.
class Shapes {
 public:
  explicit Shapes(ffi::Span<const int64_t> shapes) : shapes_(shapes) {}

  Buffer next(const ffi::AnyBuffer& given) {
    Buffer buffer{given.untyped_data(), type_of(given.element_type()), 0, {}};
    require(buffer.type != Type::kOther, "no kernel takes this dtype");
    buffer.width = ffi::ByteWidth(given.element_type());
    Index size = 1;
    for (Index rank = number(); rank > 0; --rank) {
      buffer.shape.push_back(number());
      require(buffer.shape.back() > 0 && !__builtin_mul_overflow(size, buffer.shape.back(), &size),
              "an array is empty");
    }
    require(size == Index(given.element_count()), "an array is not as large as its shape");
    return buffer;
  }

 private:
  Index number() {
    require(read_ < shapes_.size(), "a shape is missing");
    return shapes_[read_++];
  }
  ffi::Span<const int64_t> shapes_;
  size_t read_ = 0;
};

// XLA's large buffers are mapped afresh on each call. In huge pages they take 512 times fewer faults.
void ask_for_huge_pages([[maybe_unused]] const Buffer& buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer.data);
  const uintptr_t first = (start + kPage - 1) & -kPage,
                  last = (start + buffer.size() * buffer.width) & -kPage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Linux may wake a helper on the core of the thread that woke it, and leave the two to share that core for
// milliseconds. A helper that finds itself there moves away, and may then again run wherever it could before.
std::function<void()> on_another_core(std::function<void()> work) {
#if defined(__linux__)
  return [work = std::move(work), taken = sched_getcpu()] {
    cpu_set_t allowed;
    if (taken >= 0 && sched_getcpu() == taken && sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
      cpu_set_t others = allowed;
      CPU_CLR(taken, &others);
      // This fails, and changes nothing, if there is no other core.
      if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
    }
    work();
  };
#else
  return work;
#endif
}

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
               std::string_view kernel, ffi::Span<const int64_t> sizes, ffi::Span<const int64_t> options,
               ffi::Span<const double> numbers) {
  try {
    Call call;
    Shapes shapes(sizes);
    for (size_t i = 0; i < inputs.size(); ++i) {
      auto given = inputs.get<ffi::AnyBuffer>(i);
      require(given.has_value(), "an operand is no buffer");
      call.inputs.push_back(shapes.next(*given));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      auto given = outputs.get<ffi::AnyBuffer>(i);
      require(given.has_value(), "a result is no buffer");
      call.outputs.push_back(shapes.next(**given));
      ask_for_huge_pages(call.outputs.back());
    }
    call.options.assign(options.begin(), options.end());
    call.numbers.assign(numbers.begin(), numbers.end());
    call.threads = std::max<Index>(pool.num_threads(), 1);
    call.schedule = [&pool](std::function<void()> work) { pool.Schedule(on_another_core(std::move(work))); };
    require(kernels().count(kernel), "there is no such kernel");
    kernels().at(kernel)(call);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "The kernel " + std::string(kernel) + " ran out of memory."};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument("The kernel " + std::string(kernel) +
                                       " refused a call: " + error.what());
  }
}

#if defined(__x86_64__)
// A bit of CPUID's leaf 7, in one of EAX to EDX. Older compilers have no names for these.
bool has_feature(unsigned subleaf, int word, int bit) {
  unsigned words[4] = {};
  return __get_cpuid_count(7, subleaf, words, words + 1, words + 2, words + 3) && (words[word] >> bit & 1);
}

// Linux lets a process use AMX's registers once it has asked.
bool may_use_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

}  // namespace
}  // namespace td

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(tracedispatch_handler, td::run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<xla::ffi::Span<const int64_t>>("shapes")
                                  .Attr<xla::ffi::Span<const int64_t>>("options")
                                  .Attr<xla::ffi::Span<const double>>("numbers"));

// Python asks the portable library this, before it loads another.
extern "C" int tracedispatch_can_run([[maybe_unused]] const char* instruction_set) {
#if defined(__x86_64__)
  const std::string_view name = instruction_set;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return has_avx2;
  if (name == "avx512") return has_avx2 && has_avx512;
  const bool has_bfloat16 =
      has_avx2 && has_avx512 && td::has_feature(1, 0, 5) && td::has_feature(0, 2, 11);  // and VNNI
  if (name == "avx512_bf16") return has_bfloat16;
  if (name == "amx")
    return has_bfloat16 && td::has_feature(0, 3, 22) && td::has_feature(0, 3, 24) && td::may_use_amx();
#endif
  return 1;
}

// On AMD's cores the bfloat16 dot product is twice as quick as float32. On Intel's it is half as quick.
extern "C" int tracedispatch_gains_by_bfloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return 0;
#endif
}

#pragma GCC visibility pop
