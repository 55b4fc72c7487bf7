// Attention and its gradient, for one head and one block of queries at a time, whose logits stay in the
// cache.
//
// Keys at either end that a mask or a bias hides from the whole block are skipped, but only where that
// changes nothing: all operands are finite, and each row's largest logit is so far above any that was skipped
// that the weights of those are exactly zero. Otherwise the block is computed whole, and has the plain
// lowering's NaNs.
//
// A single query, as in decoding, reads its keys and values once, where they lie. Packing them would take
// longer than that, and so would the test that allows skipping.

#include <array>
#include <cmath>
#include <cstring>

#include "native/functions.h"
#include "native/tiles.h"

namespace td::attention {
namespace {

constexpr Index kQueries = 8 * kTileRows;
constexpr Index kKeysAtOnce = 96;  // whose values stay in the first-level cache for all tiles of a block
constexpr Index kKeysASum = 32 * kKeysAtOnce;  // summed apart, so that the error does not grow with the keys
constexpr Index kKeysAStep = 32;               // in the first, coarse search for visible keys
static_assert(kKeysAStep % kLanes == 0 && kKeysASum % kLanes == 0);
constexpr float kHiding = -5000;      // the least that people add to a logit to mask it is 10,000
constexpr float kUnderflowGap = 128;  // exp(-88) is already zero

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

Index within(const Buffer& buffer, size_t axis, Index index) { return buffer[axis] == 1 ? 0 : index; }

// Of [batch, position, head, member, feature].
Matrix by_position(const Buffer& b, Place at) {
  const Index step = b[2] * b[3] * b[4], head = within(b, 2, at[1]) * b[3] + within(b, 3, at[2]);
  return {&b, within(b, 0, at[0]) * b[1] * step + head * b[4], step, b[1], b[4]};
}

// Of [batch, head, member, query, key].
Matrix by_head(const Buffer* b, Place at) {
  if (b == nullptr) return {};
  const Index head = (within(*b, 0, at[0]) * (*b)[1] + within(*b, 1, at[1])) * (*b)[2] + within(*b, 2, at[2]);
  return {b, head * (*b)[3] * (*b)[4], (*b)[4], (*b)[3], (*b)[4]};
}

// The largest magnitude, or infinity if anything is not finite.
float bound_of(const Matrix& m, Index first_row, Index rows) {
  Ints most = {};
  m.buffer->with_reals([&](auto* data) {
    for (Index row = first_row; row < first_row + rows; ++row) {
      for (Index i = 0; i < m.columns; i += kLanes) {
        const Ints bits = Ints(magnitude(load(data + m.start(row) + i, m.columns - i)));
        most = bits > most ? bits : most;
      }
    }
  });
  return largest(Vec(most) == Vec(most) ? Vec(most) : splat(kInfinity));
}

Panels packed(const Matrix& m, bool transposes) {
  return transposes ? Panels(m.columns, m.rows) : Panels(m.rows, m.columns);
}

void pack(Panels& to, const Matrix& m, bool transposes) {
  m.buffer->with_reals([&](auto* data) {
    transposes ? to.pack_columns(data + m.first, m.step, m.columns, m.rows)
               : to.pack_rows(data + m.first, m.step, m.rows, m.columns);
  });
}

// Rows of floats, padded with zeros to whole tiles and vectors.
struct Rows {
  Rows(Index rows, Index columns)
      : step(round_up(columns, 2 * kLanes) + kLanes), size(round_up(rows, kTileRows) * step), data(size) {
    std::fill_n(+data, size, 0.f);
  }
  float* operator[](Index row) const { return data + row * step; }
  Left left(Index column = 0) const { return {data + column, step, 1}; }
  Left transposed(Index column) const { return {data + column, 1, step}; }
  void read(const Matrix& m, Index first, Index rows) {
    for (Index i = 0; i < rows; ++i) m.buffer->read(m.start(first + i), m.columns, (*this)[i]);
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

// c[rows][columns] = a[rows][depth] · b[depth][columns], or adds that. `columns` starts at a whole vector.
void multiply(Index rows, Span depth, Span columns, Left a, const Panels& b, float* c, Index c_step,
              bool adds, Upcoming* upcoming = nullptr) {
  int tiles = ceil_div(rows, kTileRows) * ((columns.last - 1) / kPanel - columns.first / kPanel + 1);
  for (Index k = depth.first; k < depth.last; k += kKeysAtOnce) {
    for (Index column = columns.first, end; column < columns.last; column = end) {
      end = std::min(columns.last, (column / kPanel + 1) * kPanel);
      for (Index row = 0; row < rows; row += kTileRows) {
        multiply_tile(std::min(kKeysAtOnce, depth.last - k), end - column, a.from(row, k), b.at(k, column),
                      c + row * c_step + column, c_step, adds || k > depth.first,
                      upcoming && tiles > 0 ? upcoming->share(tiles--) : Upcoming::Lines{});
      }
    }
  }
}

// to[rows][columns] = a[rows][keys] · b[keys][columns]
void multiply_over_keys(Index rows, Span keys, Index columns, Left a, const Panels& b, Rows& to) {
  if (keys.size() <= kKeysASum) return multiply(rows, keys, {0, columns}, a, b, to[0], to.step, false);
  std::vector<double> totals(rows * columns);
  for (Index first = keys.first; first < keys.last; first += kKeysASum) {
    multiply(rows, {first, std::min(keys.last, first + kKeysASum)}, {0, columns}, a, b, to[0], to.step,
             false);
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) totals[i * columns + j] += to[i][j];
    }
  }
  for (Index i = 0; i < rows; ++i) std::copy_n(&totals[i * columns], columns, to[i]);
}

// logits[key] = query · keys[key], for a query that ends in zeros.
template <class T>
void dot_each_key(const float* query, const T* data, const Matrix& keys, float* logits) {
  for (Index first = 0; first < keys.rows; first += kLanes) {
    Vec sums[kLanes] = {};
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = data + keys.start(std::min(first + i, keys.rows - 1));
      prefetch(data + keys.start(std::min(first + kLanes + i, keys.rows - 1)), keys.columns);
    }
    for (Index k = 0; k < keys.columns; k += kLanes) {
      TD_UNROLL
      for (int i = 0; i < kLanes; ++i) sums[i] += load(query + k) * load(rows[i] + k, keys.columns - k);
    }
    transpose(sums);
    TD_UNROLL
    for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
    store(logits + first, sums[0]);
  }
}

// to = weights · values, for one row of weights.
template <class T>
void mix_each_value(const float* weights, const T* data, const Matrix& values, float* to) {
  constexpr int kStreams = 8;  // rows that are read side by side
  const Index width = round_up(values.columns, kLanes);
  std::vector<double> totals(width);
  for (Index first = 0; first < values.rows; first += kKeysASum) {
    const Index last = std::min(values.rows, first + kKeysASum);
    std::fill_n(to, width, 0.f);
    const auto add = [&](Index key, int count) __attribute__((always_inline)) {
      for (int i = 0; i < count; ++i)
        prefetch(data + values.start(std::min(key + kStreams + i, values.rows - 1)), values.columns);
      const T* from = data + values.start(key);
      for (Index j = 0; j < width; j += kLanes) {
        Vec some = {};
        for (int i = 0; i < count; ++i)
          some += weights[key + i] * load(from + i * values.step + j, values.columns - j);
        store(to + j, load(to + j) + some);
      }
    };
    Index key = first;
    for (; key + kStreams <= last; key += kStreams) add(key, kStreams);
    for (; key < last; ++key) add(key, 1);
    for (Index j = 0; j < width; ++j) totals[j] += to[j];
  }
  std::copy_n(totals.begin(), values.columns, to);
}

// The sum of all lanes of term(j), for each vector of keys.
template <class Term>
TD_INLINE float sum_over_keys(Span keys, Term term) {
  double total = 0;
  for (Index first = keys.first; first < keys.last; first += kKeysASum) {
    const Index last = std::min(keys.last, first + kKeysASum);
    Vec some = {};
    _Pragma("GCC unroll 2") for (Index j = first; j < last; j += kLanes) some += term(j);
    total += sum(some);
  }
  return total;
}

// One head's part of a mask that is not stored: each key has a label, and each query sees a range of labels.
class LabelRanges {
 public:
  LabelRanges(const Matrix& labels, const Matrix& bounds)
      : bounds_(bounds), labels_(round_up(labels.columns, kKeysAStep)) {
    const int32_t* given = static_cast<int32_t*>(labels.buffer->data) + labels.first;
    std::fill(std::copy_n(given, labels.columns, labels_.begin()), labels_.end(), given[labels.columns - 1]);
    steps_.resize(labels_.size() / kKeysAStep);
    for (size_t j = 0; j < labels_.size(); ++j) steps_[j / kKeysAStep].include({labels_[j], labels_[j]});
  }

