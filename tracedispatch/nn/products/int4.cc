// Products with a weight in 4 bits, laid out as int4.py describes.

#include <numeric>

#include "nn/products/blocked.h"

namespace td::int4 {
namespace {

constexpr int kPerWord = 8;
constexpr Index kFewRows = 12;
constexpr Index kTaskWords = 1 << 14;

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

// The address may lie past the array, which a prefetch is allowed to.
template <class T>
TD_INLINE void read_ahead(const T* at, Index distance) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(at) + distance * sizeof(T)), 0, 2);
}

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
      if (v * kLanes % 16 == 0) read_ahead(from + v * kLanes, g.words * g.step);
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
  read_ahead(g.scales + column, g.step);
  read_ahead(g.offsets + column, g.step);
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

// Each task reads some whole groups of a block of columns. The last to finish a block adds up their sums.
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

  const Index most_columns = std::max<Index>(2048 / rows, 512);
  const Index width = round_up(ceil_div(w.columns, ceil_div(w.columns, most_columns)), 4 * kLanes);
  const Index across = ceil_div(w.columns, width), blocks = matrices * across;
  const Index most_groups = std::max(ceil_div(kTaskWords, width * w.words), ceil_div(w.groups * blocks, 32));
  const Index groups = ceil_div(w.groups, ceil_div(w.groups, most_groups));
  const Index parts = ceil_div(w.groups, groups), each = rows * width;
  Scratch<> all_sums(blocks * parts * each);
  std::vector<std::atomic<Index>> finished(blocks);

  call.parallel_for(blocks * parts, [&](Index task) {
    const Index block = task / parts, matrix = block / across, first = block % across * width;
    const Index columns = std::clamp<Index>(w.columns - first, 0, width), start = task % parts * groups;
    float* sums = all_sums + task * each;
    std::fill_n(sums, each, 0.f);
    for (Index number = start; number < std::min(w.groups, start + groups); ++number) {
      const Group g = w.group(matrix, number, first);
      for (Index row = 0, left = rows; left > 0; left = rows - row) {
        const Index at = matrix * rows + row;
        const Inputs inputs{x + at * depth + number * size, totals + at * w.groups + number, depth, w.groups};
        (left >= 4   ? add_group<4>
         : left >= 2 ? add_group<2>
                     : add_group<1>)(inputs, g, columns, sums + row * width, width);
        row += left >= 4 ? 4 : left >= 2 ? 2 : 1;
      }
    }
    if (++finished[block] < parts) return;
    float* total = all_sums + block * parts * each;
    for (Index part = 1; part < parts; ++part) {
      for (Index i = 0; i < each; i += kLanes)
        store(total + i, load(total + i) + load(total + part * each + i));
    }
    epilogue.finish(total, width, {matrix * rows, rows, first, columns});
  });
}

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
      read_ahead(from + i, 512);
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
  if (rows <= kFewRows)
    return (is_transposed ? multiply_few_rows_transposed : multiply_few_rows)(call, weight, epilogue);
  const Dense left(x);
  multiply(call, {matrices, rows, depth, columns, left, false, codes, is_transposed, &weight}, epilogue);
}

}  // namespace
}  // namespace td::int4
