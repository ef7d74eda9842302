// The steps behind top_k and the gather. Only the package calls them, so their tensors are not checked.
#pragma once

#include <nanobind/nanobind.h>

namespace tilewise::python {

void define_choosing(nanobind::module_& module);

}  // namespace tilewise::python
