// Python values as the core's. Tensors are read through DLPack or their attributes, so nothing depends on PyTorch's
// ABI.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>

#include "tilewise/attention.h"

namespace tilewise::python {

// The core cannot use a tensor where it lies, but could use a copy.
struct ViewError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// A view such as z.conj().imag, whose memory has the opposite sign. DLPack does not tell.
bool is_negated(nanobind::handle tensor);
bool requires_gradient(nanobind::handle tensor);

// `name` is the argument's, for errors. A negated view is a ViewError.
DType to_dtype(std::string_view name, nanobind::handle dtype);
Tensor to_tensor(std::string_view name, nanobind::handle tensor);
std::optional<Tensor> to_optional_tensor(std::string_view name, nanobind::handle tensor);

// like.new_empty(*shape, dtype=dtype)
nanobind::object new_empty(nanobind::handle like, std::span<const std::int64_t> shape, std::optional<DType> dtype);
void* address_of(nanobind::handle tensor);

// From tilewise._layout's Layout and Shape.
Layout to_layout(const nanobind::tuple& layout);
Shape to_shape(nanobind::handle shape);

// From tilewise._terms' Terms, or None for none.
ScoreTerms to_terms(nanobind::handle terms);

// From tilewise._precision's Factor and Precision, or None for none.
std::optional<Factor> to_factor(std::string_view name, nanobind::handle factor);
Precision to_precision(nanobind::handle precision);

// From a tilewise.Mask, or None for no mask, for a call of this extent, or with these inputs.
Mask to_mask(nanobind::handle mask, const Extent& extent);
Mask to_mask(nanobind::handle mask, const Tensor& q, const Tensor& k, const Layout& layout);

}  // namespace tilewise::python
