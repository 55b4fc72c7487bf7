// A matmul whose input is rotated and rounded to int8 as it runs, as int8.py describes.

#include "nn/products/blocked.h"

namespace td::int8 {
namespace {

constexpr Index kMostBlock = 64;

// The Hadamard matrix of a block is a product of butterflies, (a, b) -> (a + b, a - b), at each distance.
template <int Block, int Distance = 1, int Vectors>
TD_INLINE void butterflies(Vec (&x)[Vectors]) {
  if constexpr (Distance < Block) {
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (Distance < kLanes) {
        const Vec signs = shuffle(splat(1), splat(-1), [](int i) { return i & Distance ? kLanes : 0; });
        x[v] = x[v] * signs + shuffle(x[v], x[v], [](int i) { return i ^ Distance; });
      } else if (constexpr int kApart = Distance / kLanes; (v & kApart) == 0) {
        const Vec a = x[v], b = x[v | kApart];
        x[v] = a + b, x[v | kApart] = a - b;
      }
    }
    butterflies<Block, 2 * Distance>(x);
  }
}

// Rotates the elements that read(index) gives, and hands them to write(index, vector).
template <int Block = kMostBlock, class Read, class Write>
TD_INLINE void rotate(Index block, Index count, Read read, Write write) {
  if constexpr (Block > 1) {
    if (block < Block) return rotate<Block / 2>(block, count, read, write);
  }
  constexpr int kVectors = ceil_div(Block, kLanes);
  for (Index i = 0; i < count; i += kVectors * kLanes) {
    Vec x[kVectors];
    TD_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = read(i + v * kLanes);
    butterflies<Block>(x);
    TD_UNROLL
    for (int v = 0; v < kVectors; ++v) write(i + v * kLanes, x[v]);
  }
}

// The input, whose rows are scaled and rotated as they are read.
struct Input {
  const Buffer& x;
  const float* scales;
  Index rows, depth, block;

  // Writes whole vectors. Returns the step between the row's codes, which is NaN if the row is not finite.
  float read(Index row, float* to) const {
    const float* factors = scales + row / rows * depth;
    Ints peak{};  // as an integer, a NaN's magnitude is larger than any other
    x.with_reals([&, depth = depth](auto* from) {
      from += row * depth;
      rotate(
          block, depth, [=](Index i) { return load(from + i, depth - i) * load(factors + i, depth - i); },
          [&peak, to](Index i, Vec y) {
            store(to + i, y);
            peak = Ints(magnitude(y)) > peak ? Ints(magnitude(y)) : peak;
          });
    });
    const float most = reduce(Vec(peak), [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; });
    // An infinite step would give infinities of either sign, and a ReLU could hide those.
    return most < kInfinity ? most / 127 : std::numeric_limits<float>::quiet_NaN();
  }
};

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
TD_INLINE float inverse(float step) { return step >= std::numeric_limits<float>::min() ? 1 / step : 0; }

// Rotates and scales the sums before the other steps.
class Output final : public Epilogue {
 public:
  Output(const Call& call, const float* scales, Index block)
      : Epilogue(call, 4, 4, block), scales_(scales), rows_(call.output(0)[1]), columns_(call.output(0)[2]) {}

  void finish(float* sums, Index step, Block done) const override {
    const float* scales = scales_ + done.row / rows_ * columns_ + done.column;
    for (float* row = sums; row < sums + done.rows * step; row += step) {
      rotate(
          column_unit, done.columns, [=](Index i) { return load(row + i); },
          [=](Index i, Vec y) { store(row + i, y * load(scales + i, done.columns - i)); });
    }
    Epilogue::finish(sums, step, done);
  }

 private:
  const float* scales_;
  Index rows_, columns_;
};

// The rows are rounded, if they are to be, and stay floats.
void multiply_in_floats(const Call& call, const Input& input, bool is_transposed, bool rounds,
                        const Output& output) {
  const Index matrices = input.x[0], depth = input.depth;
  Scratch<> rows(input.x.size());
  call.parallel_ranges(matrices * input.rows, depth, [&](Index first, Index last) {
    Scratch<> x(round_up(depth, kLanes));
    for (Index row = first; row < last; ++row) {
      const float step = input.read(row, x), factor = inverse(step);
      for (Index i = 0; rounds && i < depth; i += kLanes)
        store(x + i, (load(x + i) * factor + kRounder - kRounder) * step);
      convert(+x, rows + row * depth, depth);
    }
  });
  const Buffer buffer{+rows, Type::kFloat32, sizeof(float), input.x.shape};
  const Dense left(buffer);
  multiply_dense(call,
                 {matrices, input.rows, depth, call.output(0)[2], left, false, call.input(1), is_transposed},
                 output);
}

#if defined(__AVX2__)
// A word of 32 bits holds the codes at consecutive depths, and one instruction sums their products. VNNI
// takes four bytes, of which the weights' must be unsigned, so kOffset is added to those. Without it, two
// int16s.
#if defined(__AVX512VNNI__)
using Code = int8_t;
constexpr int kOffset = 128;
TD_INLINE Bits add_products(Bits sums, Bits weights, Bits x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));  // GCC's intrinsic copies the sums around
  return sums;
}
#else
using Code = int16_t;
constexpr int kOffset = 0;
TD_INLINE Bits add_products(Bits sums, Bits weights, Bits x) {
#if defined(__AVX512F__)
  return sums + Bits(_mm512_madd_epi16(__m512i(weights), __m512i(x)));
#else
  return sums + Bits(_mm256_madd_epi16(__m256i(weights), __m256i(x)));
#endif
}
#endif
constexpr int kPerWord = 4 / sizeof(Code), kCodeBits = 8 * sizeof(Code);
constexpr uint32_t kOffsets = kOffset * 0x01010101u;
constexpr Index kMostDepth = 1 << 17;      // beyond which a sum could overflow
constexpr Index kFewRows = 6;              // for which packing the weights takes longer than it saves
constexpr Index kPackedBytes = 256 << 10;  // of a task's weights, which stay in the second-level cache
constexpr Index kBand = 2 * kTileRows;     // rows whose sums are finished together

