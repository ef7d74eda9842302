// The forward loop's two slots in shared memory, and when each load into them starts.
#pragma once

#include "cuda/device/sm80/tile.cuh"

namespace tilewise::cuda {

using KeyTile = Tile<kKeys, kDimWords>;
using ValueTile = Tile<kKeys, words_of(kValueDim, kKeyType)>;

template <bool ValuesInKeys>
class Slots;

// V arrives under Q K^T, and the next K under softmax and P V.
template <>
class Slots<false> {
  // Few queries wait for memory and not for products, so a threshold pays only if V waits for its verdict.
  static constexpr bool kAwaitsVerdict = Variant::kGrouped && kTerms.skips;

 public:
  template <class Strip>
  TILEWISE_INLINE void start(Strip& strip) {
    strip.load_keys(k_, 0);
  }

  template <class Strip>
  TILEWISE_INLINE void await_keys(Strip& strip, u32 turn) {
    await_copies();
    if constexpr (!kAwaitsVerdict) strip.load_values(v_, turn);
  }

  template <class Strip>
  TILEWISE_INLINE void release_keys(Strip& strip, u32 turn) {
    await_copies();
    strip.load_keys(k_, turn + 1);
  }

  template <class Strip>
  TILEWISE_INLINE void await_values(Strip& strip, u32 turn, bool needed) {
    if (!kAwaitsVerdict || !__syncthreads_or(needed)) return;
    strip.load_values(v_, turn);
    await_copies();
  }

  TILEWISE_INLINE auto keys(u32 /*turn*/) const { return k_.rows(); }
  TILEWISE_INLINE auto values(u32 /*turn*/, int first_column) const {
    return v_.columns(words_of(first_column, kKeyType));
  }

 private:
  KeyTile k_;
  ValueTile v_;
};

// v is the first columns of k, as in MLA. One load serves both products, and the next arrives under them.
template <>
class Slots<true> {
 public:
  template <class Strip>
  TILEWISE_INLINE void start(Strip& strip) {
    strip.load_keys(k_[0], 0);
  }

  template <class Strip>
  TILEWISE_INLINE void await_keys(Strip& strip, u32 turn) {
    await_copies();
    strip.load_keys(k_[(turn + 1) % 2], turn + 1);
  }

  template <class Strip>
  TILEWISE_INLINE void release_keys(Strip& /*strip*/, u32 /*turn*/) {}

  template <class Strip>
  TILEWISE_INLINE void await_values(Strip& /*strip*/, u32 /*turn*/, bool /*needed*/) {}

  TILEWISE_INLINE auto keys(u32 turn) const { return k_[turn % 2].rows(); }
  TILEWISE_INLINE auto values(u32 turn, int first_column) const {
    return k_[turn % 2].columns(words_of(first_column, kKeyType));
  }

 private:
  KeyTile k_[2];
};

using KeyValueSlots = Slots<Variant::kValuesInKeys>;

}  // namespace tilewise::cuda
