// Attention for a few queries, as in decoding, where the heads of a group are the queries.
//
// The time goes to reading the keys and the values, so they are read once, where they lie. One head's rows
// lie far apart, and memory would deliver them at half its rate. So each task takes several heads side by
// side. No key is skipped, since the test that allows it would have to read them all.

#include "nn/attention/softmax.h"

namespace td::attention {
namespace few_queries {
namespace {

constexpr Index kMostHeads = 16;         // of a task
constexpr Index kLeastShared = 1 << 16;  // multiply-adds for the logits; fewer are not worth a second thread
constexpr Index kKeys = std::max(kLanes, 8);  // of each head in turn
static_assert(kKeysASum % kKeys == 0);

// Calls fn(first row, count as a constant) for groups of rows. Three rows are taken with one of padding.
template <class Fn>
TD_INLINE void in_groups(Index rows, Fn fn) {
  for (Index row = 0; row < rows; row += 4) {
    rows - row > 2   ? fn(row, std::integral_constant<int, 4>{})
    : rows - row > 1 ? fn(row, std::integral_constant<int, 2>{})
                     : fn(row, std::integral_constant<int, 1>{});
  }
}

// One head's keys or values, while the kKeys of them from `key` on are worked on.
template <class T>
class Stored {
 public:
  static constexpr Index kLine = 64 / sizeof(T);

  Stored(const T* data, const Matrix& m, Index key)
      : first(data + m.first),
        step(m.step),
        rows(m.rows),
        columns(m.columns),
        next_row_((key + kKeys) * step) {}

  // Asks for a cache line of the next keys, as each line `at` is read for `Count` queries. They come soonest
  // in the order of memory. With four queries the arithmetic is what takes the time, and that order is not
  // kept.
  template <int Count>
  TD_INLINE void read_ahead(const T* at) {
    if constexpr (Count == 4) return prefetch_at(at, kKeys * step);
    prefetch_at(first, next_row_ + next_column_);
    if ((next_column_ += kLine) >= columns) next_column_ = 0, next_row_ += step;
  }

  const T* const first;
  const Index step, rows, columns;

 private:
  Index next_row_, next_column_ = 0;
};

// logits[row][key] = queries[row] · keys[key], for kKeys keys from `first` on. The queries end in zeros.
template <int Count, class T>
TD_INLINE void dot_keys(const Rows& queries, Index row, Stored<T> keys, Index first, Rows& logits) {
  constexpr int kAtOnce = kLanes / Count;  // so that the sums fill one vector
  constexpr Index kLine = Stored<T>::kLine;
  const float* const from = queries[row];
  const Index step = queries.step;
  for (Index key = first; key < first + kKeys; key += kAtOnce) {
    Vec sums[kLanes] = {};
    const T* rows[kAtOnce];
    TD_UNROLL
    for (int i = 0; i < kAtOnce; ++i) rows[i] = keys.first + std::min(key + i, keys.rows - 1) * keys.step;
    const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
      TD_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Vec features = load(rows[i] + k, count);
        TD_UNROLL
        for (int r = 0; r < Count; ++r) sums[r * kAtOnce + i] += load(from + r * step + k) * features;
      }
    };
    Index k = 0;
    for (; k + kLine <= keys.columns; k += kLine) {
      TD_UNROLL
      for (int i = 0; i < kAtOnce; ++i) keys.template read_ahead<Count>(rows[i] + k);
      TD_UNROLL
      for (int v = 0; v < kLine; v += kLanes) add(k + v, kLanes);
    }
    for (int i = 0; i < kAtOnce && k < keys.columns; ++i) keys.template read_ahead<Count>(rows[i] + k);
    for (; k < keys.columns; k += kLanes) add(k, keys.columns - k);
    float totals[kLanes];
    store(totals, sum_of_each(sums));
    TD_UNROLL
    for (int r = 0; r < Count; ++r)
      std::memcpy(logits[row + r] + key, totals + r * kAtOnce, kAtOnce * sizeof(float));
  }
}

// to[row][column] += weights[row][keys] · values[keys][column], for `Vectors` vectors of columns.
template <int Count, int Vectors, class T>
TD_INLINE void mix_tile(const Rows& weights, Index row, Stored<T>& values, Span keys, Index column,
                        Index count, Rows& to) {
  Vec sums[Count][Vectors] = {};
  const float* const factors = weights[row];
  const Index step = weights.step;
  for (Index key = keys.first; key < keys.last; ++key) {
    const T* from = values.first + key * values.step + column;
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes % values.kLine == 0 && column % values.kLine == 0)
        values.template read_ahead<Count>(from + v * kLanes);
      const Vec features = load(from + v * kLanes, count);
      TD_UNROLL
      for (int r = 0; r < Count; ++r) sums[r][v] += factors[r * step + key] * features;
    }
  }
  TD_UNROLL
  for (int r = 0; r < Count; ++r) {
    TD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* at = to[row + r] + column + v * kLanes;
      store(at, load(at) + sums[r][v]);
    }
  }
}

