#pragma once

#include <atomic>

#include "cpu/tiles.h"
#include "mask/plan.h"

namespace tilewise::cpu {

// dq in fp32. Many strips of keys add to each tile of it, and take turns in rising order, so that the rounding depends
// neither on timing nor on the number of threads. A head's strips must also start in rising order: then the earliest
// unfinished one never waits.
class DqSum {
 public:
  // Columns after the head dim carry other sums for each query.
  DqSum(const Shape& shape, int columns, const mask::Plan& plan, Arena& workspace);

  Matrix rows(mask::Slice slice, int tile) const;
  const float* row(i64 index) const { return sums_ + index * stride_; }

  // Both must come before any strip starts.
  void reset_strips() const;
  void reset(mask::Slice slice, int tile) const;

  // Every strip of the slice before this one has finished. Without that bound, the first visitor of each tile would
  // ask all earlier strips whether they visit it, which takes quadratic time under a window.
  int first_unfinished(mask::Slice slice, int kv_head) const;
  // Must be called for every id, whether or not its strip exists.
  void finish_strip(int batch, int kv_head, int id) const;

  // Waits for those of the `earlier` strips that visit the tile, and adds the term of strip `earlier.end`.
  void add(const Kernels& kernels, mask::Slice slice, Interval earlier, int tile, const Matrix& term) const;

 private:
  std::atomic<int>& strips_done(mask::Slice slice, int tile) const;
  i64 kv_index(int batch, int kv_head) const { return i64{batch} * shape_.kv_heads + kv_head; }

  Shape shape_;
  const mask::Plan& plan_;
  int tile_ids_, columns_, stride_;
  float* sums_;                       // [B, H, Sq, stride]
  std::atomic<int>* strips_done_;     // [B, H, tile ids]: one more than the last strip that added
  std::atomic<bool>* finished_;       // [B, Hkv, strip ids]
  std::atomic<int>* finished_below_;  // [B, Hkv]: where the search through `finished_` may start
};

}  // namespace tilewise::cpu
