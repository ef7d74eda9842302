#include "cuda/candidates.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/schedule.h"

namespace tilewise::cuda {
namespace {

using tuning::Config;

constexpr std::array kSplits{1, 2, 4, 8, 16};

struct HopperTile {
  int head_dim, value_dim;
  TileShape tile;
  int stages = 2;
};

// Forward. Under a mask with tensors, those of 192 queries spill a little.
constexpr HopperTile kHopperTiles[] = {{64, 64, {192, 128}},     {64, 64, {128, 128}},     {64, 64, {192, 128}, 3},
                                       {64, 64, {192, 64}, 3},   {64, 64, {128, 64}, 3},                            //
                                       {96, 96, {192, 112}},     {96, 96, {128, 128}},     {96, 96, {128, 64}, 3},  //
                                       {128, 128, {128, 176}},   {128, 128, {128, 128}},   {128, 128, {128, 96}},
                                       {128, 128, {128, 64}, 3},                            //
                                       {192, 128, {128, 128}},   {192, 128, {128, 64}, 3},  //
                                       {192, 192, {128, 112}},   {192, 192, {128, 64}},     //
                                       {256, 256, {128, 80}},    {256, 256, {128, 64}}};

Config config_of(const Sweep& sweep) {
  if (sweep.grouped) return {.tile_keys = sweep.tile.keys};
  return {sweep.tile.queries, sweep.tile.keys, sweep.warps, sweep.stages, sweep.resident_blocks};
}

Config hopper_config(TileShape tile, int stages) {
  return {tile.queries, tile.keys, tile.queries / kWarpRows, stages, 1};
}

// The backward loop is written for one tile at each head dim.
std::vector<Config> hopper_shapes(const Workload& workload, const Sweep& sweep) {
  if (sweep.is_backward()) return {};
  // Any bias fits beside the narrow tile, whichever way it is read.
  if (has_tile_terms(workload.terms.kinds)) return {hopper_config({128, 64}, 2)};
  if (sweep.multiplies_float8()) return {hopper_config({128, 128}, 2), hopper_config({128, 64}, 2)};
  std::vector<Config> shapes;
  for (const auto& [head_dim, value_dim, tile, stages] : kHopperTiles) {
    // Pages and the grouped kernel's tiles must divide the plan's.
    const bool suits_cache = tile.queries == 128 && 128 % tile.keys == 0;
    if (head_dim == sweep.head_dim && value_dim == sweep.value_dim && (suits_cache || !workload.cached)) {
      shapes.push_back(hopper_config(tile, stages));
    }
  }
  return shapes;
}

std::vector<Config> sm80_shapes(const Workload& workload, Sweep sweep) {
  std::vector<Config> shapes;
  for (const Config& shape : sm80_choices(workload, sweep.head_dim)) {
    apply(shape, sweep);
    const bool fits = sweep.shared_bytes() <= shared_bytes_of(workload.family);
    if (fits && std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
  }
  return shapes;
}

// The GPU splits the keys by their lengths, among as many blocks as run at once.
std::vector<Config> grouped_shapes(const Sweep& built_in) {
  std::vector<Config> shapes;
  for (int keys = built_in.tile.keys; keys >= kSmallestTile; keys /= 2) {
    for (const int blocks : {1, 2, 3, 4, 6, 8}) shapes.push_back({.tile_keys = keys, .blocks = blocks});
  }
  return shapes;
}

// Configurations without their splits.
std::vector<Config> shapes_for(const Workload& workload, const Sweep& built_in) {
  if (built_in.grouped) return grouped_shapes(built_in);
  return built_in.is_hopper() ? hopper_shapes(workload, built_in) : sm80_shapes(workload, built_in);
}

}  // namespace

bool admits(const Workload& workload) {
  Config shape = workload.config;
  const int splits = std::exchange(shape.splits, 0);
  Workload untuned = workload;
  untuned.config = {};
  const Sweep built_in = sweeps_for(untuned).front();
  if (splits != 0 && (built_in.grouped || std::ranges::count(kSplits, splits) == 0)) return false;
  return shape == Config{} || std::ranges::count(shapes_for(untuned, built_in), shape) > 0;
}

std::vector<Config> candidates_for(const Workload& workload, Machine machine) {
  const Sweep built_in = sweeps_for(workload).front();
  std::vector<Config> shapes = shapes_for(workload, built_in);
  std::erase(shapes, config_in_effect(workload));
  // There may be no room for that many blocks.
  std::erase_if(shapes, [tuned = workload](const Config& shape) mutable {
    tuned.config = shape;
    return config_in_effect(tuned) != shape;
  });
  std::vector<Config> candidates = shapes;
  if (built_in.grouped) return candidates;

  const bool forward = workload.pass == Pass::forward;
  const int owned = forward ? ceil_div(workload.shape.queries, built_in.tile.queries)
                            : ceil_div(workload.shape.keys, built_in.tile.keys);
  const int most =
      most_tuned_parts(i64{owners_of(workload)} * owned, machine.multiprocessors * built_in.resident_blocks);
  shapes.insert(shapes.begin(), Config{});
  for (Config shape : shapes) {
    for (const int splits : kSplits) {
      shape.splits = splits;
      if (most > 1 && splits <= most) candidates.push_back(shape);
    }
  }
  return candidates;
}

Config config_in_effect(const Workload& workload) {
  const Sweep sweep = sweeps_for(workload).front();
  Config config = config_of(sweep);
  if (sweep.grouped) config.blocks = blocks_in_flight(workload, sweep);
  config.splits = workload.config.splits;
  return config;
}

}  // namespace tilewise::cuda
