// The public entry points: check, find the back end, get a plan, run.
#include "tilewise/attention.h"

#include <utility>

#include "backend.h"
#include "cache/spare_keys.h"
#include "configs.h"
#include "core/checks.h"
#include "core/text.h"
#include "mask/check.h"
#include "precision/check.h"
#include "scores/check.h"

namespace tilewise {
namespace {

const Backend& serving_backend(const Problem& problem) {
  if (const auto reason = refusal(problem)) throw UnsupportedError(*reason);
  return backend_of(problem.device());
}

Shape shape_of_call(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, const Layout& layout,
                    const std::optional<Tensor>& bias, std::optional<DType> out_dtype) {
  precision::check_dtypes(q, k, v, out_dtype);
  const bool bias_has_keys = bias && bias->rank == 4 && bias->shape[3] != 1;
  return mask::with_most_keys(check_inputs(q, k, v, layout), mask, layout, bias_has_keys ? bias->shape[3] : kMaxLength);
}

std::array<TileShape, 2> tile_shapes(const Problem& problem) {
  const Backend& backend = serving_backend(problem);
  const auto of = [&](Pass pass) { return backend.tile_shape(problem, pass, config_for(problem, pass)); };
  return {of(Pass::forward), backward_refusal(problem) ? TileShape{} : of(Pass::backward)};
}

struct FoundPlan {
  mask::Plan plan;
  bool needs_building;
};

// The mask's own plan if it has one for these tiles (another head dim may want others), else one in the workspace.
// Indices and a gate's threshold make the plan depend on more than the mask.
FoundPlan find_plan(const Backend& backend, const Call& call, Arena& workspace) {
  const Problem& problem = call.problem;
  const TileShape tile = backend.tile_shape(problem, call.pass(), call.config);
  const auto& analysis = problem.mask().analysis();
  if (analysis && analysis->tiles[static_cast<int>(call.pass())] == tile && !problem.layout().indices &&
      !mask::has_gate_test(problem)) {
    auto plan = mask::stored_plan(problem.mask(), problem.shape(), problem.layout(), call.pass());
    if (plan) return {*std::move(plan), false};
  }
  mask::Plan plan = mask::lay_out_plan(problem, call.pass(), tile, workspace);
  const bool needs_building = plan.needs_building;
  return {std::move(plan), needs_building};
}

bool has_spare_keys(const Call& call) { return call.pass() == Pass::backward && call.problem.layout().cache; }

void check_call(const Call& call) {
  if (call.pass() == Pass::forward) return check_outputs(call.problem, call.outputs);
  if (const auto reason = backward_refusal(call.problem)) throw UnsupportedError(*reason);
  check_gradients(call.problem, call.outputs, *call.gradients);
  scores::check_term_gradients(call.problem.terms(), *call.gradients);
}

void plan_and_run(const Backend& backend, const Call& call, Arena& workspace, const Resources& resources) {
  auto [plan, needs_building] = find_plan(backend, call, workspace);
  if (const auto& counts = call.outputs.tile_counts; counts && call.pass() == Pass::forward) {
    backend.clear(*counts, resources);
    if (plan.gate) plan.gate->counts = counts->data;
  }
  if (needs_building) backend.build({&plan, 1}, call.problem.device(), resources);
  backend.run(call, plan, workspace, resources);
}

// There is always room for the built-in configuration too, which `run` can then fall back on.
std::size_t bytes_for_either_config(Call call, int threads) {
  const std::size_t built_in = workspace_bytes(call, threads);
  call.config = config_for(call.problem, call.pass());
  return call.config == tuning::Config{} ? built_in : max(built_in, workspace_bytes(call, threads));
}

// A workspace may have been sized before the problem was tuned, or for a larger one.
void run(Call call, const Resources& resources) {
  check_resources(resources, workspace_bytes(call, resources.threads));
  call.config = config_for(call.problem, call.pass());
  if (call.config != tuning::Config{} && workspace_bytes(call, resources.threads) > resources.workspace_bytes) {
    call.config = {};
  }
  run_sized(call, resources);
}

}  // namespace

std::size_t workspace_bytes(const Call& call, int threads) {
  check_call(call);
  check_resources({.threads = threads}, 0);
  const Backend& backend = serving_backend(call.problem);
  Arena counter;
  const auto reserve = [&](const Call& of) {
    backend.reserve(of, find_plan(backend, of, counter).plan, threads, counter);
  };
  if (has_spare_keys(call)) {
    reserve(cache::SpareKeys(call, counter).cut());
  } else {
    reserve(call);
  }
  return counter.used();
}

void run_sized(const Call& call, const Resources& resources) {
  const Backend& backend = backend_of(call.problem.device());
  Arena workspace(resources.workspace);
  if (!has_spare_keys(call)) return plan_and_run(backend, call, workspace, resources);
  const cache::SpareKeys spare_keys(call, workspace);
  plan_and_run(backend, spare_keys.cut(), workspace, resources);
  spare_keys.complete(resources);
}

void compile(const Call& call, std::optional<int> capability) {
  if (!capability && call.problem.device().kind == Device::Kind::cpu) return check_call(call);
  const std::unique_ptr<Backend> backend = cuda::rehearsing_backend(capability);
  if (const auto reason = backend->refusal(call.problem.device())) throw UnsupportedError(*reason);
  if (const auto reason = backend->refusal(call.problem)) throw UnsupportedError(*reason);
  check_call(call);
  Arena nowhere;
  if (!has_spare_keys(call)) return plan_and_run(*backend, call, nowhere, {});
  plan_and_run(*backend, cache::SpareKeys(call, nowhere).cut(), nowhere, {});
}

Problem::Problem(const Tensor& q, const Tensor& k, const Tensor& v, Options options)
    : q_(q),
      k_(k),
      v_(v),
      mask_(std::move(options.mask)),
      layout_(options.layout),
      terms_(options.terms),
      precision_(options.precision),
      deterministic_(options.deterministic),
      shape_(shape_of_call(q, k, v, mask_, layout_, terms_.bias, precision_.out_dtype)),
      scale_(check_scale(options.scale, shape_)) {
  check_mask(mask_, shape_, device(), layout_);
  scores::check_terms(*this);
  precision::check_factors(*this);
}

Problem Problem::without_spare_keys() const {
  Problem cut = *this;
  if (auto& bias = cut.terms_.bias; bias && bias->shape[3] != 1) bias->shape[3] = shape_.keys;
  if (layout_.is_paged()) return cut;
  cut.k_.shape[1] = cut.v_.shape[1] = shape_.keys;
  if (auto& gate = cut.terms_.gate) gate->delta.shape[1] = shape_.keys;
  return cut;
}

std::optional<std::string> refusal(Device device) {
  if (device.kind == Device::Kind::other) return concat("the tensors are on ", device);
  if (device.kind == Device::Kind::cuda && cuda::absence()) return cuda::absence();
  return backend_of(device).refusal(device);
}

std::optional<std::string> refusal(const Problem& problem) {
  if (auto reason = refusal(problem.device())) return reason;
  return backend_of(problem.device()).refusal(problem);
}

std::optional<std::string> backward_refusal(const Problem& problem) {
  constexpr int kWidestHead = 256;
  const Layout& layout = problem.layout();
  if (problem.has_float8())
    return concat("k and v have dtype ", problem.k().dtype, "; a call with float8 has no backward pass");
  if (layout.is_paged()) return "a call with a page_table has no backward pass";
  if (layout.cache && layout.cache->cu_seqlens_q) return "packed queries over a cache have no backward pass";
  if (const int dim = max(problem.shape().head_dim, problem.shape().value_dim); dim > kWidestHead) {
    return concat("the head dim is ", dim, "; the backward pass takes up to ", kWidestHead);
  }
  return std::nullopt;
}

std::size_t forward_workspace_bytes(const Problem& problem, const Outputs& outputs, int threads) {
  return bytes_for_either_config({problem, outputs, nullptr}, threads);
}

void forward(const Problem& problem, const Outputs& outputs, const Resources& resources) {
  run({problem, outputs, nullptr}, resources);
}

std::size_t backward_workspace_bytes(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                                     int threads) {
  return bytes_for_either_config({problem, outputs, &gradients}, threads);
}

void backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients, const Resources& resources) {
  run({problem, outputs, &gradients}, resources);
}