  TD_INLINE Ints shows(Index row, Index first) const {
    const Ints labels = read_lanes<int32_t>(&labels_[first]);
    const Range own = of_query(row);
    return (labels >= own.low) & (labels <= own.high);
  }

  // `keys` without the steps at either end that none of `rows` can see.
  Span narrowed(Span rows, Span keys) const {
    Range seen;
    for (Index row = rows.first; row < rows.last; ++row) seen.include(of_query(row));
    Span steps{keys.first / kKeysAStep, ceil_div(keys.last, kKeysAStep)};
    while (steps.size() > 0 && !seen.meets(steps_[steps.first])) ++steps.first;
    while (steps.size() > 0 && !seen.meets(steps_[steps.last - 1])) --steps.last;
    return {std::max(keys.first, steps.first * kKeysAStep), std::min(keys.last, steps.last * kKeysAStep)};
  }

 private:
  struct Range {
    int32_t low = INT32_MAX, high = INT32_MIN;
    void include(Range other) { low = std::min(low, other.low), high = std::max(high, other.high); }
    bool meets(Range other) const { return low <= other.high && other.low <= high; }
  };
  TD_INLINE Range of_query(Index row) const {
    const int32_t* ends = static_cast<int32_t*>(bounds_.buffer->data) + bounds_.start(row);
    return {ends[0], ends[1]};
  }

