// Convolutions of [batch, depth, height, width, channels], and their weight gradients. Padding counts as
// zeros.

#include <array>

#include "nn/products/blocked.h"

namespace td::convolution {
namespace {

// How a window slides over an image. The options are its size, stride, dilation and padding, for each axis.
struct Windows {
  Windows(const Call& call, const Buffer& image, const Buffer& result) : image(image), channels(image[4]) {
    require(image.shape.size() == 5 && result.shape.size() == 5 && image[0] == result[0],
            "an image does not fit");
    require(image.is_real() && result.is_real() && image.size() > 0 && result.size() > 0,
            "an image is empty or not real");
    constexpr Index kMost = 1 << 29;
    for (int axis = 0; axis < 3; ++axis) {
      size[axis] = image[1 + axis];
      places[axis] = result[1 + axis];
      window[axis] = call.option(4 * axis, 1, kMost);
      stride[axis] = call.option(4 * axis + 1, 1, kMost);
      dilation[axis] = call.option(4 * axis + 2, 1, kMost);
      padding[axis] = call.option(4 * axis + 3, -kMost, kMost);
      require((places[axis] + 8.0) * stride[axis] + 1.0 * window[axis] * dilation[axis] < 0x1p32,
              "a window reaches too far");
    }
    // So that no product of sizes overflows.
    require(channels < kMost && 1.0 * window[0] * window[1] * window[2] < kMost &&
                window[0] * window[1] < 1 << 20,
            "a window is too large");
  }
  static constexpr size_t kOptions = 12;

  Index taps() const { return window[0] * window[1] * window[2]; }
  Index lines() const { return image[0] * places[0] * places[1]; }  // of the result, each `places[2]` long
  Index position(int axis, Index place, Index tap) const {
    return place * stride[axis] + tap * dilation[axis] - padding[axis];
  }

  // Where the image's line starts that a line of the result meets with a line of the window, or -1 in the
  // padding.
  Index line_start(Index batch, Index z, Index y, Index tap_z, Index tap_y) const {
    z = position(0, z, tap_z), y = position(1, y, tap_y);
    return z < 0 || z >= size[0] || y < 0 || y >= size[1]
               ? -1
               : ((batch * size[0] + z) * size[1] + y) * size[2] * channels;
  }

  const Buffer& image;
  const Index channels;
  std::array<Index, 3> size, places, window, stride, dilation, padding;
};

// The matrix with a row for each place of the window, and a column for each tap and channel.
struct Patches final : Source {
  explicit Patches(const Windows& windows) : Source(windows.image), w(windows) {}

  void copy(Index, Block block, float* to, Index step) const override {
    // A run is as much of a patch as lies side by side in the image.
    const Index runs = w.dilation[2] == 1 ? 1 : w.window[2], run = w.window[2] / runs * w.channels;
    const Index line = w.size[2] * w.channels, advance = w.stride[2] * w.channels;
    for (Index row = block.row, rows; row < block.row + block.rows; row += rows) {
      const Index x = row % w.places[2], number = row / w.places[2];
      const Index y = number % w.places[1], z = number / w.places[1] % w.places[0],
                  batch = number / w.places[1] / w.places[0];
      rows = std::min(block.row + block.rows - row, w.places[2] - x);
      Index offset = block.column % run, tap_x = block.column / run % runs;
      Index tap_y = block.column / run / runs % w.window[1], tap_z = block.column / run / runs / w.window[1];
      for (Index done = 0, count; done < block.columns; done += count, offset = 0) {
        count = std::min(block.columns - done, run - offset);
        const Index start = w.line_start(batch, z, y, tap_z, tap_y);
        Index at = w.position(2, x, tap_x) * w.channels + offset;
        float* part = to + (row - block.row) * step + done;
        w.image.with_reals([&](auto* image) {
          for (Index i = 0; i < rows; ++i, at += advance, part += step) {
            const Index first = std::clamp<Index>(-at, 0, count),
                        last = start < 0 ? first : std::clamp(line - at, first, count);
            if (last - first < count) std::fill_n(part, count, 0.f);
            if (first < last) convert(image + (start + at + first), part + first, last - first);
          }
        });
        if (++tap_x == runs) tap_x = 0, ++tap_y;
        if (tap_y == w.window[1]) tap_y = 0, ++tap_z;
      }
    }
  }

