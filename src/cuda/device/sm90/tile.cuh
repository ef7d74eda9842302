// Tiles in shared memory, and the matrix products that read them.
#pragma once

#include "cuda/device/ptx/tma.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/sm90/ring.cuh"
#include "cuda/device/steps/fragment.cuh"

namespace tilewise::cuda {

// Part of a tile as one side of a product, which sums over its Depth columns or, if Transposed, rows.
template <int Depth, bool Transposed, class Tile>
struct Operand {
  u32 address;

  // The wgmma descriptor of the 16 columns or rows from `depth` on.
  TILEWISE_INLINE u64 descriptor(int depth) const {
    constexpr u32 kRowBytes = 2 * Tile::kPanelWidth;
    constexpr u32 kToNextPanel = (Transposed ? Tile::kPanelBytes : 16) >> 4 << 16;
    constexpr u64 kToNextEightRows = u64{8 * kRowBytes >> 4} << 32;
    constexpr u64 kSwizzle = u64{kRowBytes == 128 ? 1 : 2} << 62;
    const u32 offset =
        Transposed ? depth * kRowBytes : depth / Tile::kPanelWidth * Tile::kPanelBytes + depth % Tile::kPanelWidth * 2;
    return kSwizzle | kToNextEightRows | ((address >> 4) + (kToNextPanel + (offset >> 4)));
  }
};

// 16-bit words in panels of 64 columns, or 32. With 64, vector v of row r lies at v ^ (r % 8), which spreads a
// column over all banks.
template <int Height, int Width>
class alignas(1024) Tile {
 public:
  static constexpr int kPanelWidth = tma_panel_columns(Width);
  static constexpr int kPanels = ceil_div(Width, kPanelWidth);
  static constexpr u32 kPanelBytes = Height * kPanelWidth * 2;

  TILEWISE_INLINE void load(const TensorMap& map, tma::Position at, Barrier& landed, int first_column = 0) {
    load_rows(0, map, at, landed, first_column);
  }

  // As many as the map's boxes have.
  TILEWISE_INLINE void load_rows(int first, const TensorMap& map, tma::Position at, Barrier& landed,
                                 int first_column = 0) {
    TILEWISE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      tma::load_box(vectors_[panel][first], map, at, first_column + panel * kPanelWidth, landed);
    }
  }

  TILEWISE_INLINE static void prefetch(const TensorMap& map, tma::Position at) {
    TILEWISE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) tma::prefetch_box(map, at, panel * kPanelWidth);
  }

  // The vector that starts at a word of a row.
  TILEWISE_INLINE uint4& vector(int row, int word) {
    const int swizzle = kPanelWidth == kPanelColumns ? row % 8 : row / 2 % 4;
    return vectors_[word / kPanelWidth][row][word % kPanelWidth / kVectorColumns ^ swizzle];
  }

  // Writes a warp's rows.
  TILEWISE_INLINE void store(const PackedFragment<Width>& rows, int first_row) {
    static_assert(kPanelWidth == kPanelColumns);
    const int lane = lane_index();
    const u32 first = shared_address(&vectors_[0][first_row + lane % 16][lane / 16 ^ lane % 8]);
    TILEWISE_UNROLL
    for (int i = 0; i < Width / 16; ++i) {
      store_matrices((first ^ i % 4 * 2 * sizeof(uint4)) + i / 4 * kPanelBytes, rows.value + 4 * i);
    }
  }

  // Reads a warp's 16 rows or, if Transposed, its 16 columns as rows.
  template <bool Transposed>
  TILEWISE_INLINE auto fragment(int first) const {
    static_assert(kPanelWidth == kPanelColumns);
    const int lane = lane_index();
    PackedFragment<Transposed ? Height : Width> packed;
    TILEWISE_UNROLL
    for (int i = 0; i < packed.kSize / 4; ++i) {
      const u32 row = Transposed ? 16 * i + lane / 16 * 8 + lane % 8 : first + lane % 16;
      const u32 vector = Transposed ? first / kVectorColumns + lane / 8 % 2 : 2 * i + lane / 16;
      load_matrices<Transposed>(packed.value + 4 * i,
                                shared_address(&vectors_[vector / 8][row][vector % 8 ^ lane % 8]));
    }
    return packed;
  }

  // For a product that pairs up rows, as Q K^T does.
  TILEWISE_INLINE Operand<Width, false, Tile> rows(int first = 0) const { return {shared_address(vectors_[0][first])}; }

  // For a product that pairs up columns, as P V does with V's. One that starts inside a panel must end there.
  TILEWISE_INLINE Operand<Height, true, Tile> columns(int first = 0) const {
    return {shared_address(&vectors_[first / kPanelWidth][0][first % kPanelWidth / kVectorColumns])};
  }

 private:
  uint4 vectors_[kPanels][Height][kPanelWidth / kVectorColumns];
};