  Matrix bounds_;
  std::vector<int32_t> labels_;
  std::vector<Range> steps_;  // of the labels in each step of keys
};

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

// The weights of one head's queries, a block at a time.
class Head {
 public:
  Head(const Problem& problem, Place at)
      : p(problem),
        query(by_position(p.query, at)),
        key(by_position(p.key, at)),
        value(by_position(p.value, at)),
        queries(std::min(kQueries, p.queries), p.depth),
        weights(std::min(kQueries, p.queries), p.keys + kTileRows),
        bias_(by_head(p.bias, at)),
        mask_(by_head(p.mask, at)),
        keep_(by_head(p.keep, at)),
        keys_(p.queries == 1 ? Panels(1, 1) : packed(key, true)) {
    for (const auto& [labels, bounds] : p.ranges)
      ranges_.emplace_back(by_head(labels, at), by_head(bounds, at));
    if (p.queries == 1) return;
    pack(keys_, key, true);
    if (p.bias || ((p.has_mask() || p.is_causal) && p.fill <= kHiding)) {
      key_bound_ = bound_of(key, 0, p.keys);
      value_bound = bound_of(value, 0, p.keys);
    }
  }

  // Fills `weights` for these queries, before their division by `totals`, and returns the keys that count.
  Span weigh(Span rows, bool may_skip, Rows* slopes = nullptr) {
    queries.read(query, rows.first, rows.size());
    const Span all{0, p.keys};
    if (may_skip && value_bound < kInfinity) {
      const float product = bound_of(query, rows.first, rows.size()) * key_bound_ * p.depth;
      const float score = product * std::abs(p.scale);
      if (product < 1e37f && score < 1e37f) {
        float hidden_bias = -kInfinity;
        const Span seen = visible(rows, hidden_bias);
        const float hidden =
            std::max(hidden_bias + 2 * score, p.has_mask() || p.is_causal ? p.fill : -kInfinity);
        if (seen.size() > 0 && seen.size() < p.keys &&
            exponentiate(rows, seen, slopes) - hidden > kUnderflowGap)
          return seen;
      }
    }
    exponentiate(rows, all, slopes);
    return all;
  }

