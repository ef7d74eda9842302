#pragma once

#include <atomic>

#include "backend.h"
#include "cpu/tiles.h"

namespace tilewise::cpu {

// The gradient of a bias that has both queries and keys, in fp32. Strips of the same keys share it if the bias has one
// batch entry or one head. They take turns at each tile, in the order in which they start, so that the rounding depends
// neither on timing nor on the number of threads.
class BiasSum {
 public:
  BiasSum(const Tensor& gradient, const Shape& shape, const mask::Plan& plan, Arena& workspace);

  // How many consecutive heads of a group add to the same elements.
  int heads_together() const { return gradient_.shape[1] == shape_.heads ? 1 : shape_.group(); }

  // Must come before any strip starts.
  void reset(int threads) const;

  // Adds the term of heads_together() heads from slice.head on. A strip's calls must rise by head, then fall by tile.
  void add(mask::Slice slice, int strip, int tile, const Matrix& term) const;

  // Must be called for every id, whether or not its strip exists.
  void finish_strip(int batch, int kv_head, int id) const;

  void store(const Kernels& kernels, int threads) const;

 private:
  // The steps of a strip, in rising order, are its sets of heads and their tiles.
  template <class Act>
  void take_turn(int batch, int kv_head, int id, i64 step, Act act) const;

  Tensor gradient_;
  Shape shape_;
  const mask::Plan& plan_;
  float* sums_;  // like the gradient, or that itself

  // [B, Hkv, strip ids]: the last step that a strip, and each that shares with it and starts earlier, is through with.
  std::atomic<i64>* steps_done_;
};

}  // namespace tilewise::cpu
