// What lies between attention's two matmuls: the scale, the soft cap, the bias, the masks and the
// exponential.
#pragma once

#include <cmath>

#include "native/functions.h"
#include "nn/attention/problem.h"

namespace td::attention {

constexpr Index kQueries = 8 * kTileRows;  // in a block
constexpr Index kKeysAStep = 32;           // in the first, coarse search for visible keys
static_assert(kKeysAStep % kLanes == 0 && kKeysASum % kLanes == 0);
constexpr float kHiding = -5000;  // the least that people add to a logit to mask it is 10,000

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

// For one head, and up to a block of its queries at a time.
class Softmax {
 public:
  Softmax(const Problem& problem, Place at)
      : p(problem), bias_(by_head(p.bias, at)), mask_(by_head(p.mask, at)), keep_(by_head(p.keep, at)) {
    for (const auto& [labels, bounds] : p.ranges)
      ranges_.emplace_back(by_head(labels, at), by_head(bounds, at));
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

  // Turns these rows' products with the keys, which are in `weights` from row `top` on, into exponentials,
  // and sums those into `totals`. Returns the least of the rows' largest logits, or minus infinity if a row
  // is NaN.
  float exponentiate(Span rows, Span keys, Rows& weights, Index top, Rows* slopes = nullptr) {
    const float scale = p.scale, cap = p.cap;
    const bool has_mask = p.has_mask(), has_bias = p.bias;
    float peaks[kQueries], lowest = kInfinity;
    for (Index i = 0; i < rows.size(); ++i) {
      float* logits = weights[top + i];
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
      float* logits = weights[top + i];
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

  const Problem& p;
  float totals[kQueries];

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

  const Matrix bias_, mask_, keep_;
  std::vector<LabelRanges> ranges_;
};

}  // namespace td::attention
