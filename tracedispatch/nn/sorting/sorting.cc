// Stable sorts and top-k along the last axis. Each key becomes an unsigned integer of the same order.

#include <array>

#include "native/call.h"

namespace td::sorting {
namespace {

template <class Fn>
void with_bits(const Buffer& buffer, Fn fn) {
  switch (buffer.width) {
    case 1: return fn(static_cast<uint8_t*>(buffer.data));
    case 2: return fn(static_cast<uint16_t*>(buffer.data));
    case 4: return fn(static_cast<uint32_t*>(buffer.data));
    default: return fn(static_cast<uint64_t*>(buffer.data));
  }
}

template <class Rank>
struct Item {
  Rank rank;
  uint32_t index;
  bool operator<(const Item& other) const {
    return rank != other.rank ? rank < other.rank : index < other.index;
  }
};

class Order {
 public:
  // `lax.sort` takes every NaN for the largest value, and -0 for 0. XLA compares with subnormal numbers
  // flushed to zero, but for float16's, which it widens first. `lax.top_k` goes by the bits alone.
  Order(const Buffer& keys, bool by_bits)
      : type_(keys.type), by_bits_(by_bits), sign_(uint64_t{1} << (8 * keys.width - 1)) {
    const int fraction = type_ == Type::kFloat64   ? 52
                         : type_ == Type::kFloat32 ? 23
                         : type_ == Type::kFloat16 ? 10
                                                   : 7;
    least_ = type_ == Type::kFloat16 ? 1 : uint64_t{1} << fraction;
    infinity_ = (sign_ - 1) >> fraction << fraction;
  }

  TD_INLINE uint64_t rank(uint64_t bits) const {
    if (type_ == Type::kSigned) return bits ^ sign_;
    if (type_ == Type::kUnsigned || type_ == Type::kBool) return bits;
    const uint64_t size = bits & (sign_ - 1);
    if (!by_bits_) bits = size > infinity_ ? sign_ - 1 : size < least_ ? 0 : bits;
    return bits ^ (sign_ | (-uint64_t((bits & sign_) != 0) & (sign_ - 1)));
  }