template <int Count, class T>
TD_INLINE void mix_values(const Rows& weights, Index row, Stored<T> values, Span keys, Rows& to) {
  constexpr int kVectors = Count == 4 ? 2 : 4;
  Index j = 0;
  for (; j + kVectors * kLanes <= values.columns; j += kVectors * kLanes)
    mix_tile<Count, kVectors>(weights, row, values, keys, j, kLanes, to);
  for (; j < values.columns; j += kLanes)
    mix_tile<Count, 1>(weights, row, values, keys, j, values.columns - j, to);
}

// The rows of some heads, one head after another.
class Heads {
 public:
  Heads(const Problem& problem, Span heads)
      : p(problem),
        each_(p.queries + (p.queries % 4 == 3)),
        queries_(heads.size() * each_, p.depth, 1),
        weights_(heads.size() * each_, round_up(p.keys, kKeys), 1),
        mixed_(heads.size() * each_, p.features, 1) {
    for (Index head = heads.first; head < heads.last; ++head) places_[count_++] = p.place(head);
  }

  template <class T>
  void multiply_by_keys(const T* data) {
    for (Index head = 0; head < count_; ++head)
      queries_.read(by_position(p.query, places_[head]), 0, p.queries, head * each_);
    const auto keys = matrices_of(p.key);
    for (Index first = 0; first < p.keys; first += kKeys) {
      for_each_group([&](Index head, Index row, auto count) {
        dot_keys<decltype(count)::value>(queries_, row, Stored(data, keys[head], first), first, weights_);
      });
    }
  }

  void take_softmax() {
    for (Index head = 0; head < count_; ++head) {
      Softmax softmax(p, places_[head]);
      softmax.exponentiate({0, p.queries}, {0, p.keys}, weights_, head * each_);
      for (Index i = 0; i < p.queries; ++i) {
        weights_.scale(head * each_ + i, p.keys, 1 / softmax.totals[i]);
        softmax.drop(weights_[head * each_ + i], i, {0, p.keys});
      }
    }
  }

  template <class T>
  void multiply_by_values(const T* data) {
    const auto values = matrices_of(p.value);
    sum_in_parts(count_ * each_, {0, p.keys}, p.features, mixed_, [&](Span part) {
      std::fill_n(mixed_[0], mixed_.size, 0.f);
      for (Index first = part.first; first < part.last; first += kKeys) {
        const Span keys{first, std::min(part.last, first + kKeys)};
        for_each_group([&](Index head, Index row, auto count) {
          mix_values<decltype(count)::value>(weights_, row, Stored(data, values[head], first), keys, mixed_);
        });
      }
    });
  }

  void write(const Buffer& result) const {
    const auto to = matrices_of(result);
    for (Index head = 0; head < count_; ++head) {
      for (Index i = 0; i < p.queries; ++i)
        result.write(to[head].start(i), p.features, mixed_[head * each_ + i]);
    }
  }

 private:
  std::array<Matrix, kMostHeads> matrices_of(const Buffer& buffer) const {
    std::array<Matrix, kMostHeads> found{};
    for (Index head = 0; head < count_; ++head) found[head] = by_position(buffer, places_[head]);
    return found;
  }

  // Calls fn(head, first row, count as a constant).
  template <class Fn>
  TD_INLINE void for_each_group(Fn fn) const {
    for (Index head = 0; head < count_; ++head)
      in_groups(p.queries, [&](Index row, auto count) { fn(head, head * each_ + row, count); });
  }

  const Problem& p;
  const Index each_;  // rows of a head, with the padding
  Rows queries_, weights_, mixed_;
  Place places_[kMostHeads];
  Index count_ = 0;
};

}  // namespace
}  // namespace few_queries

void attend_with_few_queries(const Call& call, const Problem& p) {
  using namespace few_queries;
  const bool is_small = p.heads * p.queries < kLeastShared / p.keys / p.depth;
  const Index most = is_small ? kMostHeads : std::min(kMostHeads, p.heads / p.query[0]);  // of one sequence
  const Index tasks = std::min(p.heads, round_up(ceil_div(p.heads, most), is_small ? 1 : call.threads));
  call.parallel_for(tasks, [&](Index task) {
    Heads heads(p, {task * p.heads / tasks, (task + 1) * p.heads / tasks});
    p.key.with_reals([&](auto* data) { heads.multiply_by_keys(data); });
    heads.take_softmax();
    p.value.with_reals([&](auto* data) { heads.multiply_by_values(data); });
    heads.write(call.output(0));
  });
}

}  // namespace td::attention
