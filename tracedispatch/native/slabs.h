// The innermost matmul by the processor's bfloat16 instructions, AMX's or AVX-512's, and its operands'
// layout.
//
// A float32 is the sum of three bfloat16s, so AMX multiplies those too: six products of parts, each exact,
// leave out less than 2^-24 of the whole.
#pragma once

#include "native/tiles.h"

#if defined(__AVX512BF16__)
namespace td {

// A slab is 32 lines, which are rows of a left operand or columns of a right one, by 32 of the depth. Each
// part of it is two squares of 16 by 16 words, and a word holds the bfloat16s at depths k and k + 16.
constexpr Index kSlab = 2 * kLanes, kSquare = kLanes * kLanes;
constexpr int kFloatParts = 3;
// The instructions take subnormal numbers for zero. Scaled by this, no part of a normal float32 is one.
constexpr float scale_of(int parts) { return parts == 1 ? 1 : 0x1p24f; }

template <int Parts, bool IsLeft>
class Slabs {
 public:
  static constexpr Index kWords = Parts * 2 * kSquare;

  Slabs(Index depth, Index lines)
      : step_(ceil_div(depth, kSlab) * kWords), data_(step_ * ceil_div(lines, kSlab)) {}

  float* at(Index line, Index k = 0) const {
    return data_ + line / kSlab * step_ + k / kSlab * kWords + line % kSlab / kLanes * kSquare;
  }

  // From a matrix [depth][lines], whose rows are `step` apart.
  template <class T>
  void pack_rows(const T* from, Index step, Index depth, Index lines) {
    for (Index k = 0; k < depth; k += kSlab) {
      for (Index i = 0; i < kLanes; ++i) {
        const Index low = k + i, high = low + kLanes;
        for (Index line = 0; line < round_up(lines, kSlab); line += kLanes) {
          const auto read = [&](Index row) __attribute__((always_inline)) {
            if (!IsLeft && row + kAhead < depth) prefetch(from + (row + kAhead) * step + line, 1);
            return row < depth && line < lines ? load(from + row * step + line, lines - line) : Vec{};
          };
          put(read(low), read(high), at(line, k) + i * kLanes);
        }
      }
      for (Index line = 0; IsLeft && line < round_up(lines, kSlab); line += kLanes) flip(at(line, k));
    }
  }

  // From a matrix [lines][depth].
  template <class T>
  void pack_columns(const T* from, Index step, Index depth, Index lines) {
    for (Index first = 0; first < round_up(lines, kSlab); first += kLanes) {
      for (Index k = 0; k < depth; k += kSlab) {
        float* square = at(first, k);
        for (Index line = first; line < first + kLanes; ++line) {
          const auto read = [&](Index i) __attribute__((always_inline)) {
            if (!IsLeft && line + kLanes < lines) prefetch(from + (line + kLanes) * step + i, 1);
            return line < lines && i < depth ? load(from + line * step + i, depth - i) : Vec{};
          };
          put(read(k), read(k + kLanes), square + (line - first) * kLanes);
        }
        if (!IsLeft) flip(square);
      }
    }
  }

 private:
  TD_INLINE static void put(Vec low, Vec high, float* to) {
    low *= scale_of(Parts), high *= scale_of(Parts);
    TD_UNROLL
    for (int part = 0; part < Parts; ++part) {
      const uint32_t half = part + 1 < Parts ? 0x8000 : 0;  // what is left for the last part fits in it
      const Bits a = (Bits(low) + half) & 0xFFFF0000, b = (Bits(high) + half) & 0xFFFF0000;
      store(to + part * 2 * kSquare, Vec(b | a >> 16));
      low -= Vec(a), high -= Vec(b);
    }
  }

  // A row of a left square is one line. A row of a right square is one word of each line.
  __attribute__((noinline)) static void flip(float* square) {
    for (int part = 0; part < Parts; ++part, square += 2 * kSquare) {
      Vec rows[kLanes];
      TD_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = load(square + i * kLanes);
      transpose(rows);
      TD_UNROLL
      for (int i = 0; i < kLanes; ++i) store(square + i * kLanes, rows[i]);
    }
  }

