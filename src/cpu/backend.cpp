#include "backend.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/parallel.h"
#include "core/text.h"
#include "cpu/isa.h"
#include "cpu/passes.h"
#include "cpu/rows.h"
#include "cpu/tiles.h"

namespace tilewise::cpu {
namespace {

using tuning::Config;

constexpr int kHalfTile = kTile / 2;

constexpr std::array<Config, 3> kTiles{{{kTile, kHalfTile}, {kHalfTile, kTile}, {kHalfTile, kHalfTile}}};
constexpr std::array<Config, 4> kDecodingConfigs{{{.splits = 16}, {.splits = 4}, {.splits = 1}, {kTile, kHalfTile}}};

std::span<const Config> configs_for(const Problem& problem, Pass pass) {
  if (pass == Pass::forward && problem.shape().queries <= kFewQueries) return kDecodingConfigs;
  return kTiles;
}

class CpuBackend final : public Backend {
 public:
  std::optional<std::string> refusal(Device /*device*/) const override { return std::nullopt; }

  std::optional<std::string> refusal(const Problem& problem) const override {
    const Shape& shape = problem.shape();
    if (problem.dtype() == DType::float64) {
      return concat("q has dtype ", problem.dtype(), "; the CPU kernels take float32, bfloat16, float16 and float8");
    }
    if (shape.head_dim > kMaxHeadDim) {
      return concat("q has head dim ", shape.head_dim, "; the CPU kernels take at most ", kMaxHeadDim);
    }
    if (shape.value_dim > kMaxValueDim) {
      return concat("v has head dim ", shape.value_dim, "; the CPU kernels take at most ", kMaxValueDim);
    }
    return std::nullopt;
  }

  TileShape tile_shape(const Problem& /*problem*/, Pass /*pass*/, const Config& config) const override {
    return config.tile_queries == 0 ? TileShape{kTile, kTile} : TileShape{config.tile_queries, config.tile_keys};
  }

  tuning::Kernels kernels(const Problem& /*problem*/, Pass /*pass*/) const override {
    return {processor_name(), std::string(chosen_isa())};
  }

  std::vector<Config> candidates(const Problem& problem, Pass pass) const override {
    const std::span<const Config> configs = configs_for(problem, pass);
    return {configs.begin(), configs.end()};
  }

  bool admits(const Problem& problem, Pass pass, const Config& config) const override {
    return config == Config{} || std::ranges::count(configs_for(problem, pass), config) > 0;
  }

  Config in_effect(const Problem& problem, Pass pass, const Config& config) const override {
    const auto [queries, keys] = tile_shape(problem, pass, config);
    return {.tile_queries = queries, .tile_keys = keys, .splits = config.splits};
  }

  void clear(const Tensor& tensor, const Resources& /*resources*/) const override {
    std::memset(tensor.data, 0, tensor.elements() * size_of(tensor.dtype));
  }

  void evict(const mask::Evictions& job, Device /*device*/, const Resources& resources) const override {
    parallel_for(job.rows, resources.threads, [&](i64 row, int /*thread*/) {
      for (int key = 0; key < job.keys; ++key) job.prepare(row * job.keys + key);
      job.walk(row, {0, job.keys});
    });
  }

  void chunk(const mask::Chunks& job, mask::Chunks::Step step, Device /*device*/,
             const Resources& resources) const override {
    constexpr i64 kAtOnce = 4096;
    parallel_for(ceil_div(job.tasks(step), kAtOnce), resources.threads, [&](i64 part, int /*thread*/) {
      for (i64 task = part * kAtOnce; task < min((part + 1) * kAtOnce, job.tasks(step)); ++task) job.run(step, task);
    });
  }

  void write(const cache::Writes& writes, Device /*device*/, const Resources& resources) const override {
    constexpr i64 kAtOnce = 256;  // a step of decoding is not worth waking threads for
    parallel_for(ceil_div(writes.tasks(), kAtOnce), resources.threads, [&](i64 part, int /*thread*/) {
      for (i64 task = part * kAtOnce; task < min((part + 1) * kAtOnce, writes.tasks()); ++task) writes.run(task);
    });
  }

  void build(std::span<const mask::Plan> plans, Device /*device*/, const Resources& resources) const override {
    for (const mask::Plan& plan : plans) mask::build_on_host(plan, resources.threads);
  }

  void list(const mask::TileLists& lists, mask::TileLists::Step step, const mask::Program& program, Device /*device*/,
            const Resources& resources) const override {
    if (step == mask::TileLists::Step::fill) {
      return parallel_for(lists.tasks(step), resources.threads, [&](i64 task, int) { lists.fill(program, task); });
    }
    for (i64 task = 0; task < lists.tasks(step); ++task) lists.count(task);
  }

  void reserve(const Call& call, const mask::Plan& plan, int threads, Arena& workspace) const override {
    const auto reserve_pass = call.pass() == Pass::forward ? reserve_forward : reserve_backward;
    reserve_pass(call, plan, threads, workspace);
  }

  void run(const Call& call, const mask::Plan& plan, Arena& workspace, const Resources& resources) const override {
    const auto run_pass = call.pass() == Pass::forward ? run_forward : run_backward;
    run_pass(call, plan, choose_kernels(), resources.threads, workspace);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace tilewise::cpu
