// How a computing warp stores its rows of a result.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/ptx/shared.cuh"

namespace tilewise::cuda {

// Where shared memory has room behind the block's `Shared`, rows pass through it, eight at a time. That takes fewer
// instructions than trading pairs between lanes, and writes whole lines.
template <class Shared>
class RowStore {
  static constexpr int kRows = 8, kRowVectors = kPanelColumns / kVectorColumns;
  using Stage = uint4[kRows][kRowVectors];  // vector v of row r lies at v ^ r

  // The float8 loop has no register to spare for it.
  static constexpr bool kIsStaged =
      sizeof(Shared) + kComputingWarps * sizeof(Stage) <= Variant::kSharedBytes && !is_float8(kKeyType);

 public:
  TILEWISE_INLINE RowStore(Shared& shared, int warp) : stage_(reinterpret_cast<Stage*>(&shared + 1) + warp) {
    pin_register(lane_);  // or the addresses would be computed ahead, and take registers from the main loop
  }

  template <int Columns>
  TILEWISE_INLINE void operator()(const PackedFragment<Columns>& rows, const Rows& to, RowSpan at) const {
    if constexpr (!kIsStaged) {
      DirectStore{}(rows, to, at);
    } else {
      TILEWISE_UNROLL
      for (int half = 0; half < 2; ++half) {
        TILEWISE_UNROLL
        for (int column = 0; column < Columns; column += kPanelColumns) {
          __syncwarp();
          fill(rows, half, column);
          __syncwarp();
          drain(to, at, half * kRows, column);
        }
      }
    }
  }

 private:
  template <int Columns>
  TILEWISE_INLINE void fill(const PackedFragment<Columns>& rows, int half, int first_column) const {
    const int row = lane_ % kRows;
    TILEWISE_UNROLL
    for (int vector = 0; vector < min(kRowVectors, (Columns - first_column) / kVectorColumns); vector += 4) {
      const u32* const pairs = rows.value + first_column / 4 + 2 * vector + half;
      const u32 matrices[4] = {pairs[0], pairs[2], pairs[4], pairs[6]};
      store_matrices(shared_address(&(*stage_)[row][(vector + lane_ / kRows) ^ row]), matrices);
    }
  }

  TILEWISE_INLINE void drain(const Rows& to, RowSpan at, int first_row, int first_column) const {
    const int vector = lane_ % kRowVectors;
    const int column = first_column + vector * kVectorColumns;
    TILEWISE_UNROLL
    for (int first = 0; first < kRows; first += kWarp / kRowVectors) {
      const int row = first + lane_ / kRowVectors;
      const int token = at.first + first_row + row;
      const uint4 values = (*stage_)[row][vector ^ row];
      if (token >= at.end || column >= to.columns) continue;
      *reinterpret_cast<uint4*>(to.row(at.batch, token, at.head) + column) = values;
    }
  }

  Stage* stage_;
  u32 lane_ = lane_index();
};

}  // namespace tilewise::cuda