  const Windows& w;
};

// Inputs: the image, the weights [taps, channels, outputs], and the epilogue's operands.
TD_KERNEL(convolution) {
  const Buffer &weights = call.input(1), &result = call.output(0);
  const Windows w(call, call.input(0), result);
  require(weights.is_real() && weights.has_shape({w.taps(), w.channels, result[4]}),
          "the weights do not fit");
  const Patches patches(w);
  const Product product{
      1, w.lines() * w.places[2], w.taps() * w.channels, result[4], patches, false, weights, false};
  multiply(call, product, Epilogue(call, Windows::kOptions, 2));
}

// Inputs: the image, and the cotangent of the convolution.
TD_KERNEL(convolution_weights_backward) {
  const Buffer& grad = call.input(1);
  const Windows w(call, call.input(0), grad);
  require(call.output(0).has_shape({w.taps(), w.channels, grad[4]}), "the result does not fit");
  const Patches patches(w);
  const Product product{1,    w.taps() * w.channels, w.lines() * w.places[2], grad[4], patches, true, grad,
                        false};
  multiply(call, product, Epilogue(call, Windows::kOptions, 2));
}

// For a depthwise convolution: some channels of the image's lines that one line of the result meets, as
// floats with their padding. Neighbouring lines of the result meet mostly the same ones, which are kept.
class Lines {
 public:
  static constexpr Index kChannels = 4 * kLanes,
                         kPlaces = 8;  // places at once, each with a sum in a register

  Lines(const Windows& w, Index channel)
      : w_(w),
        channel_(channel),
        channels_(std::min(kChannels, w.channels - channel)),
        count_(w.window[0] * w.window[1]),
        length_(w.position(2, round_up(w.places[2], kPlaces) - 1, w.window[2] - 1) + w.padding[2] + 1),
        data_((count_ + 1) * length_ * kChannels),
        held_(count_, -1),
        wanted_(count_),
        found_(count_) {
    std::fill_n(+data_, (count_ + 1) * length_ * kChannels, 0.f);
  }

  // One for each line of the window, as [position][kChannels].
  const std::vector<const float*>& around(Index number) {
    const Index y = number % w_.places[1], z = number / w_.places[1] % w_.places[0],
                batch = number / w_.places[1] / w_.places[0];
    for (Index tap_z = 0, i = 0; tap_z < w_.window[0]; ++tap_z) {
      for (Index tap_y = 0; tap_y < w_.window[1]; ++tap_y)
        wanted_[i++] = w_.line_start(batch, z, y, tap_z, tap_y);
    }
    for (Index i = 0; i < count_; ++i)
      found_[i] = data_ + (wanted_[i] < 0 ? count_ : slot_for(wanted_[i])) * length_ * kChannels;
    return found_;
  }

 private:
  Index slot_for(Index start) {
    auto slot = std::find(held_.begin(), held_.end(), start);
    if (slot != held_.end()) return slot - held_.begin();
    const auto is_spare = [&](Index held) {
      return held < 0 || !std::count(wanted_.begin(), wanted_.end(), held);
    };
    *(slot = std::find_if(held_.begin(), held_.end(), is_spare)) = start;
    float* line = data_ + (slot - held_.begin()) * length_ * kChannels;
    w_.image.with_reals([&](auto* image) {
      for (Index x = std::max<Index>(0, -w_.padding[2]); x < std::min(w_.size[2], length_ - w_.padding[2]);
           ++x) {
        convert(image + start + x * w_.channels + channel_, line + (x + w_.padding[2]) * kChannels,
                channels_);
      }
    });
    return slot - held_.begin();
  }

