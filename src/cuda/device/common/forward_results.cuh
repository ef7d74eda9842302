// What a forward strip sums, and how that becomes O and lse.
#pragma once

#include "cuda/device/common/parts.cuh"
#include "cuda/device/common/row_end.cuh"

namespace tilewise::cuda {

struct OutputSums {
  Softmax softmax;
  Fragment<kValueDim> out;

  TILEWISE_INLINE void add(const ForwardParams& params, const WarpImage<OutputSums>& part) {
    OutputSums more = part.load();
    float factor[2], more_factor[2];
    softmax.absorb(more.softmax, params.scale, factor, more_factor);
    out.for_each(
        [&](float& x, int half, int column) { x = x * factor[half] + more.out.at(half, column) * more_factor[half]; });
  }

  template <class Store>
  TILEWISE_INLINE void end(const ForwardParams& params, int /*share*/, RowSpan rows, Store store) {
    end_rows(params, softmax, out, each_row_of(rows), 0, [&](const auto& packed) { store(packed, params.out, rows); });
  }
};

extern "C" __global__ __launch_bounds__(kWarp, 1) void join_strips(const __grid_constant__ ForwardParams params) {
  join_parts<OutputSums>(params);
}

}  // namespace tilewise::cuda
