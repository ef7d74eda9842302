// Tiles in shared memory, and the matrix products that one warp computes from them.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/shared.cuh"

namespace tilewise::cuda {

constexpr u32 kVectorBytes = sizeof(uint4);

// Registers hold only so much of O. Beyond that several warps have the same rows, and each a share of the values.
constexpr int kValueShares = value_shares_of(kValueDim);
constexpr int kOwnValues = kValueDim / kValueShares;

// A warp's share of the strip's own queries or keys. Backward, two warps have the same keys.
constexpr int kOwnRows = (Variant::kBackward ? 2 * kKeys : kValueShares * kQueries) / kComputingWarps;
constexpr int kFragments = kOwnRows / kWarpRows;

template <class F>
TILEWISE_INLINE void for_each_fragment(F f) {
  TILEWISE_UNROLL
  for (int i = 0; i < kFragments; ++i) f(i);
}

// The compiler keeps whatever follows from threadIdx through the main loop, in registers that the loop lacks. What
// follows from this, it computes on the spot.
TILEWISE_INLINE u32 thread_anew() {
  u32 thread = threadIdx.x;
  pin_register(thread);
  return thread;
}

// Part of a tile as one side of a product, which sums over its Depth columns or, if Transposed, rows. A part that
// starts inside a panel must start at a multiple of its width, and that must be a power of two.
template <int Depth, bool Transposed, u32 PanelBytes>
struct Operand {
  u32 corner;  // the address of its first element, were the tile not swizzled

  // 16 x 16 elements, as mma wants them: one left operand, or two right ones.
  template <bool IsLeft>
  TILEWISE_INLINE void load(u32* to, int first, int depth) const {
    const int lane = lane_index();
    const int own_row = IsLeft != Transposed ? lane % 16 : lane / 16 * 8 + lane % 8;
    const int own_vector = IsLeft != Transposed ? lane / 16 : lane / 8 % 2;
    const u32 own = (corner + own_row * kPanelRowBytes) ^ (own_vector ^ lane % 8) * kVectorBytes;
    // The rest is constant, so four registers serve all of a tile's loads.
    const int row = Transposed ? depth : first;
    const int column = Transposed ? first : depth;
    load_matrices<Transposed>(
        to, (own ^ column % kPanelColumns * 2) + column / kPanelColumns * PanelBytes + row * kPanelRowBytes);
  }
};

// 16-bit elements in panels of 64 columns. Vector v of row r lies at v ^ (r % 8), which spreads a column over all
// banks.
template <int Height, int Width>
class alignas(kPanelRowBytes) Tile {
  static constexpr int kPanels = ceil_div(Width, kPanelColumns);
  static constexpr int kVectors = kPanelColumns / kVectorColumns;
  static constexpr u32 kPanelBytes = Height * kPanelRowBytes;

 public:
  // All of a block's threads start filling it. Rows past the span's end, and columns that `from` lacks, become zero.
  TILEWISE_INLINE void load(const Rows& from, RowSpan at) {
    const u32 thread = thread_anew();
    const int own_row = thread / kVectors;
    const u16* source = from.row(at.batch, at.first + own_row, at.head) + own_column(thread);
    const int rows_left = at.end - at.first - own_row;
    TILEWISE_UNROLL
    for (int row = 0; row < Height; row += kRowsAtOnce, source += kRowsAtOnce * from.token_stride) {
      start_row(thread, row, source, row < rows_left, from.columns);
    }
  }

  // The same for rows from anywhere: row first + more, where `first` is a constant, starts offset_of(first, more)
  // elements into `from`, or is zero if that is negative.
  template <class OffsetOf>
  TILEWISE_INLINE void gather(const Rows& from, OffsetOf offset_of) {
    const u32 thread = thread_anew();
    TILEWISE_UNROLL
    for (int row = 0; row < Height; row += kRowsAtOnce) {
      const i64 offset = offset_of(row, thread / kVectors);
      start_row(thread, row, from.data + own_column(thread) + offset, offset >= 0, from.columns);
    }
  }

  // Writes a warp's rows.
  TILEWISE_INLINE void store(const PackedFragment<Width>& rows, int first_row) {
    const u32 lane = thread_anew() % kWarp;
    const u32 own = shared_address(&vectors_[0][first_row + lane / 4][lane / 4]) + lane % 4 * sizeof(u32);
    TILEWISE_UNROLL
    for (int i = 0; i < rows.kSize; ++i) {
      const u32 offset = i / 2 / kVectors * kPanelBytes + i % 2 * 8 * kPanelRowBytes;
      store_shared((own ^ i / 2 % kVectors * kVectorBytes) + offset, rows.value[i]);
    }
  }