  const Windows& w_;
  const Index channel_, channels_, count_, length_;
  Scratch<> data_;  // the last line stays zero
  std::vector<Index> held_, wanted_;
  std::vector<const float*> found_;
};

// Runs work(part, first line, last line, first channel, channels) for `parts` stretches of lines.
template <class Work>
void by_lines_and_channels(const Call& call, const Windows& w, Index parts, Work work) {
  const Index across = ceil_div(w.channels, Lines::kChannels), each = ceil_div(w.lines(), parts);
  call.parallel_for(parts * across, [&](Index task) {
    const Index part = task / across, channel = task % across * Lines::kChannels;
    work(part, part * each, std::min(w.lines(), (part + 1) * each), channel,
         std::min(Lines::kChannels, w.channels - channel));
  });
}

// Inputs: the image, the weights [taps, channels], and the epilogue's operands.
TD_KERNEL(depthwise) {
  const Buffer &weights = call.input(1), &result = call.output(0);
  const Windows w(call, call.input(0), result);
  require(weights.is_real() && weights.has_shape({w.taps(), w.channels}) && result[4] == w.channels,
          "the weights do not fit");
  const Epilogue epilogue(call, Windows::kOptions, 2);
  constexpr Index kChannels = Lines::kChannels, kPlaces = Lines::kPlaces;
  const Index parts = std::min(w.lines(), ceil_div(3 * call.threads, ceil_div(w.channels, kChannels)));
  by_lines_and_channels(call, w, parts, [&](Index, Index first, Index last, Index channel, Index channels) {
    Lines lines(w, channel);
    Scratch<> taps(w.taps() * kChannels), done(kPlaces * kChannels);
    std::fill_n(+taps, w.taps() * kChannels, 0.f);
    for (Index tap = 0; tap < w.taps(); ++tap)
      weights.read(tap * w.channels + channel, channels, taps + tap * kChannels);
    const Index advance = w.stride[2] * kChannels, spacing = w.dilation[2] * kChannels, width = w.window[2];
    for (Index number = first; number < last; ++number) {
      const auto& met = lines.around(number);
      for (Index x = 0; x < w.places[2]; x += kPlaces) {
        for (Index c = 0; c < channels; c += kLanes) {
          Vec sums[kPlaces] = {};
          const float* tap = taps + c;
          for (const float* line : met) {
            for (Index i = 0; i < width; ++i, tap += kChannels) {
              const float* from = line + x * advance + i * spacing + c;
              TD_UNROLL
              for (int j = 0; j < kPlaces; ++j) sums[j] += load(tap) * load(from + j * advance);
            }
          }
          TD_UNROLL
          for (int j = 0; j < kPlaces; ++j) store(done + j * kChannels + c, sums[j]);
        }
        epilogue.finish(done, kChannels,
                        {number * w.places[2] + x, std::min(kPlaces, w.places[2] - x), channel, channels});
      }
    }
  });
}

// Inputs: the image, and the cotangent of the convolution. The result is [parts, taps, channels], to be
// summed.
TD_KERNEL(depthwise_weights_backward) {
  const Buffer &grad = call.input(1), &result = call.output(0);
  const Windows w(call, call.input(0), grad);
  require(result.is_real() && result[0] > 0 && result.has_shape({result[0], w.taps(), w.channels}) &&
              grad[4] == w.channels,
          "the result does not fit");
  constexpr Index kChannels = Lines::kChannels, kVectors = kChannels / kLanes;
  constexpr Index kTerms = 512;  // summed apart, for accuracy
  by_lines_and_channels(
      call, w, result[0], [&](Index part, Index first, Index last, Index channel, Index channels) {
        Lines lines(w, channel);
        const Index places = w.places[2], advance = w.stride[2] * kChannels;
        Scratch<> totals(w.taps() * kChannels), grads(places * kChannels);
        std::fill_n(+totals, w.taps() * kChannels, 0.f);
        std::fill_n(+grads, places * kChannels, 0.f);
        for (Index number = first; number < last; ++number) {
          for (Index x = 0; x < places; ++x)
            grad.read((number * places + x) * w.channels + channel, channels, grads + x * kChannels);
          float* total = totals;
          for (const float* line : lines.around(number)) {
            for (Index i = 0; i < w.window[2]; ++i, total += kChannels) {
              const float* from = line + i * w.dilation[2] * kChannels;
              for (Index start = 0; start < places; start += kTerms) {
                Vec sums[kVectors] = {};
                for (Index x = start, end = std::min(places, start + kTerms); x < end; ++x) {
                  TD_UNROLL
                  for (int v = 0; v < kVectors; ++v)
                    sums[v] +=
                        load(grads + x * kChannels + v * kLanes) * load(from + x * advance + v * kLanes);
                }
                TD_UNROLL
                for (int v = 0; v < kVectors; ++v)
                  store(total + v * kLanes, load(total + v * kLanes) + sums[v]);
              }
            }
          }
        }
        for (Index tap = 0; tap < w.taps(); ++tap)
          result.write((part * w.taps() + tap) * w.channels + channel, channels, totals + tap * kChannels);
      });
}

// Filters with few channels, whose vectors run along a line. Each sum is taken term by term: an FFT would
// give small results the rounding error of the largest, and spread a NaN everywhere.
// Inputs: float32 signals [batch, channels, height, width] with their padding, and filters [outputs, channels
// of a group, height, width].
TD_KERNEL(filter) {
  const Buffer &signal = call.input(0), &filters = call.input(1), &result = call.output(0);
  require(signal.type == Type::kFloat32 && filters.type == Type::kFloat32 && result.is_real(),
          "operands must be float32");
  require(signal.shape.size() == 4 && filters.shape.size() == 4 && signal.size() > 0 && filters.size() > 0 &&
              result.size() > 0,
          "an array is empty");
  const Index outputs = filters[0], members = filters[1], groups = signal[1] / members, taps = filters[3];
  const Index height = signal[2] - filters[2] + 1, width = signal[3] - taps + 1;
  require(groups > 0 && groups * members == signal[1] && outputs % groups == 0 &&
              result.has_shape({signal[0], outputs, height, width}),
          "the filters do not fit");
  constexpr Index kVectors = kRegisters / 4, kPlaces = kVectors * kLanes,
                  kTerms = 128;  // summed apart, for accuracy
  const Index across = ceil_div(width, kPlaces);
  call.parallel_ranges(
      result.size() / width * across, kPlaces * filters.size() / outputs / kLanes,
      [&](Index first, Index last) {
        Scratch<> totals(kPlaces), edge(kPlaces + kTerms);
        for (Index task = first; task < last; ++task) {
          const Index x = task % across * kPlaces, line = task / across, y = line % height,
                      output = line / height % outputs;
          const Index channel = line / height / outputs * signal[1] + output / (outputs / groups) * members,
                      places = std::min(kPlaces, width - x);
          std::fill_n(+totals, kPlaces, 0.f);
          for (Index row = 0; row < members * filters[2]; ++row) {
            const float* weights =
                static_cast<float*>(filters.data) + (output * members * filters[2] + row) * taps;
            const Index start =
                ((channel + row / filters[2]) * signal[2] + y + row % filters[2]) * signal[3] + x;
            for (Index tap = 0; tap < taps; tap += kTerms) {
              const Index terms = std::min(kTerms, taps - tap);
              const float* from = static_cast<float*>(signal.data) + start + tap;
              if (start + tap + kPlaces + terms > signal.size()) {
                std::fill(std::copy_n(from, places + terms - 1, +edge), edge + kPlaces + kTerms, 0.f);
                from = edge;
              }
              Vec sums[kVectors] = {};
              for (Index i = 0; i < terms; ++i) {
                TD_UNROLL
                for (int v = 0; v < kVectors; ++v) sums[v] += weights[tap + i] * load(from + i + v * kLanes);
              }
              TD_UNROLL
              for (int v = 0; v < kVectors; ++v)
                store(totals + v * kLanes, load(totals + v * kLanes) + sums[v]);
            }
          }
          result.write(line * width + x, places, totals);
        }
      });
}

}  // namespace
}  // namespace td::convolution
