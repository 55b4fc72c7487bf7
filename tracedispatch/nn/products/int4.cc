// Products with a weight in 4 bits, laid out as int4.py describes.

#include <numeric>

#include "nn/products/few_rows.h"

namespace td::int4 {
namespace {

constexpr int kPerWord = 8;

TD_INLINE Bits load_words(const uint32_t* from, Index count) {
  if (count >= kLanes) return read_lanes<uint32_t>(from);
  uint32_t some[kLanes] = {};
  for (Index i = 0; i < count; ++i) some[i] = from[i];
  return read_lanes<uint32_t>(some);
}

// Code `at` of each word, times 1 / unit(at). It is masked where it lies, which saves a shift. Only the last
// is shifted, since it would be taken for a sign.
TD_INLINE Vec code(Bits words, int at) {
  return __builtin_convertvector(Ints(at == kPerWord - 1 ? words >> 28 : words & (15u << 4 * at)), Vec);
}
constexpr float unit(int at) { return at == kPerWord - 1 ? 1.f : 1.f / (1 << 4 * at); }

// One group of rows of a weight, from some column on.
struct Group {
  const uint32_t* codes;  // [words][step]
  const BFloat16 *scales, *offsets;
  Index words, step;
};

struct Weight final : Source {
  explicit Weight(const Call& call)
      : Source(call.input(1)),
        scales(call.input(2)),
        offsets(call.input(3)),
        groups(scales[1]),
        words(buffer[1] / groups),
        columns(buffer[2]) {}

  Group group(Index matrix, Index number, Index column) const {
    const Index row = matrix * groups + number;
    return {static_cast<uint32_t*>(buffer.data) + row * words * columns + column,
            static_cast<BFloat16*>(scales.data) + row * columns + column,
            static_cast<BFloat16*>(offsets.data) + row * columns + column, words, columns};
  }

  void copy(Index matrix, Block block, float* to, Index step) const override {
    for (Index k = block.row; k < block.row + block.rows; ++k, to += step) {
      const Group g = group(matrix, k / kPerWord / words, block.column);
      const uint32_t* codes = g.codes + k / kPerWord % words * columns;
      const int shift = k % kPerWord * 4;
      for (Index i = 0; i < block.columns; i += kLanes) {
        const Index count = block.columns - i;
        const Vec numbers = __builtin_convertvector(Ints(load_words(codes + i, count) >> shift & 15), Vec);
        store(to + i, numbers * load(g.scales + i, count) + load(g.offsets + i, count), count);
      }
    }
  }

  const Buffer &scales, &offsets;
  const Index groups, words, columns;  // `words` are those of one column in one group
};

// The inputs of one group: each times its unit, and their plain sum, by which the offsets are multiplied.
struct Inputs {
  const float *scaled, *totals;
  Index step, totals_step;
};

// sums[row][column] += x[row] · weight[:, column] over one group, for `Vectors` vectors of columns.
template <int Rows, int Vectors>
TD_INLINE void add_tile(Inputs x, Group g, Index column, Index count, float* sums, Index width) {
  Vec totals[Rows][Vectors] = {};
  for (Index word = 0; word < g.words; ++word) {
    const uint32_t* from = g.codes + word * g.step + column;
    Bits words[Vectors];
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      words[v] = load_words(from + v * kLanes, count);
      if (v * kLanes % 16 == 0) prefetch_at(from + v * kLanes, g.words * g.step);
    }
    TD_UNROLL
    for (int at = 0; at < kPerWord; ++at) {
      TD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec codes = code(words[v], at);
        TD_UNROLL
        for (int row = 0; row < Rows; ++row)
          totals[row][v] += x.scaled[row * x.step + word * kPerWord + at] * codes;
      }
    }
  }
  prefetch_at(g.scales + column, g.step);
  prefetch_at(g.offsets + column, g.step);
  TD_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Index first = column + v * kLanes;
    const Vec scales = load(g.scales + first, count), offsets = load(g.offsets + first, count);
    TD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      float* to = sums + row * width + first;
      store(to, load(to) + totals[row][v] * scales + x.totals[row * x.totals_step] * offsets);
    }
  }
}