  // x where the query may see the kLanes keys from `first` on, and `otherwise` elsewhere.
  TD_INLINE Vec masked(Vec x, Index row, Index first, Vec otherwise) const {
    if (p.mask)
      x = load(static_cast<int8_t*>(p.mask->data) + mask_.start(row) + first, p.keys - first) != 0.f
              ? x
              : otherwise;
    for (const LabelRanges& each : ranges_) x = each.shows(row, first) ? x : otherwise;
    if (p.is_causal && first + kLanes > row + 1) x = lane_numbers() <= float(row - first) ? x : otherwise;
    return x;
  }

  // Applies dropout to one row of weights, or of their cotangents.
  void drop(float* values, Index row, Span keys) const {
    if (!p.keep) return;
    const int8_t* keep = static_cast<int8_t*>(p.keep->data) + keep_.start(row);
    for (Index j = keys.first; j < keys.last; j += kLanes)
      store(values + j, load(values + j) * (load(keep + j, p.keys - j) * p.gain));
  }

  const Problem& p;
  const Matrix query, key, value;
  Rows queries, weights;
  Upcoming upcoming;  // asked for while the logits are multiplied
  float totals[kQueries];
  float value_bound = kInfinity;

 private:
  TD_INLINE Vec bias_at(Index row, Index first) const {
    Vec bias;
    p.bias->with_reals([&](auto* data) { bias = load(data + bias_.start(row) + first, p.keys - first); });
    return bias;
  }

  // A first, coarse bound on the keys that the mask shows to any of `rows`. It reads the mask row by row.
  Span within_mask(Span rows, Span keys) const {
    constexpr Index kStep = kKeysAStep;
    const auto is_clear = [&](const char* from) {
      uint64_t words[kStep / 8], any = 0;
      std::memcpy(words, from, kStep);
      for (uint64_t word : words) any |= word;
      return any == 0;
    };
    const Index end = std::min(round_up(keys.last, kStep), p.keys / kStep * kStep);
    Span seen{end, end < keys.last ? keys.last : 0};
    for (Index row = rows.first; row < rows.last; ++row) {
      const char* mask = static_cast<char*>(p.mask->data) + mask_.start(row);
      Span own{0, end};
      while (own.first < seen.first && is_clear(mask + own.first)) own.first += kStep;
      while (own.last > std::max(seen.last, own.first) && is_clear(mask + own.last - kStep))
        own.last -= kStep;
      seen = {own.first, std::max(seen.last, own.last)};
    }
    return {std::min(seen.first, keys.last), std::min(seen.last, keys.last)};
  }

  // The keys between those that are hidden from all of `rows`, and the largest bias that hides one.
  Span visible(Span rows, float& hidden_bias) const {
    const bool fill_hides = p.fill <= kHiding, varies = bias_.rows > 1 || mask_.rows > 1 || !ranges_.empty();
    Vec most = splat(-kInfinity);
    const auto is_hidden = [&](Index first) {
      Vec here = splat(-kInfinity);
      for (Index row = rows.last - 1; row >= (varies ? rows.first : rows.last - 1); --row) {
        const Vec bias = p.bias ? bias_at(row, first) : Vec{};
        const Vec level =
            masked(bias == bias ? bias : splat(kInfinity), row, first, splat(fill_hides ? -kInfinity : 0));
        here = larger(first_lanes(level, p.keys - first, -kInfinity), here);
        if (row == rows.last - 1 && largest(here) > kHiding) return false;
      }
      if (largest(here) > kHiding) return false;
      most = larger(here, most);
      return true;
    };
    Span seen{0, round_up(p.is_causal && fill_hides ? std::min(p.keys, rows.last) : p.keys, kLanes)};
    if (p.mask && fill_hides && varies) seen = within_mask(rows, seen);
    for (const LabelRanges& each : ranges_) seen = fill_hides ? each.narrowed(rows, seen) : seen;
    while (seen.size() > 0 && is_hidden(seen.last - kLanes)) seen.last -= kLanes;
    while (seen.size() > 0 && is_hidden(seen.first)) seen.first += kLanes;
    hidden_bias = largest(most);
    return {seen.first, std::min(seen.last, p.keys)};
  }

