// Vectors of floats, as wide as the instruction set that this file is compiled for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define TD_INLINE inline __attribute__((always_inline))
#define TD_UNROLL _Pragma("GCC unroll 16")

namespace td {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T>
struct Lanes {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
using Vec = Lanes<float>::Type;
using Ints = Lanes<int32_t>::Type;
using Bits = Lanes<uint32_t>::Type;

enum class BFloat16 : uint16_t {};
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

TD_INLINE Vec splat(float x) { return x - Vec{}; }

template <class T>
TD_INLINE typename Lanes<T>::Type read_lanes(const void* from) {
  typename Lanes<T>::Type lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

TD_INLINE Vec load(const float* from) { return read_lanes<float>(from); }

// Left to itself, GCC widens half a vector at a time, which would hold up a product that streams its weights.
template <class T>
TD_INLINE Ints widen(const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2)
    return Ints(_mm512_maskz_cvtepu16_epi32(-1, __m256i(read_lanes<uint16_t>(from))));
  else
    return Ints(_mm512_maskz_cvtepi8_epi32(-1, __m128i(read_lanes<int8_t>(from))));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 2)
    return Ints(_mm256_cvtepu16_epi32(__m128i(read_lanes<uint16_t>(from))));
  else
    return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  return __builtin_convertvector(read_lanes<std::conditional_t<sizeof(T) == 2, uint16_t, int8_t> >(from),
                                 Ints);
#endif
}
TD_INLINE Vec load(const BFloat16* from) { return Vec(Bits(widen(from)) << 16); }
TD_INLINE Vec load(const int8_t* from) { return __builtin_convertvector(widen(from), Vec); }

TD_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// Rounds to the nearest, and a tie to even.
TD_INLINE void store(BFloat16* to, Vec x) {
  const Bits bits = Bits(x), rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const auto narrow = __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Lanes<uint16_t>::Type);
  std::memcpy(to, &narrow, sizeof narrow);
}

template <class T>
__attribute__((noinline)) Vec load_some(const T* from, Index count) {
  T some[kLanes] = {};
  for (Index i = 0; i < count; ++i) some[i] = from[i];
  return load(some);
}

template <class T>
__attribute__((noinline)) void store_some(T* to, Vec x, Index count) {
  T some[kLanes];
  store(some, x);
  std::memcpy(to, some, count * sizeof(T));
}

// These touch no more than `count` elements. The other lanes are zero.
template <class T>
TD_INLINE Vec load(const T* from, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    if (count < kLanes) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
  }
#endif
  return __builtin_expect(count >= kLanes, 1) ? load(from) : load_some(from, count);
}

template <class T>
TD_INLINE void store(T* to, Vec x, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    if (count < kLanes) return _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
  }
#endif
  __builtin_expect(count >= kLanes, 1) ? store(to, x) : store_some(to, x, count);
}

template <class From, class To>
TD_INLINE void convert(const From* from, To* to, Index count) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i == count) return;
  if (i > 0) return store(to + count - kLanes, load(from + count - kLanes));
  store(to, load(from, count), count);
}

template <class T>
TD_INLINE void prefetch(const T* from, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
}

// The address may lie outside the array, which that of a prefetch is allowed to.
template <class T>
TD_INLINE void prefetch_at(const T* from, Index index) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + index * sizeof(T)), 0, 2);
}

template <class Pick, int... Lane>
TD_INLINE Vec shuffle(Vec a, Vec b, Pick pick, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{pick(Lane)...});
#endif
}

// Lane i of the result is lane `pick(i)` of a and b laid end to end.
template <class Pick>
TD_INLINE Vec shuffle(Vec a, Vec b, Pick pick) {
  return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{});
}

TD_INLINE Vec lane_numbers() {
  Vec numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// x, with `rest` in the lanes from `count` on.
TD_INLINE Vec first_lanes(Vec x, Index count, float rest) {
  return count >= kLanes ? x : lane_numbers() < float(count) ? x : splat(rest);
}

template <int Step = kLanes / 2, class Vector, class Combine>
TD_INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (Step == 0) {
    return x[0];
  } else {
    return reduce<Step / 2>(combine(x, Vector(shuffle(Vec(x), Vec(x), [](int i) { return i ^ Step; }))),
                            combine);
  }
}

// A NaN in `x` is passed over.
TD_INLINE Vec larger(Vec x, Vec so_far) { return x > so_far ? x : so_far; }
TD_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7FFFFFFF); }
TD_INLINE float sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}
TD_INLINE float largest(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return larger(a, b); });
}

// Lane i of the result is the sum of the lanes of x[i]. Each round halves the number of vectors.
template <int Step = kLanes / 2>
TD_INLINE Vec sum_of_each(Vec (&x)[kLanes]) {
  if constexpr (Step == 0) {
    return x[0];
  } else {
    TD_UNROLL
    for (int i = 0; i < Step; ++i) {
      x[i] = shuffle(x[i], x[i + Step], [](int n) { return n & Step ? kLanes + (n ^ Step) : n; }) +
             shuffle(x[i], x[i + Step], [](int n) { return n & Step ? kLanes + n : n ^ Step; });
    }
    return sum_of_each<Step / 2>(x);
  }
}

// Interleaving the two halves of a square log2(kLanes) times transposes it.
TD_INLINE void transpose(Vec (&rows)[kLanes]) {
  TD_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    TD_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const Vec a = rows[i], b = rows[i + kLanes / 2];
      next[2 * i] = shuffle(a, b, [](int n) { return n / 2 + n % 2 * kLanes; });
      next[2 * i + 1] = shuffle(a, b, [](int n) { return (n + kLanes) / 2 + n % 2 * kLanes; });
    }
    TD_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

}  // namespace td
