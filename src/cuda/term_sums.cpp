#include "cuda/term_sums.h"

#include "cuda/module.h"
#include "cuda/staging.h"
#include "cuda/variant.h"
#include "scores/lower.h"

namespace tilewise::cuda {
namespace {

// The gradient is a [batch, head, query, key] view of `to`, and the sums have the axis `token_axis` of the last two.
Reduction reduction(const float* from, const Shape& shape, const Tensor& to, const scores::Floats& view, int token_axis,
                    double factor) {
  const auto axis = [](int size, int kept, i64 stride) {
    return Reduction::Axis{kept, kept == 0 ? 0 : size / kept, stride};
  };
  const auto all_or_one = [&](int size, int index) {
    return axis(size, view.stride[index] == 0 ? 1 : size, view.stride[index]);
  };
  return {from,
          to.data,
          view.type,
          static_cast<float>(factor),
          {all_or_one(shape.batch, 0), axis(shape.heads, shape.heads / view.heads_per_entry.value, view.stride[1]),
           all_or_one(token_axis == scores::kQuery ? shape.queries : shape.keys, token_axis)}};
}

}  // namespace

TermGradients::TermGradients(const Call& call, const Terms& terms, Arena& workspace) {
  using enum scores::Role;
  const Shape& shape = call.problem.shape();
  const Gradients& gradients = *call.gradients;
  const auto zero = [&](const Tensor& tensor) {
    zeroed_.push_back({tensor.data, tensor.elements() * size_of(tensor.dtype)});
  };
  if (shape.batch == 0 || shape.heads == 0) {
    for (const auto* gradient : {&gradients.d_bias, &gradients.d_sinks, &gradients.d_alpha, &gradients.d_delta}) {
      if (*gradient) zero(**gradient);
    }
    return;
  }

  // Kernels write each query's sum, and add to each key's.
  const auto token_sums = [&](const std::optional<Tensor>& gradient, std::initializer_list<scores::Role> roles,
                              scores::Role tokens, double factor) {
    const i64 count = i64{shape.batch} * shape.heads * (tokens == kQuery ? shape.queries : shape.keys);
    auto* const sums = workspace.take<float>(count);
    if (tokens == kKey) zeroed_.push_back({sums, count * sizeof(float)});
    if (gradient && gradient->elements() > 0) {
      reductions_.push_back(
          reduction(sums, shape, *gradient, scores::view(*gradient, shape.heads, roles), tokens, factor));
    }
    return sums;
  };
  if (terms.kinds.d_sinks) sums_.sinks = token_sums(gradients.d_sinks, {kHead}, kQuery, 1);
  if (terms.kinds.d_gate) {
    sums_.alpha = token_sums(gradients.d_alpha, {kBatch, kQuery, kHead}, kQuery, call.problem.scale());
    sums_.delta = token_sums(gradients.d_delta, {kBatch, kKey, kHead}, kKey, call.problem.scale());
  }
  if (!gradients.d_bias) return;

  const Tensor& d_bias = *gradients.d_bias;
  if (terms.kinds.d_bias != scores::Bias::per_element) {
    const scores::Role tokens = terms.kinds.d_bias == scores::Bias::per_key ? kKey : kQuery;
    sums_.bias = token_sums(d_bias, {kBatch, kHead, kQuery, kKey}, tokens, 1);
    return;
  }
  sums_.elements = scores::view(d_bias, shape.heads, {kBatch, kHead, kQuery, kKey});
  if (d_bias.dtype == DType::float32 || terms.stores_bias_gradient) {
    zero(d_bias);
  } else {
    auto* const sums = take_whole_lines(workspace, d_bias.elements());
    zeroed_.push_back({sums, d_bias.elements() * sizeof(float)});
    rounding_ = {sums, d_bias.data, sums_.elements.type, d_bias.elements()};
    sums_.elements.data = sums;
  }
}

void TermGradients::clear(const Stream& stream) const {
  for (const auto& [data, bytes] : zeroed_) stream.zero(data, bytes);
}

void TermGradients::finish(const Stream& stream) const {
  if (reductions_.empty() && rounding_.count == 0) return;
  const Module module(stream, term_gradients_source());
  for (const Reduction& job : reductions_) {
    if (job.axes[2].joined > 1) {
      module.launch("reduce_by_blocks", {job.values(), kHelperThreads}, &job);
    } else {
      module.launch("reduce_by_threads", {ceil_div<i64>(job.values(), kHelperThreads), kHelperThreads}, &job);
    }
  }
  module.launch("round_sums", {ceil_div<i64>(rounding_.count, Rounding::kPerBlock), kHelperThreads}, &rounding_);
}

}  // namespace tilewise::cuda