  static constexpr Index kAhead = 4;  // rows
  Index step_;
  Scratch<> data_;
};

TD_INLINE void ask_for(Upcoming::Lines& lines, int most) {
  for (; most > 0 && lines.next != lines.end; --most) __builtin_prefetch(*lines.next++, 0, 2);
}

#if defined(__AMX_BF16__)
// A thread has AMX's registers while it holds one of these.
struct SlabRegisters {
  SlabRegisters() {
    alignas(64) static constexpr struct {
      uint8_t palette[16] = {1};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kSquares;
    _tile_loadconfig(&kSquares);
  }
  ~SlabRegisters() { _tile_release(); }
};

// sums[32][32] = a · b, over so many slabs. Registers 0 to 3 hold the sums, 4 and 5 a part of a, and 6 and 7
// of b.
template <int LeftParts, int RightParts>
TD_INLINE void sum_slabs(Index slabs, const float* a, const float* b, float* sums, Upcoming::Lines lines) {
  asm volatile("" ::: "memory");  // GCC does not know that these instructions read memory
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  constexpr int kAsked = LeftParts * RightParts == 1 ? 8 : 3;  // cache lines for each product of parts
  // Each of these loads the part that changes as soon as its register is free. The right operand is streamed,
  // so that it leaves the left one in the first-level cache.
  const auto with_left = [&](int part) __attribute__((always_inline)) {
    _tile_loadd(4, a + part * 2 * kSquare, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, a + part * 2 * kSquare + kSquare, 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    ask_for(lines, kAsked);
  };
  const auto with_right = [&](int part) __attribute__((always_inline)) {
    _tile_stream_loadd(6, b + part * 2 * kSquare, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(2, 5, 6);
    _tile_stream_loadd(7, b + part * 2 * kSquare + kSquare, 64);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
    ask_for(lines, kAsked);
  };
  for (; slabs > 0; --slabs, a += LeftParts * 2 * kSquare, b += RightParts * 2 * kSquare) {
    _tile_stream_loadd(6, b, 64);
    _tile_stream_loadd(7, b + kSquare, 64);
    if constexpr (LeftParts == 1) {
      with_left(0);
      TD_UNROLL
      for (int part = 1; part < RightParts; ++part) with_right(part);
    } else if constexpr (RightParts == 1) {
      with_left(2), with_left(1), with_left(0);
    } else {  // in this order, the parts of a number times one add up to it exactly
      with_left(2), with_left(1), with_right(1), with_left(0), with_right(2), with_right(0);
    }
  }
  _tile_stored(0, sums, 4 * kSlab);
  _tile_stored(1, sums + kLanes, 4 * kSlab);
  _tile_stored(2, sums + kLanes * kSlab, 4 * kSlab);
  _tile_stored(3, sums + kLanes * kSlab + kLanes, 4 * kSlab);
  asm volatile("" ::: "memory");
}
#else
struct SlabRegisters {};

template <int LeftParts, int RightParts>
TD_INLINE void sum_slabs(Index slabs, const float* a, const float* b, float* sums, Upcoming::Lines lines) {
  static_assert(LeftParts == 1 && RightParts == 1, "six of these products take longer than one in float32");
  constexpr int kRows = 8;
  for (Index first = 0; first < kSlab; first += kRows) {
    Vec totals[kRows][2] = {};
    for (Index slab = 0; slab < slabs * 2 * kSquare; slab += 2 * kSquare) {
      ask_for(lines, 4);
      for (Index word = 0; word < kLanes; ++word) {
        const float *left = a + slab + first * kLanes + word, *right = b + slab + word * kLanes;
        TD_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const auto pair = __m512bh(_mm512_set1_ps(left[row * kLanes]));
          TD_UNROLL
          for (int v = 0; v < 2; ++v) {
            totals[row][v] = _mm512_dpbf16_ps(totals[row][v], pair, __m512bh(load(right + v * kSquare)));
          }
        }
      }
    }
    TD_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) store(sums + first * kSlab + i * kLanes, totals[i / 2][i % 2]);
  }
}
#endif

// c = a · b, or c += a · b, for 32 rows and columns. False if it was taken in parts and is not finite: an
// infinity has no parts, and the scale may have caused an overflow.
template <int LeftParts, int RightParts>
bool multiply_slabs(Index depth, const float* a, const float* b, float* c, Index c_step, bool adds,
                    Upcoming::Lines lines) {
  alignas(64) float sums[kSlab * kSlab];
  sum_slabs<LeftParts, RightParts>(ceil_div(depth, kSlab), a, b, sums, lines);
  Vec spoiled[2] = {};
  for (Index row = 0; row < kSlab; ++row, c += c_step) {
    TD_UNROLL
    for (int v = 0; v < 2; ++v) {
      const Vec x =
          load(sums + row * kSlab + v * kLanes) * (1 / (scale_of(LeftParts) * scale_of(RightParts)));
      store(c + v * kLanes, adds ? load(c + v * kLanes) + x : x);
      spoiled[v] += x * 0;
    }
  }
  return LeftParts * RightParts == 1 || sum(spoiled[0] + spoiled[1]) == 0;
}

}  // namespace td
#endif