  // Reads them back.
  TILEWISE_INLINE PackedFragment<Width> fragment(int first_row) const {
    PackedFragment<Width> packed;
    TILEWISE_UNROLL
    for (int column = 0; column < Width; column += kProductDepth) {
      rows(first_row).template load<true>(packed.value + column / 4, 0, column);
    }
    return packed;
  }

  // The memory of a warp's rows, while they hold nothing.
  template <class T>
  TILEWISE_INLINE T& borrow(int first_row) {
    static_assert(sizeof(T) <= kOwnRows * kPanelRowBytes);
    return *reinterpret_cast<T*>(vectors_[0][first_row]);
  }

  // For a product that pairs up rows, as Q K^T does.
  TILEWISE_INLINE Operand<Width, false, kPanelBytes> rows(int first = 0) const {
    return {shared_address(vectors_[0][first])};
  }

  // For a product that pairs up columns, as P V does with V's.
  TILEWISE_INLINE Operand<Height, true, kPanelBytes> columns(int first = 0) const {
    return {shared_address(&vectors_[first / kPanelColumns][0][first % kPanelColumns / kVectorColumns])};
  }

 private:
  static constexpr int kRowsAtOnce = kComputingThreads / kVectors;
  // Few rows take one tile. More may take several, which share their keys through L2.
  static constexpr bool kStreams = Variant::kGrouped && kQueries < 64;

  TILEWISE_INLINE static int own_column(u32 thread) { return thread % kVectors * kVectorColumns; }

  // Copies a thread's vector of each panel, in its own row among those from `first` on.
  TILEWISE_INLINE void start_row(u32 thread, int first, const u16* source, bool exists, int columns) {
    static_assert(Height % kRowsAtOnce == 0);
    const int own_row = thread / kVectors;
    const u32 to = shared_address(&vectors_[0][own_row][thread % kVectors ^ own_row % 8]) ^ first % 8 * kVectorBytes;
    TILEWISE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      (kStreams ? start_streaming_copy : start_copy)(to + panel * kPanelBytes + first * kPanelRowBytes,
                                                     source + panel * kPanelColumns,
                                                     exists && own_column(thread) + panel * kPanelColumns < columns);
    }
  }

  uint4 vectors_[kPanels][Height][kVectors];
};

// Until the loads of all threads have landed. Warps may come to this at different places in the code.
TILEWISE_INLINE void await_copies() {
  finish_copies();
  NamedBarrier{0, kComputingThreads}.sync();
}

template <int Depth, bool Transposed, u32 PanelBytes>
TILEWISE_INLINE void fetch_left(u32* to, Operand<Depth, Transposed, PanelBytes> a, int fragment, int depth) {
  a.template load<true>(to, fragment * kWarpRows, depth);
}

template <int Depth, int Fragments>
TILEWISE_INLINE void fetch_left(u32* to, const PackedFragment<Depth> (&a)[Fragments], int fragment, int depth) {
  TILEWISE_UNROLL
  for (int i = 0; i < 4; ++i) to[i] = a[fragment].value[depth / 4 + i];
}

// sums += a b, for a warp's fragments, one below the other. `a` is an operand or packed fragments. Shared memory limits
// these products, and each load of b serves all the fragments.
template <class Sum, int Fragments, class Left, int Depth, bool Transposed, u32 PanelBytes>
TILEWISE_INLINE void add_product(Sum (&sums)[Fragments], const Left& a, Operand<Depth, Transposed, PanelBytes> b) {
  TILEWISE_UNROLL
  for (int depth = 0; depth < Depth; depth += kProductDepth) {
    u32 left[Fragments][4];
    TILEWISE_UNROLL
    for (int i = 0; i < Fragments; ++i) fetch_left(left[i], a, i, depth);
    TILEWISE_UNROLL
    for (int column = 0; column < 2 * Sum::kSize; column += 16) {
      u32 right[4];
      b.template load<false>(right, column, depth);
      TILEWISE_UNROLL
      for (int i = 0; i < Fragments; ++i) {
        mma<Element>(&sums[i].at(0, column), left[i], right);
        mma<Element>(&sums[i].at(0, column + 8), left[i], right + 2);
      }
    }
  }
}

}  // namespace tilewise::cuda
