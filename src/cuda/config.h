// The choices of tile shape and of warps: plain functions of the shapes, and of any tuned configuration.
#pragma once

#include <vector>

#include "cuda/workload.h"

namespace tilewise::cuda {

constexpr int kSmallestTile = 32;
constexpr int kReservedBytes = 1024;  // of shared memory, by each block

// One launch of a main loop, which visits all of the plan's tiles.
struct Sweep {
  Family family;
  int head_dim, value_dim;  // D and Dv are padded to these with zeros
  TileShape tile;
  int warps;                // that compute
  int stages = 1;           // slots for the tiles that a strip streams
  int resident_blocks = 1;  // on one multiprocessor, as far as registers go

  Terms terms;
  Types types;

  // Backward only. dQ goes with dK.
  bool sums_dk = false, sums_dv = false;
  bool ordered = false;  // whether strips add to dQ in a fixed order

  int box_keys = 0;  // of Hopper's loads from a cache

  // Forward only; see device/sm80/group/forward.cuh. `tile.queries` then counts rows.
  bool grouped = false;
  bool indexed = false, values_in_keys = false, fixed_splits = false, deals_itself = false;
  mask::Interval served{0, kMaxLength + 1};  // the sequences with this many queries

  bool operator==(const Sweep&) const = default;
  bool is_hopper() const { return family == Family::sm90 && !grouped; }
  bool multiplies_float8() const { return is_hopper() && is_float8(types.q); }
  bool is_backward() const { return sums_dk || sums_dv; }
  int threads() const { return warps * kWarp + (is_hopper() ? kWarpgroup : 0); }

  // The kernels assert that these agree with their types; see device/common/parts.cuh for shares and parts.
  int shared_bytes() const;
  int shares() const;
  int part_bytes() const;
  int dq_sum_floats() const;  // of one tile of queries
};

// The sweeps of a pass. Backward they have the same tile and head dims. Forward, packed sequences with few queries may
// have one of their own, which comes last. The workload's configuration is that of the first one's kernel.
std::vector<Sweep> sweeps_for(const Workload& workload);

// The tiles, warps, stages and blocks that either family of the sm80 loops has for such a pass, at this head dim or a
// wider one.
std::vector<tuning::Config> sm80_choices(const Workload& workload, int head_dim);

// Gives a sweep for one head all of those, unless the configuration has none.
void apply(const tuning::Config& config, Sweep& sweep);

// The tiles of the plan that they share.
TileShape plan_tile(const std::vector<Sweep>& sweeps);

}  // namespace tilewise::cuda
