// The kernels' arguments. The host compiler and NVRTC both read this, so they agree on every layout.
#pragma once

#include "cuda/device/group_list.h"
#include "cuda/device/term_params.h"
#include "cuda/device/work_list.h"
#include "mask/tile_map.h"
#include "precision/scales.h"

namespace tilewise::cuda {

constexpr int kWarp = 32;
constexpr int kWarpgroup = 128;
constexpr int kWarpRows = 16;       // of one mma
constexpr int kWarpgroupRows = 64;  // of one wgmma
constexpr int kProductDepth = 16;   // summed by either
constexpr int kPanelColumns = 64;   // 128 bytes: all banks of shared memory, and the widest box that TMA swizzles
constexpr int kPanelRowBytes = 2 * kPanelColumns;
constexpr int kVectorColumns = 8;    // 16 bytes
constexpr int kHelperThreads = 256;  // in a block that plans, copies, or prepares or finishes rows

// Hopper's tiles have narrower panels where those fit the head dim.
constexpr int tma_panel_columns(int head_dim) {
  return head_dim % kPanelColumns == 0 ? kPanelColumns : kPanelColumns / 2;
}

// Tiles and rows are measured in words of 16 bits. A word holds two float8 values, or half a float32.
constexpr int words_of(int columns, FloatType type) { return columns * bytes_of(type) / 2; }

// What a kernel reads and writes.
struct Types {
  FloatType q = FloatType::bfloat16, keys = q, out = q;  // `keys` is for k and v
  FloatType element = q;                                 // of 16-bit products, of a 16-bit bias and of gradients
  bool has_scales = false;

  bool operator==(const Types&) const = default;
};

constexpr int value_shares_of(int value_dim) { return ceil_div(value_dim, 256); }

constexpr int kPackedSpan = 1 << 30;  // see `tensor_map`

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// How far a page and a token move the end of a run of keys, along that axis of a cache's tensor map.
struct CacheSteps {
  int page, token;
};

// The inputs as Hopper's main loops load them.
struct TensorMaps {
  TensorMap q, k, v;
  TensorMap bias;   // for BiasPath::tiles
  TensorMap d_out;  // backward only
  CacheSteps k_steps, v_steps;
};

// A [batch, tokens, heads, columns] tensor in any layout, as only `copy_rows` takes it.
struct Strided {
  static constexpr int kRun = 8;  // the columns that a thread copies at once

  void* data;
  FloatType type;
  bool has_vectors;  // whether rows are whole, aligned runs
  i64 batch_stride, token_stride, head_stride, column_stride;
  int batch, tokens, heads, columns;

  TILEWISE_INLINE i64 rows() const { return i64{batch} * tokens * heads; }
};

// The same in words, for the other kernels. Each row is a whole number of aligned, consecutive vectors.
struct Rows {
  u16* data;
  i64 batch_stride, token_stride, head_stride;
  int batch, tokens, heads, columns;

  TILEWISE_INLINE i64 offset(int batch_index, int token, int head) const {
    return batch_index * batch_stride + token * token_stride + head * head_stride;
  }
  TILEWISE_INLINE u16* row(int batch_index, int token, int head) const {
    return data + offset(batch_index, token, head);
  }
};

// One plan's tiles, or those of the two passes that share a program. Their strips are numbered together.
struct TileMaps {
  mask::TileMap of_pass[2];  // a single plan stands twice
  int count;

  TILEWISE_INLINE i64 stored_strips() const {
    return of_pass[0].stored_strips() + (count == 2 ? of_pass[1].stored_strips() : 0);
  }

  // The map that has the strip, whose index becomes the one in that map.
  TILEWISE_INLINE const mask::TileMap& with_strip(i64& index) const {
    if (index < of_pass[0].stored_strips()) return of_pass[0];
    index -= of_pass[0].stored_strips();
    return of_pass[1];
  }
};

struct Scale {
  float value;
  float unit;      // what turns a score into a logit: |value|, or 1 if terms have changed the scores
  float log2;      // unit * log2(e), but never 0, which would turn a hidden score's -inf into NaN
  float doubling;  // 1 / log2: the gain in score that doubles a weight
};

// As Outputs::normalizers.
struct Normalizer {
  float pivot, remainder;
};

// V for Hopper's float8 products; see sm90/transposed_values.cuh. After these tiles comes one of zeros.
struct ValueTiles {
  void* data;
  int owners;  // batch entries or, in a cache, sequences
  int per_head;

  TILEWISE_INLINE i64 count(int heads) const { return i64{owners} * heads * per_head; }
};

constexpr int value_tile_bytes(int keys, int value_dim) { return round_up(keys, kPanelColumns) * value_dim; }

struct ForwardParams {
  Rows q, k, v, out;
  float* lse;
  Normalizer* normalizers;  // may be null
  mask::TileMap tiles;
  WorkList work;
  Scale scale;
  scores::Inputs terms;
  u64* skip_counts;  // TileCounts' two for softmax; may be null
  precision::Scales scales;
  ValueTiles value_tiles;
};

// `list` takes the place of `work`.
struct GroupParams : ForwardParams {
  mask::Indices indices;
  GroupList list;
};

// What the backward pass needs of one tile of queries: weight = 2^((score - pivot) * scale.log2 - offset).
template <int Queries>
struct alignas(16) RowTerms {
  float offset[Queries];
  float delta[Queries];  // the sum of dO * O, less the gradient of lse
  int has_pivots;        // most tiles have only zeros for those, and never read them
};

template <int Queries>
struct RowTermsAndPivots {
  RowTerms<Queries> terms;
  float pivot[Queries];
};

constexpr int row_terms_bytes(int queries, bool with_pivots) {
  return (with_pivots ? 3 : 2) * queries * static_cast<int>(sizeof(float)) + 16;
}

constexpr int kStatesPerTile = 8;

// Whose turn it is to add to a tile of dQ; 0 until a strip has. Where TMA adds, the first word serves the whole tile.
struct DqState {
  u32 of_warp[kStatesPerTile];
};

struct BackwardParams {
  Rows q, k, v, out, d_out, dq, dk, dv;
  const Normalizer* normalizers;
  const float* lse;
  const float* d_lse;  // may be null
  void* row_terms;     // [batch, heads, query tile ids] of RowTermsAndPivots
  float* dq_sums;      // [batch, heads, query tile ids] of QueryGradientTile
  DqState* dq_states;  // [batch, heads, query tile ids]
  mask::TileMap tiles;
  WorkList work;
  Scale scale;
  scores::Inputs terms;
  TermSums sums;
};

}  // namespace tilewise::cuda
