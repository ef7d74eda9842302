// Plans as the arrays of mask/tile_lists.h. Only the package asks for them, so nothing is checked.
#pragma once

#include <nanobind/nanobind.h>

namespace tilewise::python {

void define_tile_lists(nanobind::module_& module);

}  // namespace tilewise::python
