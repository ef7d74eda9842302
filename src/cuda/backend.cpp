#include "backend.h"

#include <climits>

#include "cuda/compiler.h"
#include "cuda/passes.h"
#include "cuda/planning.h"
#include "cuda/writing.h"

namespace tilewise::cuda {
namespace {

class CudaBackend final : public Backend {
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
        sweeps_for(workload_on_its_gpu(problem, Pass::forward)).back().grouped) {
      return concat(
          "batch x heads x queries is too large; the GPU kernel for few queries, indices and head dims above ",
          kMaxHeadDim, " takes up to 2^30, or 2^25 with deterministic=True");
    }
    return std::nullopt;
  }

  TileShape tile_shape(const Problem& problem, Pass pass) const override {
    return plan_tile(sweeps_for(workload_on_its_gpu(problem, pass)));
  }

  void clear(const Tensor& tensor, const Resources& resources) const override {
    Stream(tensor.device.index, resources.stream).zero(tensor.data, tensor.elements() * size_of(tensor.dtype));
  }

  void evict(const mask::Evictions& job, Device device, const Resources& resources) const override {
    launch_evictions(job, Stream(device.index, resources.stream));
  }

  void chunk(const mask::Chunks& job, mask::Chunks::Step step, Device device,
             const Resources& resources) const override {
    launch_chunk_step(job, step, Stream(device.index, resources.stream));
  }

  void write(const cache::Writes& writes, Device device, const Resources& resources) const override {
    launch_writes(writes, Stream(device.index, resources.stream));
  }

  void build(std::span<const mask::Plan> plans, Device device, const Resources& resources) const override {
    build_plans(plans, Stream(device.index, resources.stream));
  }

  void reserve(const Call& call, const mask::Plan& plan, int /*threads*/, Arena& workspace) const override {
    const Launches unused(call, plan, workspace);
  }

  void run(const Call& call, const mask::Plan& plan, Arena& workspace, const Resources& resources) const override {
    Launches(call, plan, workspace).enqueue(Stream(call.problem.device().index, resources.stream));
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace tilewise::cuda
