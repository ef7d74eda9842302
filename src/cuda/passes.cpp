#include "cuda/passes.h"

#include <cmath>
#include <limits>
#include <tuple>

#include "cuda/variant.h"
#include "precision/lower.h"
#include "scores/lower.h"

namespace tilewise::cuda {
namespace {

Scale scale_of(const Problem& problem, scores::Kinds terms) {
  const double unit = terms.changes_scores() ? 1 : std::abs(problem.scale());
  const float log2 = max(static_cast<float>(unit * kLog2E), std::numeric_limits<float>::denorm_min());
  return {static_cast<float>(problem.scale()), static_cast<float>(unit), log2, 1 / log2};
}

template <class T>
T* data_or_null(const std::optional<Tensor>& tensor) {
  return tensor ? static_cast<T*>(tensor->data) : nullptr;
}

}  // namespace

Launches::Launches(const Call& call, const mask::Plan& plan, Machine machine, Arena& workspace)
    : call_(call), plan_(plan), staging_(workspace) {
  Workload workload = Workload::of(call.problem, call.pass(), family_for(machine), call.gradients);
  workload.config = call.config;
  const std::vector<Sweep> sweeps = sweeps_for(workload);
  const Types types = sweeps.front().types;
  q_ = staging_.input(call.problem.q(), types.q);
  k_ = staging_.input(call.problem.k(), types.keys);
  v_ = staging_.input(call.problem.v(), types.keys);
  out_ = call.pass() == Pass::forward ? staging_.output(call.outputs.out) : staging_.input(call.outputs.out, types.out);
  if (sweeps.front().multiplies_float8()) value_tiles_ = take_value_tiles(sweeps.front(), workspace);

  i64 part_bytes = 0;
  for (const Sweep& sweep : sweeps) {
    if (sweep.grouped) {
      launches_.push_back({.sweep = sweep, .grouped = {workload, sweep, plan, machine, workspace}});
      continue;
    }
    const WorkList work = work_list(workload, sweep, plan.tiles, machine);
    launches_.push_back({sweep, work, owners_of(workload)});
    part_bytes = max(part_bytes, i64{work.owners} * work.split_places() * sweep.part_bytes());
  }
  // One sweep ends before the next starts, so they can share these.
  u32* const drawn = workspace.take<u32>(1);
  void* const part_sums = workspace.take<std::byte>(part_bytes);
  for (Launch& launch : launches_) {
    launch.work.drawn = drawn;
    launch.work.part_sums = part_sums;
  }
  if (call.pass() == Pass::forward) return;

  const Sweep& sweep = launches_.back().sweep;
  d_out_ = staging_.input(call.gradients->d_out, types.out);
  dq_ = staging_.output(call.gradients->dq);
  dk_ = staging_.output(call.gradients->dk);
  dv_ = staging_.output(call.gradients->dv);
  row_terms_ = workspace.take<std::byte>(query_tiles() * row_terms_bytes(sweep.tile.queries, true));
  dq_sums_ = take_whole_lines(workspace, query_tiles() * sweep.dq_sum_floats());
  dq_states_ = workspace.take<DqState>(query_tiles());
  term_gradients_ = {call, workload.terms, workspace};
}

i64 Launches::query_tiles() const {
  const Shape& shape = call_.problem.shape();
  return i64{shape.batch} * shape.heads * plan_.tiles.sequences.tile_ids(plan_.tiles.visited);
}

ValueTiles Launches::take_value_tiles(const Sweep& sweep, Arena& workspace) const {
  const mask::Sequences& sequences = plan_.tiles.sequences;
  ValueTiles tiles{.owners = v_.batch, .per_head = sequences.tile_ids(plan_.tiles.visited)};
  if (sequences.cached) {
    tiles = {.owners = call_.problem.layout().sequences(call_.problem.shape()),
             .per_head = ceil_div(sequences.keys, sweep.tile.keys)};
  }
  const i64 bytes = (tiles.count(v_.heads) + 1) * value_tile_bytes(sweep.tile.keys, sweep.value_dim);
  tiles.data = take_whole_lines(workspace, bytes / i64{sizeof(float)});
  return tiles;
}

TensorMaps Launches::tensor_maps(const Sweep& sweep) const {
  const auto map = [&](const Rows& rows, int tokens, int columns) {
    return tensor_map(rows, tokens, columns, plan_.tiles.sequences.packed);
  };
  const auto [queries, keys] = sweep.tile;
  const auto& bias = call_.problem.terms().bias;
  const int key_words = words_of(sweep.head_dim, sweep.types.keys);
  TensorMaps maps{.q = map(q_, queries, key_words)};
  const auto map_keys = [&](const Rows& rows, int columns) {
    return plan_.tiles.sequences.cached ? cache_map(rows, sweep.box_keys, columns)
                                        : std::pair(map(rows, keys, columns), CacheSteps{});
  };
  std::tie(maps.k, maps.k_steps) = map_keys(k_, key_words);
  if (!sweep.multiplies_float8()) std::tie(maps.v, maps.v_steps) = map_keys(v_, sweep.value_dim);
  if (bias && sweep.terms.bias_path == BiasPath::tiles) maps.bias = map(bias_rows(*bias), kWarpgroupRows, keys);
  if (sweep.is_backward()) maps.d_out = map(d_out_, queries, sweep.value_dim);
  return maps;
}

void Launches::enqueue(const Stream& stream) const {
  staging_.copy_inputs(stream);
  if (call_.pass() == Pass::forward) {
    forward(stream);
  } else {
    backward(stream);
  }
  staging_.copy_outputs(stream);
}

template <class Params>
void Launches::run_sweep(const Launch& launch, const Stream& stream, const Module& module, Params params) const {
  const Sweep& sweep = launch.sweep;
  const WorkList& work = launch.work;
  const TensorMaps maps = sweep.is_hopper() && !stream.rehearses() ? tensor_maps(sweep) : TensorMaps{};
  const char* const kernel = sweep.is_backward() ? "attention_backward" : "attention_forward";
  const mask::Leaf* const program = plan_.program.leaves.data();
  params.work = work;
  for (u32& first = params.work.first_owner; first < launch.owners; first += work.owners) {
    if (sweep.is_hopper() || sweep.ordered) module.launch("reset_draws", Grid{1, kWarp}.early(), &work.drawn);
    if (sweep.is_hopper()) {
      const i64 blocks = min<i64>(work.size(), stream.machine().multiprocessors);
      module.launch(kernel, Grid{blocks, sweep.threads(), sweep.shared_bytes()}.early(), &params, program, &maps);
    } else {
      module.launch(kernel, {work.size(), sweep.threads(), sweep.shared_bytes()}, &params, program);
    }
  }
  params.work = work;
  module.launch("join_strips", {i64{work.owners} * work.split_strips() * sweep.shares(), kWarp}, &params);
}

void Launches::run_grouped(const Launch& launch, const Module& module, const ForwardParams& forward) const {
  const GroupWork& work = launch.grouped;
  const GroupParams params{forward, plan_.indices, work.list};
  const mask::Leaf* const program = plan_.program.leaves.data();
  if (work.blocks == 0) return;
  if (!launch.sweep.deals_itself) {
    const int threads = min(round_up(work.list.strips, kWarp), GroupList::kDealingThreads);
    module.launch("deal_strips", Grid{1, threads}.early(), &params, program);
  }
  module.launch("attention_forward", Grid{work.blocks, launch.sweep.threads(), work.shared_bytes}.early(), &params,
                program);
  module.launch("merge_parts", Grid{work.merging_blocks, work.merging_warps * kWarp}.early(), &params);
}

void Launches::forward(const Stream& stream) const {
  auto* const counts = data_or_null<TileCounts>(call_.outputs.tile_counts);
  const ForwardParams params{
      .q = q_,
      .k = k_,
      .v = v_,
      .out = out_,
      .lse = static_cast<float*>(call_.outputs.lse.data),
      .normalizers = data_or_null<Normalizer>(call_.outputs.normalizers),
      .tiles = plan_.tiles,
      .scale = scale_of(call_.problem, launches_.front().sweep.terms.kinds),
      .terms = scores::inputs_of(call_.problem),
      .skip_counts = counts == nullptr ? nullptr : reinterpret_cast<u64*>(&counts->softmax_tested),
      .scales = precision::scales_of(call_.problem),
      .value_tiles = value_tiles_};
  for (const Launch& launch : launches_) {
    const Module module(stream, Variant(launch.sweep, plan_, call_.problem.scale()));
    if (launch.sweep.multiplies_float8()) {
      module.launch("transpose_values", {value_tiles_.count(v_.heads) + 1, kHelperThreads}, &params);
    }
    if (launch.sweep.grouped) {
      run_grouped(launch, module, params);
    } else {
      run_sweep(launch, stream, module, params);
    }
  }
}

void Launches::backward(const Stream& stream) const {
  const BackwardParams params{.q = q_,
                              .k = k_,
                              .v = v_,
                              .out = out_,
                              .d_out = d_out_,
                              .dq = dq_,
                              .dk = dk_,
                              .dv = dv_,
                              .normalizers = data_or_null<Normalizer>(call_.outputs.normalizers),
                              .lse = static_cast<const float*>(call_.outputs.lse.data),
                              .d_lse = data_or_null<float>(call_.gradients->d_lse),
                              .row_terms = row_terms_,
                              .dq_sums = dq_sums_,
                              .dq_states = dq_states_,
                              .tiles = plan_.tiles,
                              .scale = scale_of(call_.problem, launches_.front().sweep.terms.kinds),
                              .terms = scores::inputs_of(call_.problem),
                              .sums = term_gradients_.sums()};
  term_gradients_.clear(stream);
  const Grid block_per_tile{query_tiles(), kHelperThreads};
  for (const Launch& launch : launches_) {
    const Module module(stream, Variant(launch.sweep, plan_, call_.problem.scale()));
    if (&launch == &launches_.front()) module.launch("prepare_rows", block_per_tile, &params);
    run_sweep(launch, stream, module, params);
    if (launch.sweep.sums_dk) module.launch("finish_dq", block_per_tile, &params);
  }
  term_gradients_.finish(stream);
}

}  // namespace tilewise::cuda
