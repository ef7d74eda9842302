// A whole forward call in one trip from Python; see tilewise/_shortcut.py.
#pragma once

#include <nanobind/nanobind.h>

namespace tilewise::python {

void define_shortcut(nanobind::module_& module);

}  // namespace tilewise::python
