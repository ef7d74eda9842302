#include "backend.h"

#include <climits>

#include "cuda/candidates.h"
#include "cuda/compiler.h"
#include "cuda/passes.h"
#include "cuda/planning.h"
#include "cuda/writing.h"

namespace tilewise::cuda {
namespace {

using tuning::Config;

class CudaBackend : public Backend {
 public:
  std::optional<std::string> refusal(Device device) const override {
    if (!driver().failure().empty()) return driver().failure();
    if (device.index < 0 || device.index >= std::ssize(driver().gpus)) return concat("there is no ", device);
    const Machine machine = driver().gpus[device.index].machine;
    if (const auto reason = family_refusal(machine)) return concat(device, " ", *reason);
    return compiler_refusal(machine.capability, driver().cuda_major);
  }

  std::optional<std::string> refusal(const Problem& problem) const override {
    const Shape& shape = problem.shape();
    if (!is_16_bit_float(problem.dtype()) && !is_float8(problem.dtype())) {
      return concat("q has dtype ", problem.dtype(),
                    "; the GPU kernels take bfloat16, float16 and float8, so cast q, k and v to one of those");
    }
    if (shape.head_dim > kLatentHeadDim || shape.value_dim > kLatentValueDim) {
      return concat("the head dims are ", shape.head_dim, " and ", shape.value_dim, "; the GPU kernels take up to ",
                    kLatentHeadDim, " for q and k, and ", kLatentValueDim, " for v");
    }
    if (const auto& bias = problem.terms().bias; bias && bias->shape[2] > 1 && bias->shape[3] > 1) {
      if (const i64 stride = max(std::abs(bias->strides[2]), std::abs(bias->strides[3])); stride > kMaxLength) {
        return concat("bias has a stride of ", stride, " between tokens; the GPU kernels take up to ", kMaxLength);
      }
    }
    // The strips of both passes are numbered together, in 31 bits.
    const Layout& layout = problem.layout();
    const bool is_packed = layout.cu_seqlens_q() != nullptr;
    // A page table may be far wider than its sequences need, and only a backward pass has strips of keys.
    const i64 strips = ceil_div(max(shape.queries, layout.is_paged() ? 0 : shape.keys), kSmallestTile) +
                       (is_packed ? layout.sequences(shape) + 1 : 0);
    if (i64{shape.batch} * max(shape.heads, shape.kv_heads) > INT_MAX / 2 / max<i64>(1, strips)) {
      return concat("batch x heads x length is too large; the GPU kernels take up to 2^35");
    }
    // A grouped pass numbers the sums of its parts' rows.
    if (i64{shape.batch} * shape.heads * shape.queries >
            INT_MAX / 2 / (problem.deterministic() ? GroupList::kMostFixedParts : 1) &&
        sweeps_for(workload_of(problem, Pass::forward)).back().grouped) {
      return concat(
          "batch x heads x queries is too large; the GPU kernel for few queries, indices and head dims above ",
          kMaxHeadDim, " takes up to 2^30, or 2^25 with deterministic=True");
    }
    return std::nullopt;
  }

  TileShape tile_shape(const Problem& problem, Pass pass, const Config& config) const override {
    return plan_tile(sweeps_for(workload_of(problem, pass, config)));
  }

  tuning::Kernels kernels(const Problem& problem, Pass pass) const override {
    const Workload workload = workload_of(problem, pass);
    return {driver().gpus[problem.device().index].name,
            concat(name_of(workload.family), sweeps_for(workload).front().grouped ? " grouped" : "")};
  }

  std::vector<Config> candidates(const Problem& problem, Pass pass) const override {
    return candidates_for(workload_of(problem, pass), machine_of(problem.device()));
  }

  bool admits(const Problem& problem, Pass pass, const Config& config) const override {
    return cuda::admits(workload_of(problem, pass, config));
  }

  Config in_effect(const Problem& problem, Pass pass, const Config& config) const override {
    return config_in_effect(workload_of(problem, pass, config));
  }

  void clear(const Tensor& tensor, const Resources& resources) const override {
    stream_on(tensor.device, resources).zero(tensor.data, tensor.elements() * size_of(tensor.dtype));
  }

  void evict(const mask::Evictions& job, Device device, const Resources& resources) const override {
    launch_evictions(job, stream_on(device, resources));
  }

  void chunk(const mask::Chunks& job, mask::Chunks::Step step, Device device,
             const Resources& resources) const override {
    launch_chunk_step(job, step, stream_on(device, resources));
  }

  void write(const cache::Writes& writes, Device device, const Resources& resources) const override {
    launch_writes(writes, stream_on(device, resources));
  }

  void build(std::span<const mask::Plan> plans, Device device, const Resources& resources) const override {
    build_plans(plans, stream_on(device, resources));
  }

  void list(const mask::TileLists& lists, mask::TileLists::Step step, const mask::Program& program, Device device,
            const Resources& resources) const override {
    launch_listing(lists, step, program, Stream(device.index, resources.stream));
  }

  void reserve(const Call& call, const mask::Plan& plan, int /*threads*/, Arena& workspace) const override {
    const Launches unused(call, plan, machine_of(call.problem.device()), workspace);
  }

  void run(const Call& call, const mask::Plan& plan, Arena& workspace, const Resources& resources) const override {
    const Stream stream = stream_on(call.problem.device(), resources);
    Launches(call, plan, stream.machine(), workspace).enqueue(stream);
  }

 protected:
  virtual Machine machine_of(Device device) const { return driver().gpus[device.index].machine; }
  virtual Stream stream_on(Device device, const Resources& resources) const { return {device.index, resources.stream}; }

 private:
  Workload workload_of(const Problem& problem, Pass pass, const Config& config = {}) const {
    Workload workload = Workload::of(problem, pass, family_for(machine_of(problem.device())));
    workload.config = config;
    return workload;
  }
};

class RehearsingBackend final : public CudaBackend {
 public:
  explicit RehearsingBackend(std::optional<int> capability) : capability_(capability) {}

  using CudaBackend::refusal;

  std::optional<std::string> refusal(Device device) const override {
    if (!capability_) return CudaBackend::refusal(device);
    if (const auto reason = family_refusal(machine_of(device))) return concat("that GPU ", *reason);
    return compiler_refusal(*capability_, INT_MAX);
  }

 private:
  Machine machine_of(Device device) const override {
    return capability_ ? typical_machine(*capability_) : CudaBackend::machine_of(device);
  }
  Stream stream_on(Device device, const Resources& /*resources*/) const override { return Stream(machine_of(device)); }

  std::optional<int> capability_;
};

}  // namespace

std::optional<std::string> absence() { return std::nullopt; }

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

std::unique_ptr<Backend> rehearsing_backend(std::optional<int> capability) {
  return std::make_unique<RehearsingBackend>(capability);
}

void compile_helpers(int capability) {
  if (const auto reason = RehearsingBackend(capability).refusal(Device{})) throw UnsupportedError(*reason);
  for (const std::string& source : {choosing_source(), copy_source(), term_gradients_source(), writing_source()}) {
    cached_cubin(source, capability);
  }
}

}  // namespace tilewise::cuda
