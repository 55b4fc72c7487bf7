// Attention and its gradient, for one head and one block of queries at a time, whose logits stay in the
// cache.
//
// Keys at either end that a mask or a bias hides from the whole block are skipped, but only where that
// changes nothing: all operands are finite, and each row's largest logit is so far above any that was skipped
// that the weights of those are exactly zero. Otherwise the block is computed whole, and has the plain
// lowering's NaNs.

#include "nn/attention/softmax.h"

namespace td::attention {
namespace {

constexpr Index kKeysAtOnce = 96;  // whose values stay in the first-level cache for all tiles of a block
static_assert(kKeysASum % kKeysAtOnce == 0);
constexpr float kUnderflowGap = 128;  // exp(-88) is already zero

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
  sum_in_parts(rows, keys, columns, to,
               [&](Span part) { multiply(rows, part, {0, columns}, a, b, to[0], to.step, false); });
}

// The weights of one head's queries, a block at a time.
class Head : public Softmax {
 public:
  Head(const Problem& problem, Place at)
      : Softmax(problem, at),
        query(by_position(p.query, at)),
        key(by_position(p.key, at)),
        value(by_position(p.value, at)),
        queries(std::min(kQueries, p.queries), p.depth),
        weights(std::min(kQueries, p.queries), p.keys + kTileRows),
        keys_(packed(key, true)) {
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
            weigh_keys(rows, seen, slopes) - hidden > kUnderflowGap)
          return seen;
      }
    }
    weigh_keys(rows, all, slopes);
    return all;
  }

  const Matrix query, key, value;
  Rows queries, weights;
  Upcoming upcoming;  // asked for while the logits are multiplied
  float value_bound = kInfinity;

 private:
  float weigh_keys(Span rows, Span keys, Rows* slopes) {
    multiply(rows.size(), {0, p.depth}, keys, queries.left(), keys_, weights[0], weights.step, false,
             &upcoming);
    return exponentiate(rows, keys, weights, 0, slopes);
  }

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
  if (p.queries <= kFewQueries) return attend_with_few_queries(call, p);
  const Index parts = std::min(ceil_div(p.queries, 4 * kQueries), ceil_div(4 * call.threads, p.heads));
  call.parallel_for(p.heads * parts, [&](Index task) {
    Head head(p, p.place(task / parts));
    const Matrix result = by_position(call.output(0), p.place(task / parts));
    Panels values = packed(head.value, false);
    pack(values, head.value, false);
    Rows mixed(std::min(kQueries, p.queries), p.features);
    for_each_block(p, task % parts, parts, [&](Span rows) {
      head.upcoming.clear();
      result.expect(rows.first, rows.size(), head.upcoming);
      head.query.expect(rows.first + parts * kQueries, kQueries, head.upcoming);
      const Span keys = head.weigh(rows, true);
      for (Index i = 0; i < rows.size(); ++i) head.drop(head.weights[i], rows.first + i, keys);
      // The weights are divided last, unless their sum with the values would overflow.
      for (bool is_divided : {false, true}) {
        multiply_over_keys(rows.size(), keys, p.features, head.weights.left(), values, mixed);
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