// The input's codes. Its rows hold whole vectors, and end in zeros.
struct Rounded {
  Rounded(const Call& call, const Input& input)
      : count(input.x[0] * input.rows),
        step(round_up(input.depth, kLanes)),
        codes((count + kTileRows) * step),
        steps(count + kTileRows),
        excesses(count + kTileRows) {
    std::fill_n(codes + count * step, kTileRows * step, 0);  // the last tile may have rows to spare
    std::fill_n(steps + count, kTileRows, 0), std::fill_n(excesses + count, kTileRows, 0);
    call.parallel_ranges(count, input.depth, [&](Index first, Index last) {
      Scratch<> x(step);
      for (Index row = first; row < last; ++row) round(row, x, steps[row] = input.read(row, x));
    });
  }

  void round(Index row, const float* x, float size) {
    const float factor = inverse(size);
    Code* const to = codes + row * step;
    Bits totals{};
    for (Index i = 0, end = step; i < end; i += kLanes) {
      const Bits whole = Bits(load(x + i) * factor + kRounder) - Bits(splat(kRounder));
      const auto narrow = __builtin_convertvector(whole, Lanes<Code>::Type);
      std::memcpy(to + i, &narrow, sizeof narrow);
      totals += whole;
    }
    excesses[row] = kOffset * reduce(totals, [](Bits a, Bits b) { return a + b; });
  }

  const Index count, step;
  Scratch<Code> codes;
  Scratch<> steps;
  Scratch<uint32_t> excesses;  // what the weights' offset adds to each sum of the row, modulo 2^32
};

// Up to a vector of words, from as many consecutive codes as there are.
TD_INLINE Vec words_at(const int8_t* from, Index count) {
  int8_t some[kLanes * kPerWord];
  if (count < kLanes * kPerWord) {
    std::memset(some, 0, sizeof some);
    from = static_cast<int8_t*>(std::memcpy(some, from, count));
  }
  typedef int8_t Stored __attribute__((vector_size(kLanes * kPerWord)));
  typedef Code Widened __attribute__((vector_size(sizeof(Vec))));
  Stored stored;
  std::memcpy(&stored, from, sizeof stored);
  return Vec(Bits(__builtin_convertvector(stored, Widened)) ^ kOffsets);
}

// From codes [columns][depth].
void pack_columns(Panels& panels, const int8_t* from, Index depth, Index columns) {
  const Index words = ceil_div(depth, kPerWord);
  for (Index column = 0; column < round_up(columns, kPanel); column += kLanes) {
    for (Index word = 0; word < words; word += kLanes) {
      Vec square[kLanes];
      const Index k = word * kPerWord;
      TD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = column + i < columns ? words_at(from + (column + i) * depth + k, depth - k) : Vec{};
        if (column + kLanes + i < columns) prefetch(from + (column + kLanes + i) * depth + k, 1);
      }
      transpose(square);
      TD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (word + i < words) store(panels.at(word + i, column), square[i]);
      }
    }
  }
}

// From codes [depth][columns], whose rows are `step` apart.
void pack_rows(Panels& panels, const int8_t* from, Index step, Index depth, Index columns) {
  constexpr Index kAhead = 16;  // rows
  for (Index k = 0; k < depth; k += kPerWord) {
    for (Index row = k + kAhead; row < std::min(depth, k + kAhead + kPerWord); ++row)
      prefetch(from + row * step, columns);
    for (Index column = 0; column < round_up(columns, kPanel); column += kLanes) {
      Bits word{};
      TD_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        if (k + i >= depth || column >= columns) break;
        const int8_t* at = from + (k + i) * step + column;
        const Ints codes = column + kLanes <= columns
                               ? widen(at)
                               : __builtin_convertvector(load(at, columns - column), Ints);
        word |= (Bits(codes) & ((1u << kCodeBits) - 1)) << i * kCodeBits;
      }
      store(panels.at(k / kPerWord, column), Vec(word ^ kOffsets));
    }
  }
}

