// Seeded gates with a threshold, for the calls of RandomMasks.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "on_device.h"
#include "random_masks.h"

namespace tilewise::mask {

class RandomGate {
 public:
  explicit RandomGate(RandomMasks& random) : random_(random), shape_(random.shape()) {
    constexpr double kScales[] = {1, 0.3, -1, -0.3, 1, -1, 0};
    scale_ = kScales[random.pick(0, 6)];
    activation_ = random.pick(0, 1) == 0 ? Gate::Activation::identity : Gate::Activation::logsigmoid;
    threshold_ = random.pick(0, 2) == 0 ? 1 : 0.1;
    alpha_ = drifting(shape_.queries, shape_.heads, 2);
    delta_ = drifting(shape_.keys, shape_.kv_heads, 20);
    if (random.pick(0, 1) == 0) return;
    // The hidden keys have the most extreme gates, so a floor that counted them would be far too high.
    bias_.resize(delta_.size());
    for (std::size_t i = 0; i < bias_.size(); i += random.pick(1, 300)) {
      bias_[i] = -kInfinity;
      delta_[i] = random.pick(0, 1) == 0 ? 1000 : -1000;
    }
  }

  // Planning reads none of q, k and v.
  Problem problem(const Mask& mask, Device device = {}) {
    const auto tokens = [&](void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
      return Tensor::contiguous(data, dtype, shape, device);
    };
    const Tensor q = tokens(alpha_.data(), DType::bfloat16, {shape_.batch, shape_.queries, shape_.heads, 1});
    const Tensor k = tokens(delta_.data(), DType::bfloat16, {shape_.batch, shape_.keys, shape_.kv_heads, 1});
    Options options{.mask = on(device, mask), .scale = scale_, .layout = on(device, random_.layout())};
    options.terms.gate = {tokens(alpha_.data(), DType::float32, {shape_.batch, shape_.queries, shape_.heads}),
                          tokens(delta_.data(), DType::float32, {shape_.batch, shape_.keys, shape_.kv_heads}),
                          activation_, threshold_};
    if (!bias_.empty()) {
      Tensor bias = tokens(bias_.data(), DType::float32, {shape_.batch, shape_.kv_heads, 1, shape_.keys});
      bias.strides = {i64{shape_.keys} * shape_.kv_heads, 1, 0, shape_.kv_heads};
      options.terms.bias = bias;
    }
    return {q, k, k, options};
  }

  double margin() const { return -std::log(threshold_); }

  bool bias_hides(const Slice& slice, int j) const { return !bias_.empty() && bias_[key_index(slice, j)] < 0; }

  // scale * g
  double at(const Slice& slice, int i, int j) const {
    const double alpha = alpha_[(slice.batch * shape_.queries + slice.first_query + i) * shape_.heads + slice.head];
    const double x = alpha * delta_[key_index(slice, j)];
    if (activation_ == Gate::Activation::identity) return scale_ * x;
    return scale_ * (std::min(x, 0.0) - std::log1p(std::exp(-std::abs(x))));
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  int key_index(const Slice& slice, int j) const {
    return (slice.batch * shape_.keys + slice.first_key + j) * shape_.kv_heads + slice.head / shape_.group();
  }

  // [batch, tokens, heads]: levels of either sign that last about a block, some noise, and rarely no number.
  std::vector<float> drifting(int tokens, int heads, float reach) {
    const auto uniform = [&] { return reach * static_cast<float>(random_.pick(-1000, 1000)) / 1000; };
    std::vector<float> values(static_cast<std::size_t>(shape_.batch) * tokens * heads);
    for (int head = 0; head < heads; ++head) {
      float level = uniform();
      for (int token = 0; token < shape_.batch * tokens; ++token) {
        if (random_.pick(0, 150) == 0) level = uniform();
        const int oddity = random_.pick(0, 6000);
        values[token * heads + head] = oddity == 0 ? NAN : oddity == 1 ? kInfinity : level + uniform() / 20;
      }
    }
    return values;
  }

  RandomMasks& random_;
  Shape shape_;
  double scale_, threshold_;
  Gate::Activation activation_;
  std::vector<float> alpha_, delta_, bias_;
};

}  // namespace tilewise::mask
