// Kernels want rows of aligned 16-byte vectors. A tensor in any other layout, or of another type than the kernel reads,
// goes through a copy in the workspace.
#pragma once

#include <optional>
#include <vector>

#include "core/arena.h"
#include "cuda/device/params.h"

namespace tilewise::cuda {

class Stream;

class Staging {
 public:
  explicit Staging(Arena& workspace) : workspace_(workspace) {}

  // The tensor itself if kernels can use it, else its stand-in.
  Rows input(const Tensor& tensor, FloatType type) { return stage(tensor, type, inputs_); }
  Rows output(const Tensor& tensor);

  void copy_inputs(const Stream& stream) const;
  void copy_outputs(const Stream& stream) const;

 private:
  struct Staged {
    Strided original, stand_in;
  };

  Rows stage(const Tensor& tensor, FloatType type, std::vector<Staged>& list);

  Arena& workspace_;
  std::vector<Staged> inputs_, outputs_;
};

// A warp's atomic additions, or a bulk copy, then touch as few lines of the cache as they can.
float* take_whole_lines(Arena& workspace, i64 floats);

// A bias that can take BiasPath::tiles, with queries as tokens and keys as columns.
Rows bias_rows(Tensor bias);

// For those, and for rows that Staging returned: TMA boxes of one panel of a tile, swizzled as Tile expects.
TensorMap tensor_map(const Rows& rows, int tile_tokens, int tile_columns, bool packed);

// The same for k or v in a cache, which needs steps. A huge one with odd strides may have none.
std::optional<CacheSteps> cache_steps(const Tensor& tensor);
std::pair<TensorMap, CacheSteps> cache_map(const Rows& rows, int box_keys, int tile_columns);

}  // namespace tilewise::cuda
