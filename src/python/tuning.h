#pragma once

#include <nanobind/nanobind.h>

#include "tuning/config.h"

namespace tilewise::python {

// From tilewise._config's Config.
tuning::Config to_config(nanobind::handle config);

// Adds the tuner, the store and the kernel cache to the module.
void define_tuning(nanobind::module_& module);

}  // namespace tilewise::python