  // Returns the least of the rows' largest logits, or minus infinity if a row is NaN.
  float exponentiate(Span rows, Span keys, Rows* slopes) {
    if (p.queries == 1) {
      p.key.with_reals([&](auto* data) { dot_each_key(queries[0], data, key, weights[0]); });
    } else {
      multiply(rows.size(), {0, p.depth}, keys, queries.left(), keys_, weights[0], weights.step, false,
               &upcoming);
    }
    const float scale = p.scale, cap = p.cap;
    const bool has_mask = p.has_mask(), has_bias = p.bias;
    float peaks[kQueries], lowest = kInfinity;
    for (Index i = 0; i < rows.size(); ++i) {
      float* logits = weights[i];
      const Index row = rows.first + i,
                  plain = has_mask ? 0 : std::min(keys.last, p.is_causal ? row + 1 : keys.last);
      Vec peak = splat(-kInfinity);
      Index j = keys.first;
      const auto whole_vectors = [&](auto bias) {
        for (; j + kLanes <= plain; j += kLanes) {
          const Vec logit = bias(load(logits + j) * scale, j);
          peak = larger(logit, peak);
          store(logits + j, logit);
        }
      };
      if (cap == 0 && !has_bias) whole_vectors([](Vec x, Index) { return x; });
      if (cap == 0 && has_bias) {
        p.bias->with_reals([&](auto* data) {
          whole_vectors([from = data + bias_.start(row)](Vec x, Index at) { return x + load(from + at); });
        });
      }
      for (; j < keys.last; j += kLanes) {
        Vec logit = load(logits + j) * scale;
        if (cap != 0) {
          const Vec ratio = tanh(logit / cap);
          if (slopes) store((*slopes)[i] + j, (1.f - ratio) * (1.f + ratio));
          logit = cap * ratio;
        }
        if (has_bias) logit += bias_at(row, j);
        if (j + kLanes > plain)
          logit = first_lanes(masked(logit, row, j, splat(p.fill)), keys.last - j, -kInfinity);
        peak = larger(logit, peak);
        store(logits + j, logit);
      }
      peaks[i] = largest(peak);
    }
    for (Index i = 0; i < rows.size(); ++i) {
      float* logits = weights[i];
      const float peak = peaks[i];
      totals[i] = sum_over_keys(keys, [&](Index j) __attribute__((always_inline)) {
        const Vec weight = exp_of_negative(load(logits + j) - peak);
        store(logits + j, weight);
        return weight;
      });
      lowest = std::min(lowest, std::isnan(totals[i]) ? -kInfinity : peak);
    }
    return lowest;
  }

