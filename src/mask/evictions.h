// When each key drops out of the k best so far. Read by NVRTC too.
//
// Only a better key can push out the worst of the k, so one index walks up the positions while another walks down the
// ranks. A GPU cuts that walk into segments, each of which first finds where it stands.
#pragma once

#include "mask/geometry.h"

namespace tilewise::mask {

// The arrays are [rows, keys]. Only keys of one run compete, and a run has the same ranks as it has positions.
struct Evictions {
  const i64* by_rank;                // each row's positions, best first
  const i64 *run_begins, *run_ends;  // of each key; null if a row is one run
  int* ranks;                        // the inverse of by_rank
  int* ends;                         // the key that pushes this one out, or its run's end; 0 if it never gets in
  i64 rows;
  int keys, k;

  TILEWISE_INLINE i64 size() const { return rows * keys; }

  // For each index below size(), before any walk.
  TILEWISE_INLINE void prepare(i64 index) const {
    const int own = static_cast<int>(index % keys);
    ranks[index - own + by_rank[index]] = own;
    ends[index] = k == 0 ? 0 : run_at(index).end;
  }

  template <class Team = Alone>
  TILEWISE_INLINE void walk(i64 row, Interval segment) const {
    for (int key = segment.begin; k > 0 && key < segment.end;) {
      const Interval run = run_at(row * keys + key);
      const Interval contenders{max(key, run.begin + k), min(run.end, segment.end)};
      if (contenders.begin < contenders.end) contend<Team>(row * keys, run, contenders);
      key = run.end;
    }
  }

 private:
  TILEWISE_INLINE Interval run_at(i64 index) const {
    if (run_ends == nullptr) return {0, keys};
    return {static_cast<int>(run_begins[index]), static_cast<int>(run_ends[index])};
  }

  template <class Team>
  TILEWISE_INLINE void contend(i64 row_start, Interval run, Interval contenders) const {
    const i64* const positions = by_rank + row_start;
    int worst = rank_of_kth<Team>(positions, run, contenders.begin);
    for (int first = contenders.begin; first < contenders.end; first += Team::kSize) {
      const int key = first + Team::rank();
      const int rank = key < contenders.end ? ranks[row_start + key] : kMaxLength;
      bool gets_in = false;
      for (u32 waiting = Team::ballot(rank < worst); waiting != 0; waiting &= Team::ballot(rank < worst)) {
        const int arrival = first + pop_lowest(waiting);
        if (arrival == key) {
          gets_in = true;
          ends[row_start + positions[worst]] = arrival;
        }
        worst = next_better<Team>(positions, worst, arrival);
      }
      if (key < contenders.end && !gets_in) ends[row_start + key] = 0;
    }
  }

  // Among the run's keys before `end`, of which there are at least k.
  template <class Team>
  TILEWISE_INLINE int rank_of_kth(const i64* positions, Interval run, int end) const {
    constexpr int kAtOnce = 8;  // loads in flight
    for (int first = run.begin, missing = k;; first += kAtOnce * Team::kSize) {
      bool is_before[kAtOnce];
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        is_before[i] = positions[min(first + i * Team::kSize + Team::rank(), run.end - 1)] < end;
      }
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        u32 found = Team::ballot(is_before[i]);
        if (bit_count(found) >= missing) {
          while (--missing > 0) pop_lowest(found);
          return first + i * Team::kSize + pop_lowest(found);
        }
        missing -= bit_count(found);
      }
    }
  }

  // Among the keys up to `last`, which itself is better.
  template <class Team>
  TILEWISE_INLINE static int next_better(const i64* positions, int rank, int last) {
    for (int first = rank - 1;; first -= Team::kSize) {
      if (u32 found = Team::ballot(positions[max(first - Team::rank(), 0)] <= last)) return first - pop_lowest(found);
    }
  }
};

}  // namespace tilewise::mask
