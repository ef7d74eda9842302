// The workspace in which a backward pass sums the gradients of score terms, and the launches before and after it.
#pragma once

#include <vector>

#include "backend.h"
#include "cuda/config.h"
#include "cuda/driver.h"

namespace tilewise::cuda {

class TermGradients {
 public:
  TermGradients() = default;
  TermGradients(const Call& call, const Terms& terms, Arena& workspace);

  const TermSums& sums() const { return sums_; }

  void clear(const Stream& stream) const;
  void finish(const Stream& stream) const;

 private:
  struct Span {
    void* data;
    std::size_t bytes;
  };

  TermSums sums_{};
  std::vector<Span> zeroed_;
  std::vector<Reduction> reductions_;
  Rounding rounding_{};
};

}  // namespace tilewise::cuda