  const Matrix bias_, mask_, keep_;
  std::vector<LabelRanges> ranges_;
  Panels keys_;
  float key_bound_ = kInfinity;
};

// Each part takes every `parts`-th block, which shares a causal mask's triangle evenly.
template <class Work>
void for_each_block(const Problem& p, Index part, Index parts, Work work) {
  for (Index first = part * kQueries; first < p.queries; first += parts * kQueries) {
    work(Span{first, std::min(p.queries, first + kQueries)});
  }
}

TD_KERNEL(attention) {
  const Problem p(call);
  require(p.is_like_query(call.output(0), p.features), "the result does not fit");
  const Index parts = std::min(ceil_div(p.queries, 4 * kQueries), ceil_div(4 * call.threads, p.heads));
  call.parallel_for(p.heads * parts, [&](Index task) {
    Head head(p, p.place(task / parts));
    const Matrix result = by_position(call.output(0), p.place(task / parts));
    Panels values = p.queries == 1 ? Panels(1, 1) : packed(head.value, false);
    if (p.queries > 1) pack(values, head.value, false);
    Rows mixed(std::min(kQueries, p.queries), p.features);
    for_each_block(p, task % parts, parts, [&](Span rows) {
      head.upcoming.clear();
      result.expect(rows.first, rows.size(), head.upcoming);
      head.query.expect(rows.first + parts * kQueries, kQueries, head.upcoming);
      const Span keys = head.weigh(rows, true);
      for (Index i = 0; i < rows.size(); ++i) head.drop(head.weights[i], rows.first + i, keys);
      // The weights are divided last, unless their sum with the values would overflow.
      for (bool is_divided : {false, true}) {
        if (p.queries == 1) {
          p.value.with_reals([&](auto* data) { mix_each_value(head.weights[0], data, head.value, mixed[0]); });
        } else {
          multiply_over_keys(rows.size(), keys, p.features, head.weights.left(), values, mixed);
        }
        Vec spoiled = {};
        for (Index i = 0; i < rows.size(); ++i) {
          if (!is_divided) mixed.scale(i, p.features, 1 / head.totals[i]);
          for (Index j = 0; j < p.features; j += kLanes) spoiled += 0.f * load(mixed[i] + j);
          result.buffer->write(result.start(rows.first + i), p.features, mixed[i]);
        }
        if (is_divided || sum(spoiled) == 0) break;
        for (Index i = 0; i < rows.size(); ++i) head.weights.scale(i, p.keys, 1 / head.totals[i]);
      }
    });
  });
}

// The cotangent of one head's logits, a block at a time. It is the call's last input that is pulled back.
struct Backward {
  Backward(const Call& call, const Problem& p, Place at)
      : head(p, at),
        grad(by_position(call.inputs.back(), at)),
        grads(std::min(kQueries, p.queries), p.features),
        dlogits(std::min(kQueries, p.queries), p.keys + kTileRows),
        slopes(p.cap != 0 ? kQueries : 0, p.keys),
        values(packed(head.value, true)) {
    pack(values, head.value, true);
  }

  // Also divides the head's weights by their totals, and applies dropout. With `to_scores`, it goes on
  // through the cap and the scale.
  Span pull_back(Span rows, bool to_scores) {
    const Problem& p = head.p;
    const bool is_finite =
        bound_of(grad, rows.first, rows.size()) * head.value_bound * p.features * std::abs(p.gain) < 1e37f;
    const Span keys = head.weigh(rows, is_finite, &slopes);
    grads.read(grad, rows.first, rows.size());
    multiply(rows.size(), {0, p.features}, keys, grads.left(), values, dlogits[0], dlogits.step, false);
    const float scale = to_scores ? p.scale : 1;
    const bool is_capped = to_scores && p.cap != 0;
    for (Index i = 0; i < rows.size(); ++i) {
      float *weights = head.weights[i], *d = dlogits[i];
      const Index row = rows.first + i, plain = p.has_mask() ? 0 : p.is_causal ? row + 1 : keys.last;
      const float share = 1 / head.totals[i];
      head.drop(d, row, keys);
      const float mean = sum_over_keys(keys, [&](Index j) __attribute__((always_inline)) {
        const Vec weight = load(weights + j) * share;
        store(weights + j, weight);
        return first_lanes(weight * load(d + j), keys.last - j, 0);
      });
      for (Index j = keys.first; j < keys.last; j += kLanes) {
        Vec slope = load(weights + j) * (load(d + j) - mean) * scale;
        if (j + kLanes > plain) slope = head.masked(slope, row, j, Vec{});
        store(d + j, is_capped ? slope * load(slopes[i] + j) : slope);
      }
      head.drop(weights, row, keys);
    }
    return keys;
  }