// Waits for a turn's slot, and starts loading it.
template <int Height, int Width, int Stages>
TILEWISE_INLINE void load_turn(Ring<Tile<Height, Width>, Stages>& tiles, Turns<Stages>& turns, u32 turn,
                               const TensorMap& map, tma::Position at, int first_column = 0) {
  tiles[turn].load(map, at, turns.expect(turn, sizeof(Tile<Height, Width>)), first_column);
}

template <class... Fragments>
TILEWISE_INLINE void pin(Fragments&... fragments) {
  const auto pin_one = [](auto& fragment) {
    TILEWISE_UNROLL
    for (int i = 0; i < fragment.kSize; ++i) pin_register(fragment.value[i]);
  };
  (pin_one(fragments), ...);
}

// Starts result = a b for a warpgroup's 64 rows. Atomic additions overlap a product better if they come before its
// last instruction, so between(share, shares) is called after each. ptxas has the last word on their places.
template <class Element, int Columns, int Depth, bool TransposeA, class TileA, bool TransposeB, class TileB,
          class Between>
TILEWISE_INLINE void start_product(Fragment<Columns>& result, Operand<Depth, TransposeA, TileA> a,
                                   Operand<Depth, TransposeB, TileB> b, Between between, bool adds = false) {
  wgmma::begin();
  TILEWISE_UNROLL
  for (int depth = 0; depth < Depth; depth += kProductDepth) {
    wgmma::mma<Element, TransposeA, TransposeB>(result.value, a.descriptor(depth), b.descriptor(depth),
                                                adds || depth > 0);
    if (depth + kProductDepth == Depth) wgmma::commit();
    between(depth / kProductDepth, Depth / kProductDepth);
  }
}

template <class Element, int Columns, class A, class B>
TILEWISE_INLINE void start_product(Fragment<Columns>& result, A a, B b) {
  start_product<Element>(result, a, b, [](int, int) {});
}

// Starts sum += a b or, unless it `adds`, sum = a b.
template <class Element, int Columns, int Depth, bool TransposeB, class TileB>
TILEWISE_INLINE void start_adding_product(Fragment<Columns>& sum, PackedFragment<Depth>& a,
                                          Operand<Depth, TransposeB, TileB> b, bool adds = true) {
  pin(sum, a);
  wgmma::begin();
  TILEWISE_UNROLL
  for (int depth = 0; depth < Depth; depth += kProductDepth) {
    wgmma::mma<Element, TransposeB>(sum.value, a.value + depth / 4, b.descriptor(depth), adds || depth > 0);
  }
  wgmma::commit();
}

// Waits for all but the `Pending` latest products. `fragments` are those that the finished ones read or wrote.
template <int Pending, class... Fragments>
TILEWISE_INLINE void finish_products(Fragments&... fragments) {
  wgmma::wait<Pending>();
  pin(fragments...);
}

}  // namespace tilewise::cuda