// The sums of kTileRows rows, from `first` on, with one panel.
__attribute__((noinline)) void multiply_tile(const Rounded& x, Index first, Index words, const float* panel,
                                             float* sums, Index width) {
  Bits totals[kTileRows][kTileVectors] = {};
  const Index step = x.step;
  const Code* from = x.codes + first * step;
  for (const float* end = panel + words * kPanel; panel != end; panel += kPanel, from += kPerWord) {
    Bits weights[kTileVectors];
    TD_UNROLL
    for (int v = 0; v < kTileVectors; ++v) weights[v] = Bits(load(panel + v * kLanes));
    TD_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      uint32_t word;
      std::memcpy(&word, from + row * step, sizeof word);
      TD_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        totals[row][v] = add_products(totals[row][v], weights[v], word + Bits{});
    }
  }
  TD_UNROLL
  for (int row = 0; row < kTileRows; ++row) {
    const uint32_t excess = x.excesses[first + row];
    const float size = x.steps[first + row];
    TD_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      store(sums + row * width + v * kLanes,
            __builtin_convertvector(Ints(totals[row][v] - excess), Vec) * size);
  }
}

// Each task packs some columns of the weights over the whole depth, and multiplies some of the rows by them.
void multiply_in_integers(const Call& call, const Input& input, bool is_transposed, const Output& output) {
  const Rounded x(call, input);
  const Index matrices = input.x[0], depth = input.depth, columns = call.output(0)[2];
  const Index words = ceil_div(depth, kPerWord), wanted = ceil_div(4 * call.threads, matrices);
  const Index most_columns = std::clamp<Index>(kPackedBytes / 4 / words, 2 * kMostBlock, 512);
  const Index width = even_part(columns, most_columns, kMostBlock), across = ceil_div(columns, width);
  const Index height =
      even_part(input.rows, std::max<Index>(ceil_div(input.rows, ceil_div(wanted, across)), 128), kBand);
  const Index each = across * ceil_div(input.rows, height);

  call.parallel_for(matrices * each, [&](Index task) {
    const Index matrix = task / each, top = task % each / across * height, left = task % across * width;
    const Index count = std::min(width, columns - left), bottom = std::min(input.rows, top + height);
    const int8_t* codes = static_cast<int8_t*>(call.input(1).data) + matrix * depth * columns;
    Panels panels(words, count);
    is_transposed ? pack_columns(panels, codes + left * depth, depth, count)
                  : pack_rows(panels, codes + left, columns, depth, count);
    Scratch<> sums(kBand * width);
    for (Index first = top; first < bottom; first += kBand) {
      const Block done{matrix * input.rows + first, std::min(kBand, bottom - first), left, count};
      for (Index column = 0; column < count; column += kPanel) {
        for (Index row = 0; row < done.rows; row += kTileRows)
          multiply_tile(x, done.row + row, words, panels.at(0, column), sums + row * width + column, width);
      }
      output.finish(sums, width, done);
    }
  });
}
#endif

// Inputs: x, the codes, and the scales of the inputs and of the outputs, with a leading axis of matrices, and
// the epilogue's operands. Options: whether the codes are transposed, whether x is rounded, the blocks of the
// two rotations, and the epilogue's steps.
TD_KERNEL(int8_matmul) {
  const Buffer &x = call.input(0), &codes = call.input(1), &before = call.input(2), &after = call.input(3);
  const bool is_transposed = call.option(0, 0, 1), rounds = call.option(1, 0, 1);
  const Index inner = call.option(2, 1, kMostBlock), outer = call.option(3, 1, kMostBlock);
  require(x.shape.size() == 3 && x.is_real() && before.is_real() && after.is_real() && codes.is_int8(),
          "the codes must be int8, and x and the scales float32 or bfloat16");
  const Index matrices = x[0], rows = x[1], depth = x[2], columns = after[1];
  require(is_transposed ? codes.has_shape({matrices, columns, depth})
                        : codes.has_shape({matrices, depth, columns}),
          "the codes do not fit");
  require(before.has_shape({matrices, depth}) && after.has_shape({matrices, columns}) &&
              call.output(0).has_shape({matrices, rows, columns}),
          "the scales or the result do not fit");
  require(kMostBlock % inner == 0 && kMostBlock % outer == 0 && depth % inner == 0 && columns % outer == 0,
          "a block must be a power of two that divides its axis");
  Scratch<> input_scales(before.size()), output_scales(after.size());
  before.read(0, before.size(), input_scales);
  after.read(0, after.size(), output_scales);
  const Input input{x, input_scales, rows, depth, inner};
  const Output output(call, output_scales, outer);
#if defined(__AVX2__)
  if (rounds && rows > kFewRows && depth <= kMostDepth)
    return multiply_in_integers(call, input, is_transposed, output);
#endif
  multiply_in_floats(call, input, is_transposed, rounds, output);
}

}  // namespace
}  // namespace td::int8