template <int Rows>
__attribute__((noinline)) void add_group(Inputs x, Group g, Index columns, float* sums, Index width) {
  constexpr int kVectors = Rows > 2 ? 2 : 4;  // enough independent sums to hide the latency of adding to one
  Index i = 0;
  for (; i + kVectors * kLanes <= columns; i += kVectors * kLanes)
    add_tile<Rows, kVectors>(x, g, i, kLanes, sums, width);
  for (; i < columns; i += kLanes) add_tile<Rows, 1>(x, g, i, columns - i, sums, width);
}

// Calls add(block, number of a group, sums). Each task takes some whole groups of a block of columns.
template <class Add>
void sum_over_groups(const Call& call, const Weight& w, const Epilogue& epilogue, Add add) {
  const Index matrices = call.input(0)[0], rows = call.input(0)[1], count = w.groups;
  const Index widest = rows == 1 ? 8192 : std::max<Index>(2048 / rows, 512);
  const Index depth = call.input(0)[2], bytes = w.buffer.size() * sizeof(uint32_t);
  const Index size = w.words * kPerWord;
  const Split split =
      split_depth_first(call, {matrices, rows, depth, w.columns, bytes}, {widest, 4 * kLanes, size});
  const Index width = split.width, groups = split.part_depth / size;
  sum_in_parts(call, split, epilogue, [=](Block block, Index part, float* sums) {
    for (Index number = part * groups; number < std::min(count, (part + 1) * groups); ++number)
      add(block, number, sums, width);
  });
}

void multiply_few_rows(const Call& call, const Weight& w, const Epilogue& epilogue) {
  const Buffer& given = call.input(0);
  const Index matrices = given[0], rows = given[1], depth = given[2], size = w.words * kPerWord;
  Scratch<> x(given.size()), totals(matrices * rows * w.groups);
  given.read(0, given.size(), x);
  for (Index group = 0; group < matrices * rows * w.groups; ++group) {
    float each[kPerWord] = {};
    for (float* from = x + group * size; from < x + (group + 1) * size; from += kPerWord) {
      TD_UNROLL
      for (int at = 0; at < kPerWord; ++at) each[at] += from[at], from[at] *= unit(at);
    }
    totals[group] = std::accumulate(each, each + kPerWord, 0.f);
  }
  const auto add = [=, &w, x = +x, totals = +totals](Block block, Index number, float* sums, Index width) {
    const Group g = w.group(block.row / rows, number, block.column);
    for (Index row = 0, left = rows; left > 0; left = rows - row) {
      const Index at = block.row + row;
      const Inputs inputs{x + at * depth + number * size, totals + at * w.groups + number, depth, w.groups};
      (left >= 4   ? add_group<4>
       : left >= 2 ? add_group<2>
                   : add_group<1>)(inputs, g, block.columns, sums + row * width, width);
      row += left >= 4 ? 4 : left >= 2 ? 2 : 1;
    }
  };
  sum_over_groups(call, w, epilogue, add);
}

#if defined(__AVX2__)
// Making a float of each code takes longer than reading it, unless several rows share the work. So a single
// row's inputs become integers instead, each of three signed bytes, and bytes are multiplied by bytes.
constexpr int kDigits = 3;
constexpr int kRunWords = 4;  // their sum with one digit of the inputs fits in 16 bits, and with all in 32
constexpr int kRun = kRunWords * kPerWord;

// A run of inputs, in units of 2^-21 of its largest power of two. That loses as little as a sum in float32.
struct Run {
  uint32_t digits[kRunWords][2][4];  // [word][even or odd inputs][digit, and one to spare], each of 4 inputs
  float unit;
  float total;  // which the offsets multiply, so an input that is not finite spoils every result
};

