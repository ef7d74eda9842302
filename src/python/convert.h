// Python values as the core's. Tensors are read through DLPack or their attributes, so nothing depends on PyTorch's
// ABI.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "tilewise/attention.h"

namespace tilewise::python {

// `name` is the argument's, for errors.
Tensor to_tensor(std::string_view name, nanobind::handle tensor);
std::optional<Tensor> to_optional_tensor(std::string_view name, nanobind::handle tensor);

// tensor.new_empty(bytes, dtype=torch.uint8)
nanobind::object new_bytes(nanobind::handle tensor, std::size_t bytes);

// From tilewise._layout's Layout and Shape.
Layout to_layout(const nanobind::tuple& layout);
Shape to_shape(nanobind::handle shape);

// From tilewise._terms' Terms, or None for none.
ScoreTerms to_terms(nanobind::handle terms);

// From a tilewise.Mask, or None for no mask, for a call of this extent.
Mask to_mask(nanobind::handle mask, const Extent& extent);

}  // namespace tilewise::python
