// An emulated GPU's memory is the host's, so a tensor moves there by a change of its label.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "tilewise/mask.h"

namespace tilewise {

inline Layout on(Device device, Layout layout) {
  if (layout.packing) layout.packing->cu_seqlens_q.device = layout.packing->cu_seqlens_k.device = device;
  const auto relabel = [&](std::optional<Tensor>& tensor) {
    if (tensor) tensor->device = device;
  };
  if (auto& cache = layout.cache) {
    for (auto* tensor : {&cache->lengths, &cache->page_table, &cache->cu_seqlens_q}) relabel(*tensor);
  }
  relabel(layout.indices);
  return layout;
}

template <class Leaf>
Mask leaf_on(Device device, Leaf leaf) {
  if constexpr (std::is_same_v<Leaf, Mask::Prefix>) {
    if (auto* lengths = std::get_if<Tensor>(&leaf.length)) lengths->device = device;
  }
  if constexpr (std::is_same_v<Leaf, Mask::Documents>) {
    leaf.ids.device = device;
    if (leaf.key_ids) leaf.key_ids->device = device;
  }
  if constexpr (requires { leaf.bounds; }) leaf.bounds.device = device;
  if constexpr (requires { leaf.keep; }) leaf.keep.device = device;
  if constexpr (requires { leaf.sizes; }) leaf.sizes.device = device;
  if constexpr (requires { leaf.codes; }) leaf.codes.device = leaf.bitmaps.device = device;
  return Mask(leaf);
}

inline Mask on(Device device, const Mask& mask) {
  std::vector<Mask> stack;
  const auto step = [&]<class Term>(const Term& term) {
    if constexpr (!std::is_same_v<Term, Mask::Operator>) {
      stack.push_back(leaf_on(device, term));
    } else if (term == Mask::Operator::invert) {
      stack.back() = ~stack.back();
    } else {
      const Mask right = stack.back();
      stack.pop_back();
      stack.back() = term == Mask::Operator::both ? stack.back() & right : stack.back() | right;
    }
  };
  for (const Mask::Term& term : mask.terms()) std::visit(step, term);
  const auto& analysis = mask.analysis();
  return analysis ? stack.back().with_analysis(*analysis) : stack.back();
}

}  // namespace tilewise
