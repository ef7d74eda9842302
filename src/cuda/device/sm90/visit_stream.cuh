// The stream of visits, which is all that the two main loops see of the mask and of the work list.
//
// The first warpgroup of a block feeds the others, a few visits ahead of them:
//
//                        -> loader (1 thread): starts the visit's TMA loads      ->
//   scheduler (1 warp):                                                              computing warpgroups
//   walks the strips     -> painters (2 warps): draw a partial tile's bitmap,    ->
//                           and fill any tile's score terms
#pragma once

#include "cuda/device/sm90/ring.cuh"
#include "cuda/device/sm90/scheduler.cuh"
#include "cuda/device/steps/masking.cuh"
#include "cuda/device/steps/tile_terms.cuh"

namespace tilewise::cuda {

// It takes at most `Bytes` of shared memory.
template <int Bytes>
class VisitStream {
  using TileBitmap = Bitmap<kQueries, kKeys, Variant::kBackward>;

  static constexpr int kPaintingBytes = sizeof(TileBitmap) + (kHasTileTerms ? sizeof(TileTerms) : 0);

  // Short forward strips pass faster than the scheduler finds them, unless it can work well ahead.
  static constexpr int kDepth = Variant::kBackward || kKeys > 128 || Bytes < 8 * kPaintingBytes + 1024 ? 4 : 8;
  // Beside the widest tiles there is no room for a painting for each visit.
  static constexpr int kPaintings = kDepth * kPaintingBytes + 1024 <= Bytes ? kDepth : 2;
  static constexpr int kSchedulerWarp = 1;
  static constexpr int kPainters = 2;
  // Of a bitmap. A loop over single words of keys leaves the instruction cache to the computing warps, but beside three
  // warpgroups it would spill.
  static constexpr int kPieces = kGroups == 3 ? kPainters : ceil_div(kKeys, mask::kWordBits);

 public:
  // The loader is done with a slot before its tiles land, so it need not release it.
  TILEWISE_INLINE void init() {
    turns_.init(kComputingThreads + kPainters * kWarp);
    for (Barrier& barrier : painted_) barrier.init(kPainters * kWarp);
  }

  // The whole job of the first warpgroup. One thread, or with pages one warp, calls load(turn, visit, flags) for each
  // visit.
  template <class Params, class Load>
  TILEWISE_INLINE void produce(const Variant::Program& program, const Params& params, Load load) {
    const mask::TileMap& tiles = params.tiles;
    const int warp = warp_index();
    if (warp == kSchedulerWarp) {
      u32 turn = 0;
      schedule({program, specialize(tiles)}, params.work, [&](Visit visit, u32 flags) { post(turn++, visit, flags); });
      if constexpr (Variant::kWatchdog) wait_for_slot(turn + kDepth - 1);
    } else if (warp > kSchedulerWarp) {
      paint(program, params, warp - kSchedulerWarp - 1);
    } else if (Variant::kPaged || is_elected()) {
      TILEWISE_ROLLED
      for (u32 turn = 0;; ++turn) {
        turns_.wait(turn);
        const VisitFlags flags = slots_[turn].flags;
        load(turn, visit(turn, tiles), flags);
        if constexpr (Variant::kPaged) __syncwarp();
        if (flags.stop()) return;
      }
    }
  }

  TILEWISE_INLINE void wait(u32 turn) { turns_.wait(turn); }

  // Computing warps may ask after that, or once the visit's tiles have landed.
  TILEWISE_INLINE VisitFlags flags(u32 turn) { return {uniform(slots_[turn].flags.bits)}; }

  TILEWISE_INLINE Visit visit(u32 turn, const mask::TileMap& tiles) {
    Visit visit = slots_[turn].visit;
    visit.slice = with_constants(tiles, visit.slice, visit.slice.head);
    return visit;
  }

  TILEWISE_INLINE const TileBitmap& wait_for_bitmap(u32 turn) {
    if constexpr (!kHasTileTerms) painted_[turn % kDepth].wait(turns_.parity(turn));
    return bitmaps_[turn];
  }

  // This comes first, and then serves for the bitmap too.
  TILEWISE_INLINE const TileTerms& wait_for_terms(u32 turn) {
    if constexpr (kHasTileTerms) painted_[turn % kDepth].wait(turns_.parity(turn));
    return terms_[turn];
  }

  // For code that takes them, but is compiled to read none.
  TILEWISE_INLINE const TileTerms& unread_terms(u32 turn) { return terms_[turn]; }

  TILEWISE_INLINE void release(u32 turn) { turns_.release(turn); }

 private:
  struct Slot {
    Visit visit;
    VisitFlags flags;
  };

  // Whichever warp hangs, the scheduler ends up waiting here, so this is the one wait that needs a watchdog.
  TILEWISE_INLINE void wait_for_slot(u32 turn) {
    if constexpr (Variant::kWatchdog) {
      turns_.wait_until_free_or_trap(turn, kWatchdogCycles);
    } else {
      turns_.wait_until_free(turn);
    }
  }

  TILEWISE_INLINE void post(u32 turn, Visit visit, u32 flags) {
    if (lane_index() == 0) {
      wait_for_slot(turn);
      slots_[turn].visit = visit;
      slots_[turn].flags = {flags};
      turns_.publish(turn);
    }
    __syncwarp();
  }

  template <class Params>
  TILEWISE_INLINE void paint(const Variant::Program& program, const Params& params, int painter) {
    TILEWISE_ROLLED
    for (u32 turn = 0;; ++turn) {
      turns_.wait(turn);
      const VisitFlags flags = this->flags(turn);
      if (flags.partial() || kHasTileTerms) {
        // Until the visit that last had this painting is released.
        if constexpr (kPaintings < kDepth) turns_.wait_until_free(turn - kPaintings + kDepth);
        // An empty visit may be the padding's, for which no tensor has an entry. Nowhere, none is asked.
        const Visit at = visit(turn, params.tiles);
        const int query = flags.empty() ? kNowhere : at.query;
        const int thread = painter * kWarp + lane_index();

        if constexpr (kHasTileTerms)
          terms_[turn].template fill<kPainters * kWarp>(params, at.slice, query, at.key, thread);
        TILEWISE_ROLLED
        for (int first = 0; flags.partial() && first < kPieces; first += kPainters) {
          if (kPieces % kPainters != 0 && first + painter == kPieces) break;
          bitmaps_[turn].template draw<kPieces>(program, at.slice, query, at.key, first + painter);
        }
      }
      painted_[turn % kDepth].arrive();
      turns_.release(turn);
      if (flags.stop()) return;
    }
  }

  Ring<TileBitmap, kPaintings> bitmaps_;
  Ring<TileTerms, kHasTileTerms ? kPaintings : 1> terms_;
  Ring<Slot, kDepth> slots_;
  Turns<kDepth> turns_;
  Barrier painted_[kDepth];
};

}  // namespace tilewise::cuda
