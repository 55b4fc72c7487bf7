// Attention's operands, one head's part of them, and the rows of floats in which that is worked on.
#pragma once

#include <array>

#include "native/tiles.h"

namespace td::attention {

constexpr Index kKeysASum = 3072;  // summed apart, so that the error does not grow with the keys

using Place = std::array<Index, 3>;  // batch, head, and member of the head's group

// One head's matrix within a buffer.
struct Matrix {
  const Buffer* buffer;
  Index first, step, rows, columns;

  Index start(Index row) const { return first + (rows == 1 ? 0 : row * step); }
  void expect(Index from, Index count, Upcoming& upcoming) const {
    for (Index row = from; row < std::min(rows, from + count); ++row) {
      upcoming.add(static_cast<char*>(buffer->data) + start(row) * buffer->width, columns * buffer->width);
    }
  }
};

inline Index within(const Buffer& buffer, size_t axis, Index index) { return buffer[axis] == 1 ? 0 : index; }

// Of [batch, position, head, member, feature].
inline Matrix by_position(const Buffer& b, Place at) {
  const Index step = b[2] * b[3] * b[4], head = within(b, 2, at[1]) * b[3] + within(b, 3, at[2]);
  return {&b, within(b, 0, at[0]) * b[1] * step + head * b[4], step, b[1], b[4]};
}

// Of [batch, head, member, query, key].
inline Matrix by_head(const Buffer* b, Place at) {
  if (b == nullptr) return {};
  const Index head = (within(*b, 0, at[0]) * (*b)[1] + within(*b, 1, at[1])) * (*b)[2] + within(*b, 2, at[2]);
  return {b, head * (*b)[3] * (*b)[4], (*b)[4], (*b)[3], (*b)[4]};
}

// Rows of floats, padded with zeros to whole vectors, and to a multiple of `unit` rows.
struct Rows {
  Rows(Index rows, Index columns, Index unit = kTileRows)
      : step(round_up(columns, 2 * kLanes) + kLanes), size(round_up(rows, unit) * step), data(size) {
    std::fill_n(+data, size, 0.f);
  }
  float* operator[](Index row) const { return data + row * step; }
  Left left(Index column = 0) const { return {data + column, step, 1}; }
  Left transposed(Index column) const { return {data + column, 1, step}; }
  void read(const Matrix& m, Index first, Index rows, Index top = 0) {
    for (Index i = 0; i < rows; ++i) m.buffer->read(m.start(first + i), m.columns, (*this)[top + i]);
  }
  void scale(Index row, Index columns, float factor) {
    for (Index i = 0; i < columns; i += kLanes) store((*this)[row] + i, load((*this)[row] + i) * factor);
  }

  const Index step, size;  // an odd number of vectors, so that rows fall in different cache sets
  Scratch<> data;
};

struct Span {
  Index first, last;
  Index size() const { return last - first; }
};

// to[rows][columns] = the sum, in doubles, of what sum_over(part) leaves in `to` for each part of the keys.
template <class Sum>
void sum_in_parts(Index rows, Span keys, Index columns, Rows& to, Sum sum_over) {
  if (keys.size() <= kKeysASum) return sum_over(keys);
  std::vector<double> totals(rows * columns);
  for (Index first = keys.first; first < keys.last; first += kKeysASum) {
    sum_over(Span{first, std::min(keys.last, first + kKeysASum)});
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) totals[i * columns + j] += to[i][j];
    }
  }
  for (Index i = 0; i < rows; ++i) std::copy_n(&totals[i * columns], columns, to[i]);
}

// Inputs: query, key, value; the bias, the mask and dropout's mask if there are any; and for each set of
// ranges, the keys' labels [..., 1, keys] and the queries' bounds [..., queries or 1, 2].
// Options: is_causal, has_bias, has_mask, has_dropout, and the number of those sets. Numbers: scale, fill,
// the soft cap or 0, and the gain of the weights that dropout keeps.
struct Problem {
  explicit Problem(const Call& call)
      : query(call.input(0)),
        key(call.input(1)),
        value(call.input(2)),
        is_causal(call.option(0, 0, 1)),
        bias(call.option(1, 0, 1) ? &call.input(3) : nullptr),
        mask(call.option(2, 0, 1) ? &call.input(bias ? 4 : 3) : nullptr),
        keep(call.option(3, 0, 1) ? &call.input(3 + bool(bias) + bool(mask)) : nullptr),
        scale(call.numbers.at(0)),
        fill(call.numbers.at(1)),
        cap(call.numbers.at(2)),
        gain(call.numbers.at(3)),
        queries(query[1]),
        keys(key[1]),
        depth(query[4]),
        features(value[4]),
        heads(query[0] * query[2] * query[3]) {
    const auto spans_heads = [&](const Buffer& b, size_t head_axis) {
      const auto fits = [&](size_t axis, Index size) { return b[axis] == 1 || b[axis] == size; };
      return b.shape.size() == 5 && b.size() > 0 && fits(0, query[0]) && fits(head_axis, query[2]) &&
             fits(head_axis + 1, query[3]);
    };
    for (const Buffer* each : {&query, &key, &value})
      require(each->is_real() && spans_heads(*each, 2), "an operand does not fit");
    require(key[4] == depth && value[1] == keys, "the keys do not fit the queries or the values");
    for (const Buffer* each : {bias, mask, keep}) {
      require(!each ||
                  (spans_heads(*each, 1) && ((*each)[3] == 1 || (*each)[3] == queries) && (*each)[4] == keys),
              "a bias or mask does not fit");
    }
    require((!bias || bias->is_real()) && (!mask || mask->type == Type::kBool) &&
                (!keep || keep->type == Type::kBool),
            "a bias or mask has the wrong dtype");
    const Index first = 3 + bool(bias) + bool(mask) + bool(keep);
    for (Index set = 0; set < call.option(4); ++set) {
      const Buffer &labels = call.input(first + 2 * set), &bounds = call.input(first + 2 * set + 1);
      for (const Buffer* each : {&labels, &bounds})
        require(each->type == Type::kSigned && each->width == 4 && spans_heads(*each, 1),
                "a range does not fit");
      require(
          labels[3] == 1 && labels[4] == keys && (bounds[3] == 1 || bounds[3] == queries) && bounds[4] == 2,
          "a range does not fit");
      ranges.emplace_back(&labels, &bounds);
    }
  }

  bool has_mask() const { return mask || !ranges.empty(); }
  Place place(Index head) const {
    return {head / query[3] / query[2], head / query[3] % query[2], head % query[3]};
  }
  bool is_like_query(const Buffer& b, Index last) const {
    return b.is_real() && b.has_shape({query[0], queries, query[2], query[3], last});
  }

  const Buffer &query, &key, &value;
  const bool is_causal;
  const Buffer *bias, *mask, *keep;
  const float scale, fill, cap, gain;
  const Index queries, keys, depth, features, heads;
  std::vector<std::pair<const Buffer*, const Buffer*>> ranges;
};

// The forward pass for so few queries that packing the keys and the values would take longer than it saves.
constexpr Index kFewQueries = 8;
void attend_with_few_queries(const Call& call, const Problem& p);

}  // namespace td::attention
