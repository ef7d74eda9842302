// What attention.cpp asks of the kernels for one kind of device. Every argument arrives checked.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cache/writes.h"
#include "core/arena.h"
#include "mask/chunks.h"
#include "mask/evictions.h"
#include "mask/plan.h"
#include "mask/tile_lists.h"
#include "tilewise/attention.h"
#include "tuning/config.h"
#include "tuning/key.h"

namespace tilewise {

// One pass of one problem. `gradients` is null in the forward pass.
struct Call {
  const Problem& problem;
  const Outputs& outputs;
  const Gradients* gradients;
  tuning::Config config = {};  // one that the back end admits

  Pass pass() const { return gradients == nullptr ? Pass::forward : Pass::backward; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::optional<std::string> refusal(Device device) const = 0;
  virtual std::optional<std::string> refusal(const Problem& problem) const = 0;

  virtual TileShape tile_shape(const Problem& problem, Pass pass, const tuning::Config& config) const = 0;

  // For the tuner. Candidates differ from the built-in configuration, and the likeliest come first. What is admitted
  // must not depend on the sizes, in which the problems of one key differ.
  virtual tuning::Kernels kernels(const Problem& problem, Pass pass) const = 0;
  virtual std::vector<tuning::Config> candidates(const Problem& problem, Pass pass) const = 0;
  virtual bool admits(const Problem& problem, Pass pass, const tuning::Config& config) const = 0;

  // With the built-in choices filled in.
  virtual tuning::Config in_effect(const Problem& problem, Pass pass, const tuning::Config& config) const = 0;

  // Fills a contiguous tensor with zeros.
  virtual void clear(const Tensor& tensor, const Resources& resources) const = 0;

  virtual void evict(const mask::Evictions& job, Device device, const Resources& resources) const = 0;
  virtual void chunk(const mask::Chunks& job, mask::Chunks::Step step, Device device,
                     const Resources& resources) const = 0;
  virtual void write(const cache::Writes& writes, Device device, const Resources& resources) const = 0;

  // One stored plan, or the two of an analysis.
  virtual void build(std::span<const mask::Plan> plans, Device device, const Resources& resources) const = 0;
  virtual void list(const mask::TileLists& lists, mask::TileLists::Step step, const mask::Program& program,
                    Device device, const Resources& resources) const = 0;

  // `reserve` takes from a counting arena exactly what `run` takes from the real one. Its plan is not built.
  virtual void reserve(const Call& call, const mask::Plan& plan, int threads, Arena& workspace) const = 0;
  virtual void run(const Call& call, const mask::Plan& plan, Arena& workspace, const Resources& resources) const = 0;
};

// For a front end, which runs a call right after sizing it. Only the former checks it.
std::size_t workspace_bytes(const Call& call, int threads);
void run_sized(const Call& call, const Resources& resources);

// Fills the kernel cache with what the call would run on its own GPU. Given a compute capability, that is any such GPU,
// and the tensors may be anywhere.
void compile(const Call& call, std::optional<int> capability);

// For a front end, which ranks the keys with its own sort. The arrays are trusted, so these are not public.
void find_evictions(const mask::Evictions& job, Device device, const Resources& resources);
void run_chunk_step(const mask::Chunks& job, mask::Chunks::Step step, Device device, const Resources& resources);

namespace cpu {
const Backend& backend();
}

namespace cuda {
// Why this build has no such back end, if it has none. The other functions then throw that.
std::optional<std::string> absence();
const Backend& backend();

// One that compiles each kernel in place of launching it, and so touches no tensor. With a capability it needs no GPU.
std::unique_ptr<Backend> rehearsing_backend(std::optional<int> capability);

// The small kernels that are the same for all calls, such as those of `append_kv` and top-k.
void compile_helpers(int capability);
}  // namespace cuda

inline const Backend& backend_of(Device device) {
  return device.kind == Device::Kind::cuda ? cuda::backend() : cpu::backend();
}

}  // namespace tilewise
