// The launches of each pass. A constructor only divides the workspace, so it also serves to size one.
#pragma once

#include "backend.h"
#include "cuda/config.h"
#include "cuda/module.h"
#include "cuda/schedule.h"
#include "cuda/staging.h"
#include "cuda/term_sums.h"

namespace tilewise::cuda {

class Launches {
 public:
  Launches(const Call& call, const mask::Plan& plan, Machine machine, Arena& workspace);

  void enqueue(const Stream& stream) const;

 private:
  struct Launch {
    Sweep sweep;
    WorkList work;
    u32 owners;         // in all, of which `work` may take only some at a time
    GroupWork grouped;  // in place of those
  };

  void forward(const Stream& stream) const;
  void backward(const Stream& stream) const;

  template <class Params>
  void run_sweep(const Launch& launch, const Stream& stream, const Module& module, Params params) const;
  void run_grouped(const Launch& launch, const Module& module, const ForwardParams& forward) const;
  ValueTiles take_value_tiles(const Sweep& sweep, Arena& workspace) const;
  TensorMaps tensor_maps(const Sweep& sweep) const;
  i64 query_tiles() const;

  const Call& call_;
  const mask::Plan& plan_;
  std::vector<Launch> launches_;
  Staging staging_;
  Rows q_{}, k_{}, v_{}, out_{};
  ValueTiles value_tiles_{};

  // Backward only.
  Rows d_out_{}, dq_{}, dk_{}, dv_{};
  void* row_terms_ = nullptr;
  float* dq_sums_ = nullptr;
  DqState* dq_states_ = nullptr;
  TermGradients term_gradients_;
};

}  // namespace tilewise::cuda
