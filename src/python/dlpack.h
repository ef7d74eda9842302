// Views a tensor through DLPack's exchange table, a stable C interface that takes a tenth of the time of its
// attributes.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "tilewise/tensor.h"

namespace tilewise::python {

// Nothing unless it is a plain Tensor or Parameter, on the CPU or a GPU, that our Tensor can describe.
std::optional<Tensor> view_by_dlpack(nanobind::handle tensor);

}  // namespace tilewise::python
