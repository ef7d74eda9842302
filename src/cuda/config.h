// The built-in choices of tile shape and of warps. Plain functions of the shapes.
#pragma once

#include <vector>

#include "cuda/device/params.h"
#include "cuda/family.h"
#include "mask/plan.h"

namespace tilewise::cuda {

constexpr int kMaxHeadDim = 256;
constexpr int kLatentHeadDim = 576, kLatentValueDim = 512;  // MLA's; forward only
constexpr int kSmallestTile = 32;
constexpr int kReservedBytes = 1024;  // of shared memory, by each block

// A pass's score terms, and how it gets at a bias with a value for each element.
struct Terms {
  static Terms of(const Problem& problem, const Gradients* gradients);
  bool operator==(const Terms&) const = default;

  scores::Kinds kinds;
  bool wide_bias = false;                   // float32
  BiasPath bias_path = BiasPath::elements;  // the best that its layout allows; in a Sweep, the one taken
  bool bias_spans_batch = false, bias_spans_kv_heads = false;  // whether several of those share one entry
  bool stores_bias_gradient = false;  // each 16-bit element has a single term, and needs no fp32 sum
};

// What the choices depend on.
struct Workload {
  static Workload of(const Problem& problem, Pass pass, Family family, const Gradients* gradients = nullptr);

  Shape shape;
  Pass pass;
  Family family = Family::sm90;
  bool deterministic = false;
  int band_width = 0;  // how many keys a query may see, if the mask is one band; else 0
  bool packed = false;
  Terms terms;

  int sequences = 0;  // packed ones
  bool cached = false;
  int page_size = 0;                                // 0 without a page table
  bool indexed = false, indices_per_query = false;  // forward only
  bool values_in_keys = false;                      // whether v is the first columns of k
  bool has_sparse_cache = false;                    // whether its sequences could span far more keys than it holds
  Types types;                                      // of the caller's tensors

  bool is_latent() const { return max(shape.head_dim, shape.value_dim) > kMaxHeadDim; }
};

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
// have one of their own, which comes last.
std::vector<Sweep> sweeps_for(const Workload& workload);

// The tiles of the plan that they share.
TileShape plan_tile(const std::vector<Sweep>& sweeps);

}  // namespace tilewise::cuda