void find_evictions(const mask::Evictions& job, Device device, const Resources& resources) {
  if (const auto reason = refusal(device)) throw UnsupportedError(*reason);
  if (job.size() > 0) backend_of(device).evict(job, device, resources);
}

void run_chunk_step(const mask::Chunks& job, mask::Chunks::Step step, Device device, const Resources& resources) {
  if (const auto reason = refusal(device)) throw UnsupportedError(*reason);
  backend_of(device).chunk(job, step, device, resources);
}

std::size_t plan_bytes(const Problem& problem) {
  Arena counter;
  mask::lay_out_analysis(problem.mask(), problem.shape(), problem.layout(), tile_shapes(problem), counter);
  return counter.used();
}

Mask plan(const Problem& problem, const Resources& resources) {
  const std::size_t bytes = plan_bytes(problem);
  check_resources(resources, bytes);
  const std::array<TileShape, 2> tiles = tile_shapes(problem);
  Arena storage(resources.workspace);
  const auto plans = mask::lay_out_analysis(problem.mask(), problem.shape(), problem.layout(), tiles, storage);
  const std::span laid_out = std::span(plans).first(tiles[1] == TileShape{} ? 1 : 2);
  if (plans[0].needs_building) backend_of(problem.device()).build(laid_out, problem.device(), resources);
  // Without a score matrix the mask was not read, so what is stored must not serve a call that has one.
  const bool has_scores = problem.shape().batch > 0 && problem.shape().heads > 0;
  const bool serves = has_scores && !mask::is_cut_by_bias(problem.mask(), problem.shape(), problem.layout());
  return problem.mask().with_analysis(
      {.storage = Tensor::contiguous(resources.workspace, DType::uint8, {static_cast<i64>(bytes)}, problem.device()),
       .extent = Extent::of(problem.shape(), problem.layout()),
       .tiles = serves ? tiles : std::array<TileShape, 2>{}});
}

}  // namespace tilewise
