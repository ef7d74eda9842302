#include "scores/lower.h"

#include <cmath>
#include <vector>

#include "precision/lower.h"

namespace tilewise::scores {
namespace {

// Equal weights lie exactly at a threshold of 1, and rounding must not take them below it.
constexpr double kSkipMargin = 0.999;

Bias bias_along(bool queries, bool keys) {
  return !queries ? Bias::per_key : keys ? Bias::per_element : Bias::per_query;
}

// A wrong `false` only makes a threshold skip less.
bool is_causal(const Mask& mask) {
  std::vector<bool> stack;
  for (const Mask::Term& term : mask.terms()) {
    if (const auto* op = std::get_if<Mask::Operator>(&term)) {
      const bool right = stack.back();
      if (*op != Mask::Operator::invert) stack.pop_back();
      stack.back() =
          *op == Mask::Operator::both ? stack.back() || right : *op == Mask::Operator::either && stack.back() && right;
    } else if (const auto* window = std::get_if<Mask::Window>(&term)) {
      stack.push_back(window->align == Align::bottom_right && window->right.value_or(1) <= 0);
    } else if (const auto* ranges = std::get_if<Mask::ColumnRanges>(&term)) {
      stack.push_back(ranges->causal);
    } else {
      stack.push_back(std::holds_alternative<Mask::HeadWindows>(term));
    }
  }
  return stack.back();
}

}  // namespace

Floats view(const Tensor& tensor, int heads, std::initializer_list<Role> roles) {
  Floats floats{.data = tensor.data,
                .stride = {},
                .heads_per_entry = mask::Divisor::of(1),
                .type = precision::float_type_of(tensor.dtype)};
  int axis = 0;
  for (const Role role : roles) {
    const int size = static_cast<int>(tensor.shape[axis]);
    floats.stride[role] = size == 1 ? 0 : tensor.strides[axis];
    if (role == kHead) floats.heads_per_entry = mask::Divisor::of(max(1, heads / max(1, size)));
    ++axis;
  }
  return floats;
}

Kinds kinds_of(const Problem& problem, const Gradients* gradients) {
  const ScoreTerms& terms = problem.terms();
  Kinds kinds{.softcap = terms.softcap.has_value(),
              .alibi = terms.alibi_slopes.has_value(),
              .sinks = terms.sinks && gradients == nullptr,  // backward, they are in the normalizers
              .dropout = terms.dropout && terms.dropout->probability > 0,
              .skips = terms.skip_threshold.has_value()};
  if (const auto& bias = terms.bias) {
    const auto varies = [&](int axis) { return bias->shape[axis] > 1 && bias->strides[axis] != 0; };
    kinds.bias = bias_along(varies(2), varies(3));
    if (gradients != nullptr && gradients->d_bias) kinds.d_bias = bias_along(bias->shape[2] != 1, bias->shape[3] != 1);
  }
  if (const auto& gate = terms.gate) {
    kinds.gate = gate->activation == tilewise::Gate::Activation::identity ? Gate::identity : Gate::logsigmoid;
  }
  kinds.d_gate = gradients != nullptr && (gradients->d_alpha || gradients->d_delta);
  kinds.d_sinks = gradients != nullptr && gradients->d_sinks;
  return kinds;
}

Inputs inputs_of(const Problem& problem) {
  const ScoreTerms& terms = problem.terms();
  const int heads = problem.shape().heads;
  const double cap = terms.softcap.value_or(1);
  const Offsets offsets = problem.layout().offsets.value_or(Offsets{});
  Inputs inputs{.factors = {static_cast<float>(problem.scale()), static_cast<float>(cap),
                            static_cast<float>(problem.scale() / cap)},
                .kept_factor = 1,
                .skip_threshold = static_cast<float>(terms.skip_threshold.value_or(0) * kSkipMargin),
                .is_causal = terms.skip_threshold && is_causal(problem.mask()),
                .has_offsets = problem.layout().offsets.has_value(),
                .query_offset = static_cast<int>(offsets.query),
                .key_offset = static_cast<int>(offsets.key)};
  if (terms.bias) inputs.bias = view(*terms.bias, heads, {kBatch, kHead, kQuery, kKey});
  if (terms.sinks) inputs.sinks = view(*terms.sinks, heads, {kHead});
  if (const auto& slopes = terms.alibi_slopes) {
    inputs.alibi_slopes = slopes->rank == 1 ? view(*slopes, heads, {kHead}) : view(*slopes, heads, {kBatch, kHead});
  }
  if (const auto& gate = terms.gate) {
    inputs.alpha = view(gate->alpha, heads, {kBatch, kQuery, kHead});
    inputs.delta = view(gate->delta, heads, {kBatch, kKey, kHead});
  }
  if (const auto& dropout = terms.dropout) {
    inputs.seed = static_cast<const u64*>(dropout->seed.data);
    inputs.drop_below = static_cast<u32>(std::ldexp(dropout->probability, 32));
    inputs.kept_factor = static_cast<float>(1 / (1 - dropout->probability));
  }
  return inputs;
}

}  // namespace tilewise::scores
