// What a backward strip sums, and how that becomes dK and dV.
#pragma once

#include "cuda/device/common/parts.cuh"

namespace tilewise::cuda {

static_assert(kDim == kValueDim || Variant::kSumsDk != Variant::kSumsDv);

// Those of dK come first.
TILEWISE_INLINE int share_of(bool is_dk, int first_row) {
  return (Variant::kSumsDk && !is_dk ? kSharesPerResult : 0) + first_row / kWarpRows;
}

// One share, of dK or of dV.
struct GradientSums : Fragment<Variant::kSumsDk ? kDim : kValueDim> {
  TILEWISE_INLINE void add(const BackwardParams& /*params*/, const WarpImage<GradientSums>& part) {
    GradientSums more = part.load();
    for_each([&](float& x, int half, int column) { x += more.at(half, column); });
  }

  template <class Store>
  TILEWISE_INLINE void end(const BackwardParams& params, int share, RowSpan rows, Store store) {
    const bool is_dk = Variant::kSumsDk && share < kSharesPerResult;
    if (is_dk) scale_rows({params.scale.value, params.scale.value});
    if (kTerms.dropout && !is_dk) scale_rows({params.terms.kept_factor, params.terms.kept_factor});
    store(pack<Element>(*this), is_dk ? params.dk : params.dv, rows);
  }
};

extern "C" __global__ __launch_bounds__(kWarp, 1) void join_strips(const __grid_constant__ BackwardParams params) {
  join_parts<GradientSums>(params);
}

}  // namespace tilewise::cuda
