// What attention.cpp asks of the kernels for one kind of device. Every argument arrives checked.
#pragma once

#include <span>

#include "cache/writes.h"
#include "core/arena.h"
#include "mask/chunks.h"
#include "mask/evictions.h"
#include "mask/plan.h"
#include "tilewise/attention.h"

namespace tilewise {

// One pass of one problem. `gradients` is null in the forward pass.
struct Call {
  const Problem& problem;
  const Outputs& outputs;
  const Gradients* gradients;

  Pass pass() const { return gradients == nullptr ? Pass::forward : Pass::backward; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::optional<std::string> refusal(Device device) const = 0;
  virtual std::optional<std::string> refusal(const Problem& problem) const = 0;

  virtual TileShape tile_shape(const Problem& problem, Pass pass) const = 0;

  // Fills a contiguous tensor with zeros.
  virtual void clear(const Tensor& tensor, const Resources& resources) const = 0;

  virtual void evict(const mask::Evictions& job, Device device, const Resources& resources) const = 0;
  virtual void chunk(const mask::Chunks& job, mask::Chunks::Step step, Device device,
                     const Resources& resources) const = 0;
  virtual void write(const cache::Writes& writes, Device device, const Resources& resources) const = 0;

  // One stored plan, or the two of an analysis.
  virtual void build(std::span<const mask::Plan> plans, Device device, const Resources& resources) const = 0;

  // `reserve` takes from a counting arena exactly what `run` takes from the real one. Its plan is not built.
  virtual void reserve(const Call& call, const mask::Plan& plan, int threads, Arena& workspace) const = 0;
  virtual void run(const Call& call, const mask::Plan& plan, Arena& workspace, const Resources& resources) const = 0;
};

// For a front end that has just sized the workspace for this very call, which also checked it.
void run_sized(const Call& call, const Resources& resources);

// For a front end, which ranks the keys with its own sort. The arrays are trusted, so these are not public.
void find_evictions(const mask::Evictions& job, Device device, const Resources& resources);
void run_chunk_step(const mask::Chunks& job, mask::Chunks::Step step, Device device, const Resources& resources);

namespace cpu {
const Backend& backend();
}

namespace cuda {
const Backend& backend();
}

inline const Backend& backend_of(Device device) {
  return device.kind == Device::Kind::cuda ? cuda::backend() : cpu::backend();
}

}  // namespace tilewise
