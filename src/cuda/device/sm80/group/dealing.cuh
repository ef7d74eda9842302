// Splits a grouped pass's strips by the tiles that they visit, so that all blocks end together, whatever the lengths
// and the mask.
//
// If it can, each strip gets its share of one wave of blocks. Otherwise blocks start as others end, and a few that
// started late could not keep memory busy. So parts then shrink with the work that remains.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/warp_team.cuh"

namespace tilewise::cuda {

// What dealing knows of a strip.
struct Demand {
  int visits;  // with fixed splits, its parts
  int tiles, rows;

  TILEWISE_INLINE float work() const { return static_cast<float>(visits) * tiles; }

  // Down, so that a wave has room for them, but never to a part of more than 3/2 of a share.
  TILEWISE_INLINE int parts_for(float parts_per_visit, int least_visits) const {
    if constexpr (Variant::kFixedSplits) return max(1, visits);
    const float share = visits * parts_per_visit * 1.0001F;
    const int parts = share < 1.5F ? 1 : max(2, static_cast<int>(share));
    // Each part scouts, which must not cost more than a threshold saves.
    return clamp(min(parts, visits / (kTerms.skips ? 8 : least_visits)), 1, GroupList::kMostParts);
  }

  TILEWISE_INLINE Amounts amounts(int parts) const {
    return {tiles * parts, parts > 1 ? tiles : 0, parts > 1 ? rows * parts : 0};
  }
};

// Each member of the team has some strips: for_own(f) calls f(index, demand) for them. This calls
// place(index, parts, before, amounts) for each, and returns the totals.
template <class Team, class ForOwn, class Place>
TILEWISE_INLINE Amounts deal(const GroupList& list, ForOwn for_own, Place place) {
  float own_work = 0;
  for_own([&](int, Demand demand) { own_work += demand.work(); });
  const auto [work_before, work] = Team::sums(own_work);

  const float for_one_wave = __fdividef(list.resident, max(work, 1.0F));
  int own_blocks = 0;
  for_own([&](int, Demand demand) { own_blocks += demand.tiles * demand.parts_for(for_one_wave, 1); });
  const bool fits_one_wave = Team::sums(own_blocks).total <= list.resident;

  const auto for_own_parts = [&, first = work - work_before, least = work / GroupList::kFinest](auto f) {
    constexpr int kLeastVisits = 4;  // in which a block's start and end are a small share
    float remaining = first;
    for_own([&](int index, Demand demand) {
      f(index, demand,
        fits_one_wave ? demand.parts_for(for_one_wave, 1)
                      : demand.parts_for(__fdividef(list.resident, max(max(remaining, least), 1.0F)), kLeastVisits));
      remaining -= demand.work();
    });
  };
  Amounts own{};
  for_own_parts([&](int, Demand demand, int parts) { own = own + demand.amounts(parts); });
  const auto sums = Team::sums(own);
  Amounts before = sums.before;
  for_own_parts([&](int index, Demand demand, int parts) {
    place(index, parts, before, demand.amounts(parts));
    before = before + demand.amounts(parts);
  });
  return sums.total;
}

template <class T>
struct Sums {
  T before, total;
};

struct DealingWarp {
  template <class T>
  TILEWISE_INLINE static Sums<T> sums(T own) {
    const T through = WarpTeam::scan(own, [](T a, T b) { return a + b; });
    const T before = WarpTeam::from_rank(through, lane_index() - 1);
    return {lane_index() == 0 ? T{} : before, WarpTeam::from_rank(through, kWarp - 1)};
  }
};

struct DealingBlock {
  template <class T>
  TILEWISE_INLINE static Sums<T> sums(T own) {
    __shared__ T of_warp[kWarp];
    const Sums<T> in_warp = DealingWarp::sums(own);
    const int warp = warp_index();
    if (lane_index() == 0) of_warp[warp] = in_warp.total;
    __syncthreads();
    const Sums<T> of_warps = DealingWarp::sums(lane_index() * kWarp < blockDim.x ? of_warp[lane_index()] : T{});
    __syncthreads();
    return {WarpTeam::from_rank(of_warps.before, warp) + in_warp.before, of_warps.total};
  }
};

}  // namespace tilewise::cuda