Run as_digits(const float* x) {
  Vec totals{}, peaks{};
  TD_UNROLL
  for (int i = 0; i < kRun; i += kLanes) totals += load(x + i), peaks = larger(magnitude(load(x + i)), peaks);
  const int exponent = std::max(Ints(splat(largest(peaks)))[0] >> 23, 22) - 21;  // biased, of a normal number
  const auto power = [](int biased) { return __m256(_mm256_set1_epi32(biased << 23)); };
  const __m256i even_first = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
  const __m256i by_digit =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const __m256i middle = _mm256_set1_epi32(0x8080);  // takes the lower digits from 0...255 to -128...127
  Run run{{}, power(exponent)[0], sum(totals)};
  TD_UNROLL
  for (int word = 0; word < kRunWords; ++word) {
    const __m256i whole = _mm256_cvtps_epi32(_mm256_loadu_ps(x + word * kPerWord) * power(254 - exponent));
    const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_add_epi32(whole, middle) ^ middle, even_first);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(run.digits[word]), _mm256_shuffle_epi8(bytes, by_digit));
  }
  return run;
}

// Each of these multiplies its operands, and adds neighbouring products into a number of twice the width.
typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
#if defined(__AVX512F__)
TD_INLINE Shorts in_pairs(Bits codes, Bits digits) {
  return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(digits)));
}
TD_INLINE Bits in_pairs(Shorts a, Shorts b) { return Bits(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#else
TD_INLINE Shorts in_pairs(Bits codes, Bits digits) {
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(digits)));
}
TD_INLINE Bits in_pairs(Shorts a, Shorts b) { return Bits(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
#endif

// sums[column] += x · weight[:, column] over one run, for `Vectors` vectors of columns.
template <int Vectors>
TD_INLINE void add_run_tile(const Run& x, Group g, Index column, Index count, float* sums) {
  Shorts totals[Vectors][kDigits] = {};
  TD_UNROLL
  for (int word = 0; word < kRunWords; ++word) {
    const uint32_t* from = g.codes + word * g.step + column;
    prefetch_at(from, kRunWords * g.step);
    Bits words[Vectors];
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) words[v] = load_words(from + v * kLanes, count);
    TD_UNROLL
    for (int i = 0; i < 2 * kDigits; ++i) {
      const int odd = i / kDigits, digit = i % kDigits;
      TD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        totals[v][digit] += in_pairs(words[v] >> 4 * odd & 0x0F0F0F0F, x.digits[word][odd][digit] + Bits{});
        asm("" : "+v"(totals[v][digit]));  // or GCC makes all the products first, and runs out of registers
      }
    }
  }
  prefetch_at(g.scales + column, g.step);
  prefetch_at(g.offsets + column, g.step);
  TD_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Index first = column + v * kLanes;
    const Bits whole = in_pairs(totals[v][0], 1 + Shorts{}) + in_pairs(totals[v][1], 256 + Shorts{}) +
                       (in_pairs(totals[v][2], 1 + Shorts{}) << 16);
    const Vec products = __builtin_convertvector(Ints(whole), Vec) * x.unit;
    store(sums + first, load(sums + first) + products * load(g.scales + first, count) +
                            x.total * load(g.offsets + first, count));
  }
}

__attribute__((noinline)) void add_run(const Run x, Group g, Index columns, float* sums) {
  constexpr int kVectors = 16 / kLanes;  // a cache line of each word
  Index i = 0;
  for (; i + kVectors * kLanes <= columns; i += kVectors * kLanes)
    add_run_tile<kVectors>(x, g, i, kLanes, sums);
  for (; i < columns; i += kLanes) add_run_tile<1>(x, g, i, columns - i, sums);
}

void multiply_one_row(const Call& call, const Weight& w, const Epilogue& epilogue) {
  const Index count = call.input(0).size() / kRun, per_group = w.words / kRunWords;
  Scratch<> x(count * kRun);
  Scratch<Run> runs(count);
  call.input(0).read(0, count * kRun, x);
  for (Index run = 0; run < count; ++run) runs[run] = as_digits(x + run * kRun);
  sum_over_groups(call, w, epilogue, [=, &w, runs = +runs](Block block, Index number, float* sums, Index) {
    Group g = w.group(block.row, number, block.column);
    for (Index run = 0; run < per_group; ++run, g.codes += kRunWords * g.step)
      add_run(runs[(block.row * w.groups + number) * per_group + run], g, block.columns, sums);
  });
}
#endif

