#include "cache/spare_keys.h"

#include <utility>

#include "cache/transfer.h"

namespace tilewise::cache {
namespace {

Tensor stand_in_for(const Tensor& gradient, const Tensor& cut_term, Arena& workspace) {
  if (cut_term.elements() == gradient.elements()) {
    Tensor same = gradient;
    same.shape = cut_term.shape;
    return same;
  }
  const auto [a, b, c, d] = cut_term.shape;
  void* const data = workspace.take<std::byte>(cut_term.elements() * static_cast<i64>(size_of(gradient.dtype)));
  return cut_term.rank == 3 ? Tensor::contiguous(data, gradient.dtype, {a, b, c}, gradient.device)
                            : Tensor::contiguous(data, gradient.dtype, {a, b, c, d}, gradient.device);
}

// A gate's delta as [B, Sk, 1, Hkv], or a bias as [B, Sq, H, Sk]: many tokens, for a GPU's blocks to share.
Tensor as_tokens(Tensor term) {
  const int other = term.rank == 3 ? 3 : 1;
  if (term.rank == 3) {
    term.shape[3] = 1;
    term.strides[3] = 0;
  }
  term.rank = 4;
  std::swap(term.shape[2], term.shape[other]);
  std::swap(term.strides[2], term.strides[other]);
  return term;
}

void widen(const Tensor& stand_in, const Tensor& gradient, const Resources& resources) {
  if (stand_in.elements() == gradient.elements()) return;
  const Backend& backend = backend_of(gradient.device);
  backend.clear(gradient, resources);
  if (stand_in.elements() == 0) return;
  const Tensor from = as_tokens(stand_in);
  Tensor to = as_tokens(gradient);
  to.shape = from.shape;
  const int tokens = static_cast<int>(from.shape[1]);
  backend.write({.transfers = {transfer_of(&from, to)},
                 .transfer_count = 1,
                 .batch = static_cast<int>(from.shape[0]),
                 .tokens = tokens,
                 .capacity = tokens},
                gradient.device, resources);
}

}  // namespace

SpareKeys::SpareKeys(const Call& whole, Arena& workspace)
    : whole_(whole), problem_(whole.problem.without_spare_keys()), gradients_(*whole.gradients) {
  gradients_.dk.shape[1] = gradients_.dv.shape[1] = problem_.shape().keys;
  const ScoreTerms& terms = problem_.terms();
  if (auto& d_bias = gradients_.d_bias; d_bias && terms.bias) d_bias = stand_in_for(*d_bias, *terms.bias, workspace);
  if (auto& d_delta = gradients_.d_delta; d_delta && terms.gate) {
    d_delta = stand_in_for(*d_delta, terms.gate->delta, workspace);
  }
}

void SpareKeys::complete(const Resources& resources) const {
  const Gradients& whole = *whole_.gradients;
  if (whole.d_bias && gradients_.d_bias) widen(*gradients_.d_bias, *whole.d_bias, resources);
  if (whole.d_delta && gradients_.d_delta) widen(*gradients_.d_delta, *whole.d_delta, resources);

  const auto& cache = problem_.layout().cache;
  if (!cache || !cache->lengths) return;
  const Shape& shape = problem_.shape();
  backend_of(problem_.device())
      .write({.transfers = {transfer_of(nullptr, whole.dk), transfer_of(nullptr, whole.dv)},
              .transfer_count = 2,
              .batch = shape.batch,
              .tokens = shape.page_size,
              .lengths = mask::integers_of(*cache->lengths),
              .length_limits = {0, shape.keys},
              .capacity = shape.page_size},
             problem_.device(), resources);
}

}  // namespace tilewise::cache