  Head head;
  const Matrix grad;
  Rows grads, dlogits, slopes;
  Panels values;
};

// Results: the query's cotangent, and the key's and the value's as [parts * batch, ...] for each of the
// query's heads.
TD_KERNEL(attention_backward) {
  const Problem p(call);
  const Buffer &dquery = call.output(0), &dkey = call.output(1), &dvalue = call.output(2);
  const Index batch = p.query[0], parts = dkey[0] / batch;
  require(p.is_like_query(call.inputs.back(), p.features) && p.is_like_query(dquery, p.depth),
          "a cotangent does not fit");
  require(parts > 0 && dkey.is_real() &&
              dkey.has_shape({parts * batch, p.keys, p.query[2], p.query[3], p.depth}) && dvalue.is_real() &&
              dvalue.has_shape({parts * batch, p.keys, p.query[2], p.query[3], p.features}),
          "a result does not fit");
  call.parallel_for(p.heads * parts, [&](Index task) {
    const Place at = p.place(task / parts);
    Backward pass(call, p, at);
    Head& head = pass.head;
    Panels keys = packed(head.key, false), queries(kQueries, p.depth), grads(kQueries, p.features);
    pack(keys, head.key, false);
    Rows dq(kQueries, p.depth), dk(p.keys + kTileRows, p.depth), dv(p.keys + kTileRows, p.features);
    // The last tile of keys may reach past those that count, and must add nothing there.
    const auto add_by_key = [&](Span rows, Span seen, Rows& from, const Panels& by, Rows& to, Index columns) {
      for (Index i = 0; i < rows.size(); ++i) std::fill_n(from[i] + seen.last, kTileRows, 0.f);
      multiply(seen.size(), {0, rows.size()}, {0, columns}, from.transposed(seen.first), by, to[seen.first],
               to.step, true);
    };
    for_each_block(p, task % parts, parts, [&](Span rows) {
      const Matrix to = by_position(dquery, at);
      head.upcoming.clear();
      to.expect(rows.first, rows.size(), head.upcoming);
      for (const Matrix& next : {head.query, pass.grad})
        next.expect(rows.first + parts * kQueries, kQueries, head.upcoming);
      const Span seen = pass.pull_back(rows, true);
      multiply_over_keys(rows.size(), seen, p.depth, pass.dlogits.left(), keys, dq);
      for (Index i = 0; i < rows.size(); ++i) dquery.write(to.start(rows.first + i), p.depth, dq[i]);
      queries.pack_rows(head.queries[0], head.queries.step, rows.size(), p.depth);
      grads.pack_rows(pass.grads[0], pass.grads.step, rows.size(), p.features);
      add_by_key(rows, seen, pass.dlogits, queries, dk, p.depth);
      add_by_key(rows, seen, head.weights, grads, dv, p.features);
    });
    const Place own{task % parts * batch + at[0], at[1], at[2]};
    const Matrix to_key = by_position(dkey, own), to_value = by_position(dvalue, own);
    for (Index j = 0; j < p.keys; ++j) {
      dkey.write(to_key.start(j), p.depth, dk[j]);
      dvalue.write(to_value.start(j), p.features, dv[j]);
    }
  });
}

// A call of its own, which XLA drops if the bias is only a mask. Its result has each of the query's heads.
TD_KERNEL(attention_bias_backward) {
  const Problem p(call);
  const Buffer& dbias = call.output(0);
  require(p.bias && p.is_like_query(call.inputs.back(), p.features), "the cotangent does not fit");
  require(dbias.type == Type::kFloat32 &&
              dbias.has_shape({p.query[0], p.query[2], p.query[3], (*p.bias)[3], p.keys}),
          "the result does not fit");
  call.parallel_for(p.heads, [&](Index task) {
    Backward pass(call, p, p.place(task));
    const Matrix to = by_head(&dbias, p.place(task));
    float* data = static_cast<float*>(dbias.data);
    std::fill_n(data + to.first, to.rows * to.columns, 0.f);
    std::vector<double> totals(to.rows == 1 ? p.keys : 0);  // of a bias that all queries share
    for_each_block(p, 0, 1, [&](Span rows) {
      const Span seen = pass.pull_back(rows, false);
      for (Index i = 0; i < rows.size(); ++i) {
        float* row = data + to.start(rows.first + i);
        for (Index j = seen.first; j < seen.last; j += kLanes) {
          store(row + j, load(row + j, seen.last - j) + load(pass.dlogits[i] + j), seen.last - j);
        }
      }
      if (totals.empty()) return;
      for (Index j = seen.first; j < seen.last; ++j) totals[j] += std::exchange(data[to.first + j], 0.f);
    });
    std::copy(totals.begin(), totals.end(), data + to.first);
  });
}

}  // namespace
}  // namespace td::attention