// sums[k] = x · weight[k, :] for the rows k of one group. `x` ends in zeros, and `scaled` is scratch like it.
void dot_group(const float* x, Group g, float* scaled, float* sums) {
  Vec offsets{};
  for (Index i = 0; i < g.step; i += kLanes) {
    store(scaled + i, load(x + i) * load(g.scales + i, g.step - i));
    offsets += load(x + i) * load(g.offsets + i, g.step - i);
  }
  const float offset = sum(offsets);
  for (Index word = 0; word < g.words; ++word) {
    const uint32_t* from = g.codes + word * g.step;
    Vec totals[kPerWord] = {};
    const auto add = [&](Index i, Index count) __attribute__((always_inline)) {
      const Bits words = load_words(from + i, count);
      const Vec inputs = load(scaled + i);
      prefetch_at(from + i, 512);
      TD_UNROLL
      for (int at = 0; at < kPerWord; ++at) totals[at] += inputs * code(words, at);
    };
    Index i = 0;
    for (; i + kLanes <= g.step; i += kLanes) add(i, kLanes);
    if (i < g.step) add(i, g.step - i);
    TD_UNROLL
    for (int at = 0; at < kPerWord; ++at) sums[word * kPerWord + at] = sum(totals[at]) * unit(at) + offset;
  }
}

void multiply_few_rows_transposed(const Call& call, const Weight& w, const Epilogue& epilogue) {
  const Buffer& given = call.input(0);
  const Index matrices = given[0], rows = given[1], step = round_up(w.columns, kLanes);
  const Index size = w.words * kPerWord, width = round_up(size, kLanes);
  Scratch<> x(matrices * rows * step);
  std::fill_n(+x, matrices * rows * step, 0.f);
  for (Index row = 0; row < matrices * rows; ++row) given.read(row * w.columns, w.columns, x + row * step);
  call.parallel_ranges(matrices * w.groups, size * w.columns / 4, [&](Index first, Index last) {
    Scratch<> scaled(step), sums(rows * width);
    std::fill_n(+sums, rows * width, 0.f);
    for (Index task = first; task < last; ++task) {
      const Index matrix = task / w.groups, number = task % w.groups;
      for (Index row = 0; row < rows; ++row)
        dot_group(x + (matrix * rows + row) * step, w.group(matrix, number, 0), scaled, sums + row * width);
      epilogue.finish(sums, width, {matrix * rows, rows, number * size, size});
    }
  });
}

// Inputs: x, the codes, the scales and the offsets, with a leading axis of matrices, and the epilogue's
// operands. Options: whether the weight is transposed, and the epilogue's steps.
TD_KERNEL(int4_matmul) {
  const Buffer &x = call.input(0), &codes = call.input(1), &scales = call.input(2), &offsets = call.input(3);
  const bool is_transposed = call.option(0, 0, 1);
  require(codes.shape.size() == 3 && codes.type == Type::kUnsigned && codes.width == 4,
          "the codes must be uint32");
  require(scales.type == Type::kBFloat16 && offsets.type == Type::kBFloat16 && x.is_real(),
          "the scales and offsets must be bfloat16, and x that or float32");
  const Index matrices = codes[0], rows = x[1], groups = scales[1];
  require(scales.has_shape({matrices, groups, codes[2]}) && offsets.shape == scales.shape &&
              codes[1] % groups == 0,
          "the scales or the offsets do not fit");
  const Index depth = is_transposed ? codes[2] : codes[1] * kPerWord;
  const Index columns = is_transposed ? codes[1] * kPerWord : codes[2];
  require(x.has_shape({matrices, rows, depth}) && call.output(0).has_shape({matrices, rows, columns}),
          "x or the result does not fit");
  const Weight weight(call);
  const Epilogue epilogue(call, 1, 4);
#if defined(__AVX2__)
  if (rows == 1 && !is_transposed && weight.words % kRunWords == 0)
    return multiply_one_row(call, weight, epilogue);
#endif
  if (rows <= kFewRows)
    return (is_transposed ? multiply_few_rows_transposed : multiply_few_rows)(call, weight, epilogue);
  const Dense left(x);
  multiply(call, {matrices, rows, depth, columns, left, false, codes, is_transposed, &weight}, epilogue);
}

}  // namespace
}  // namespace td::int4
