// The sources that NVRTC is given: a struct Variant of compile-time choices, and the file that reads it.
#pragma once

#include <string>

#include "cuda/config.h"

namespace tilewise::cuda {

// All that decides the source of a main loop.
struct Variant {
  Variant(const Sweep& of, const mask::Plan& plan, double scale);
  bool operator==(const Variant&) const = default;

  Sweep sweep;
  std::vector<mask::Op> ops;
  TileShape plan_tile;
  bool packed, cached, paged, stored_plan;
  bool negative_scale, watchdog;
};

std::string attention_source(const Variant& variant);
std::string planning_source(const mask::Program& program);
std::string listing_source(const mask::Program& program);
std::string choosing_source();
std::string term_gradients_source();
std::string copy_source();
std::string writing_source();

}  // namespace tilewise::cuda
