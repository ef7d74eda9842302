#pragma once

#include <string>
#include <string_view>

#include "cpu/kernels.h"

namespace tilewise::cpu {

// The kernels that TILEWISE_CPU_ISA names, or else the widest that this CPU runs. Throws ValueError for a bad name.
const Kernels& choose_kernels();
std::string_view chosen_isa();

const std::string& processor_name();

}  // namespace tilewise::cpu