 private:
  Type type_;
  bool by_bits_;
  uint64_t sign_, least_, infinity_;
};

// A radix sort, least significant digit first. Returns whichever of the two arrays holds the result.
template <int DigitBits, class Rank>
Item<Rank>* sort_by_digits(Item<Rank>* items, Item<Rank>* spare, Index size) {
  constexpr int kDigits = ceil_div(8 * sizeof(Rank), DigitBits), kValues = 1 << DigitBits;
  const auto digit = [](Rank rank, int place) { return (rank >> place * DigitBits) & (kValues - 1); };
  Scratch<std::array<uint32_t, kValues>> counts(kDigits);
  std::fill_n(+counts, kDigits, std::array<uint32_t, kValues>{});
  for (Index i = 0; i < size; ++i) {
    TD_UNROLL
    for (int place = 0; place < kDigits; ++place) ++counts[place][digit(items[i].rank, place)];
  }
  for (int place = 0; place < kDigits; ++place) {
    auto& next = counts[place];
    if (next[digit(items[0].rank, place)] == size) continue;
    uint32_t before = 0;
    for (uint32_t& count : next) before += std::exchange(count, before);
    for (Index i = 0; i < size; ++i) spare[next[digit(items[i].rank, place)]++] = items[i];
    std::swap(items, spare);
  }
  return items;
}

template <class Rank>
Item<Rank>* sort_stably(Item<Rank>* items, Item<Rank>* spare, Index size) {
  if (size > 4096) return sort_by_digits<11>(items, spare, size);
  if (size > 48) return sort_by_digits<8>(items, spare, size);
  for (Index i = 1; i < size; ++i) {
    const Item<Rank> item = items[i];
    Index j = i;
    for (; j > 0 && item.rank < items[j - 1].rank; --j) items[j] = items[j - 1];
    items[j] = item;
  }
  return items;
}

template <class Rank>
void gather(const Buffer& from, Index row, const Item<Rank>* items, const Buffer& to) {
  with_bits(from, [&, size = from[1], count = to[1]](auto* data) {
    auto* result = static_cast<decltype(data)>(to.data) + row * count;
    for (Index i = 0; i < count; ++i) result[i] = data[row * size + items[i].index];
  });
}

// Several keys are sorted one after the other, from the last.
template <class Rank>
void sort_rows(const Call& call, Index keys) {
  const Index rows = call.input(0)[0], size = call.input(0)[1];
  call.parallel_ranges(rows, 16 * size, [&](Index first, Index last) {
    Scratch<Item<Rank>> memory(2 * size);
    for (Index row = first; row < last; ++row) {
      Item<Rank>* items = memory;
      for (Index i = 0; i < size; ++i) items[i].index = i;
      for (Index key = keys - 1; key >= 0; --key) {
        with_bits(call.input(key), [&, order = Order(call.input(key), false)](auto* data) {
          for (Index i = 0; i < size; ++i) items[i].rank = order.rank(data[row * size + items[i].index]);
        });
        items = sort_stably(items, items == memory ? memory + size : +memory, size);
      }
      for (size_t i = 0; i < call.inputs.size(); ++i) gather(call.inputs[i], row, items, call.outputs[i]);
    }
  });
}

void require_rows(const Buffer& keys) {
  require(keys.shape.size() == 2 && keys.size() > 0 && keys[1] < Index{1} << 31,
          "the rows are empty or too long");
}

// Inputs and results: arrays [rows, size]. Option: how many of the first are keys.
TD_KERNEL(sort) {
  const Index keys = call.option(0, 1, call.inputs.size());
  require_rows(call.input(0));
  require(call.outputs.size() == call.inputs.size(), "each operand needs a result");
  bool is_wide = false;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Buffer &given = call.input(i), &result = call.output(i);
    require(given.shape == call.input(0).shape && result.shape == given.shape && result.width == given.width,
            "an operand does not fit");
    is_wide |= Index(i) < keys && given.width > 4;
  }
  is_wide ? sort_rows<uint64_t>(call, keys) : sort_rows<uint32_t>(call, keys);
}

// Results: the largest values of each row, and their int32 indices. Of equal ones, the earliest is first.
TD_KERNEL(top_k) {
  const Buffer &keys = call.input(0), &values = call.output(0), &indices = call.output(1);
  require_rows(keys);
  const Index rows = keys[0], size = keys[1], count = values[1];
  require(0 < count && count <= size && values.has_shape({rows, count}) && values.width == keys.width &&
              indices.shape == values.shape && indices.width == 4,
          "a result does not fit");
  call.parallel_ranges(rows, size, [&](Index first, Index last) {
    // Candidates collect until there is no room. Then the best are kept, and their worst is the one to beat.
    const Index room = std::min(size, std::max<Index>(4 * count, 256));
    Scratch<Item<uint64_t>> memory(room);
    Item<uint64_t>* items = memory;
    for (Index row = first; row < last; ++row) {
      Index held = 0;
      with_bits(keys, [&, order = Order(keys, true)](auto* data) {
        uint64_t to_beat = 0;
        for (Index i = 0; i < size; ++i) {
          const uint64_t rank = ~order.rank(data[row * size + i]);
          if (i >= room && rank >= to_beat) continue;
          items[held++] = {rank, uint32_t(i)};
          if (held < room) continue;
          std::nth_element(items, items + count - 1, items + held);
          held = count, to_beat = items[count - 1].rank;
        }
      });
      std::nth_element(items, items + count - 1, items + held);
      std::sort(items, items + count);
      gather(keys, row, items, values);
      for (Index i = 0; i < count; ++i)
        static_cast<uint32_t*>(indices.data)[row * count + i] = items[i].index;
    }
  });
}

}  // namespace
}  // namespace td::sorting
