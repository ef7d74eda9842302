#include "cpu/term_gradients.h"

#include <limits>

#include "core/parallel.h"

namespace tilewise::cpu {
namespace {

using scores::Bias;

// A gradient as [B|1, H|Hkv|1, tokens|1], from the axes that it has for these. kAbsent makes one of size 1.
constexpr int kAbsent = -1;

Tensor with_axes(const Tensor& gradient, std::array<int, 3> axes) {
  Tensor view = gradient;
  view.rank = 3;
  for (int i = 0; i < 3; ++i) {
    view.shape[i] = axes[i] == kAbsent ? 1 : gradient.shape[axes[i]];
    view.strides[i] = axes[i] == kAbsent ? 0 : gradient.strides[axes[i]];
  }
  return view;
}

// Gives each element of such a view the sum of the terms that it stands for. term(index) reads [B, H, tokens]. With
// a cache the view may be longer, and gets zeros there.
template <class Term>
void reduce_into(const Tensor& to, const Shape& shape, int tokens, const Kernels& kernels, int threads, Term term) {
  const int entries = static_cast<int>(to.shape[1]), length = static_cast<int>(to.shape[2]);
  const int tiles = ceil_div(length, kTile);
  parallel_for(to.shape[0] * entries * tiles, threads, [&](i64 task, int /*thread*/) {
    const int batch = static_cast<int>(task / tiles / entries), entry = static_cast<int>(task / tiles % entries);
    const Interval own = tile_span(static_cast<int>(task % tiles), length);
    const Interval batches = to.shape[0] == 1 ? Interval{0, shape.batch} : Interval{batch, batch + 1};
    const Interval summed = length == 1 ? Interval{0, tokens} : Interval{own.begin, min(own.end, tokens)};
    const int heads = shape.heads / entries;

    double sums[kTile] = {};  // one may have every row of the call for its terms
    for (i64 b = batches.begin; b < batches.end; ++b) {
      for (int head = entry * heads; head < (entry + 1) * heads; ++head) {
        const i64 first = (b * shape.heads + head) * tokens;
        for (int i = summed.begin; i < summed.end; ++i) sums[length == 1 ? 0 : i - own.begin] += term(first + i);
      }
    }
    float floats[kTile];
    std::ranges::copy(sums, floats);
    const i64 offset = batch * to.strides[0] + entry * to.strides[1] + own.begin * to.strides[2];
    kernels.store(one_token(to, offset, to.strides[2]), {floats, 1, length_of(own), 0}, 1);
  });
}

}  // namespace

TermGradients::TermGradients(const Call& call, const Terms& terms, const mask::Plan& plan, Arena& workspace)
    : call_(call),
      terms_(terms),
      shape_(call.problem.shape()),
      by_query_(terms.kinds.d_bias == Bias::per_query || call.gradients->d_alpha),
      by_key_(terms.kinds.d_bias == Bias::per_key || call.gradients->d_delta),
      key_sum_count_(by_key_ ? i64{shape_.batch} * shape_.heads * shape_.keys * kSumsPerToken : 0),
      key_sums_(workspace.take<float>(key_sum_count_)) {
  if (const auto& d_bias = call.gradients->d_bias; d_bias && terms.kinds.d_bias == Bias::per_element) {
    bias_sum_.emplace(*d_bias, shape_, plan, workspace);
  }
}

void TermGradients::reset(int threads) const {
  std::fill_n(key_sums_, key_sum_count_, 0.0F);
  if (bias_sum_) bias_sum_->reset(threads);
}

void TermGradients::append_to_dq(const Matrix& dq_term, const TokenSums& of_queries) const {
  if (!by_query_) return;
  for (int row = 0; row < dq_term.rows; ++row) {
    float* sums = dq_term.at(row, shape_.head_dim);
    sums[kBias] = of_queries.bias[row];
    sums[kGate] = of_queries.gate[row];
  }
}

void TermGradients::add(mask::Slice slice, Interval keys, const TokenSums& of_keys) const {
  if (!by_key_) return;
  const i64 first = (i64{slice.batch} * shape_.heads + slice.head) * shape_.keys + slice.first_key + keys.begin;
  for (int key = 0; key < length_of(keys); ++key) {
    float* sums = key_sums_ + (first + key) * kSumsPerToken;
    sums[kBias] += of_keys.bias[key];
    sums[kGate] += of_keys.gate[key];
  }
}

void TermGradients::store(const DqSum& dq, const QueryTerms* queries, const Kernels& kernels, int threads) const {
  const auto reduce_queries = [&](const Tensor& to, Sum sum, double factor) {
    reduce_into(to, shape_, shape_.queries, kernels, threads,
                [&](i64 row) { return factor * dq.row(row)[shape_.head_dim + sum]; });
  };
  const auto reduce_keys = [&](const Tensor& to, Sum sum, double factor) {
    reduce_into(to, shape_, shape_.keys, kernels, threads,
                [&](i64 key) { return factor * key_sums_[key * kSumsPerToken + sum]; });
  };
  const Gradients& gradients = *call_.gradients;
  const double scale = call_.problem.scale();

  if (gradients.d_alpha) reduce_queries(with_axes(*gradients.d_alpha, {0, 2, 1}), kGate, scale);
  if (gradients.d_delta) reduce_keys(with_axes(*gradients.d_delta, {0, 2, 1}), kGate, scale);
  if (const auto& d_bias = gradients.d_bias) {
    if (terms_.kinds.d_bias == Bias::per_query) reduce_queries(with_axes(*d_bias, {0, 1, 2}), kBias, 1);
    if (terms_.kinds.d_bias == Bias::per_key) reduce_keys(with_axes(*d_bias, {0, 1, 3}), kBias, 1);
    if (bias_sum_) bias_sum_->store(kernels, threads);
  }
  if (gradients.d_sinks) {
    const auto* lse = static_cast<const float*>(call_.outputs.lse.data);
    const Tensor to = with_axes(*gradients.d_sinks, {kAbsent, 0, kAbsent});
    reduce_into(to, shape_, shape_.queries, kernels, threads, [&](i64 row) {
      if (lse[row] == -std::numeric_limits<float>::infinity()) return 0.0F;
      const float sink = terms_.inputs.sink(static_cast<int>(row / shape_.queries % shape_.heads));
      return scores::sink_gradient<ScalarMath>(sink, lse[row], queries[row].mean_d_weight);
    });
  }
}

}  // namespace tilewise::cpu
