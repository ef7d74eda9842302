// The sources that NVRTC is given: a struct Variant of compile-time choices, and the file that reads it.
#pragma once

#include <string>

#include "cuda/config.h"

namespace tilewise::cuda {

struct Variant {
  Sweep sweep;
  DType dtype;
  bool negative_scale;
};

std::string attention_source(const Variant& variant, const mask::Plan& plan);
std::string planning_source(const mask::Program& program);
std::string choosing_source();
std::string term_gradients_source();
std::string copy_source();
std::string writing_source();

}  // namespace tilewise::cuda
