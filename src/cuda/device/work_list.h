// The strips of all slices, in the order in which blocks take them. Read by the host compiler too.
#pragma once

#include "core/portable.h"

namespace tilewise::cuda {

// An owner is a batch entry and a head of the tensor that the pass writes: a query head forward, and backward a head
// of k, whose strips visit all the query heads of its group. Each owner has a row of places: its strips by rank, with
// one place for each part of a split strip.
struct WorkList {
  static constexpr int kWhole = -1;

  struct Item {
    int batch, head, rank;
    u32 parts;  // of its strip
    int part;   // among the parts of all strips, where a strip's are consecutive; or kWhole
  };

  u32* drawn;       // how many items blocks have taken
  void* part_sums;  // see common/parts.cuh
  u32 owners, heads, strips;
  int group;
  u32 first_owner;  // a launch may take only some
  u32 batches;      // if not 0, the batch entries of a head are neighbours, and not the heads of a batch entry
  u32 first_parts, later_parts;  // of an owner's first strip, which has the most, and of each other one
  bool splits_heads;             // whether parts take some heads of the group each, and not some tiles
  u32 cohort;                    // this many owners run together, so that what they stream stays in L2
  u32 last_cohort;  // enough to fill the GPU, or the last owner's longest strips would end long after the rest
  u32 lead;         // each owner's first places precede all cohorts, so that no outlier starts late

  TILEWISE_INLINE u32 places() const { return first_place(strips); }
  TILEWISE_INLINE u32 size() const { return owners * places(); }
  TILEWISE_INLINE u32 first_place(u32 rank) const { return rank == 0 ? 0 : first_parts + (rank - 1) * later_parts; }

  // Of each owner.
  TILEWISE_INLINE u32 split_strips() const { return later_parts > 1 ? strips : first_parts > 1 ? 1 : 0; }
  TILEWISE_INLINE u32 split_places() const { return first_place(split_strips()); }

  TILEWISE_INLINE Item operator[](u32 index) const {
    u32 start = 0;
    u32 together = owners;
    u32 skipped = 0;
    if (index >= lead * owners) {
      index -= lead * owners;
      const u32 last_start = owners - last_cohort;
      const bool is_last = index >= last_start * (places() - lead);
      start = is_last ? last_start : index / (cohort * (places() - lead)) * cohort;
      index -= start * (places() - lead);
      together = is_last ? last_cohort : min(cohort, last_start - start);
      skipped = lead;
    }
    return item(start + index % together, place_after(skipped + index / together));
  }

  // The place that starts after this many of its owner's. Parts with the same heads stream the same tiles, so beyond
  // the first strip they run together.
  TILEWISE_INLINE u32 place_after(u32 others) const {
    if (!splits_heads || others < first_parts) return others;
    const u32 later = others - first_parts;
    return first_place(1 + later % (strips - 1)) + later / (strips - 1);
  }

  // The first part of one of all owners' split strips.
  TILEWISE_INLINE Item split_strip(u32 index) const {
    return item(index / split_strips(), first_place(index % split_strips()));
  }

  TILEWISE_INLINE Item item(u32 owner, u32 place) const {
    const bool is_first = place < first_parts;
    const u32 later = later_parts == 1 ? place - first_parts : (place - first_parts) / later_parts;
    const u32 neighbours = batches == 0 ? heads : batches;
    const int outer = static_cast<int>((first_owner + owner) / neighbours);
    const int inner = static_cast<int>((first_owner + owner) % neighbours);
    return {batches == 0 ? outer : inner, batches == 0 ? inner : outer, static_cast<int>(is_first ? 0 : 1 + later),
            is_first ? first_parts : later_parts,
            place < split_places() ? static_cast<int>(owner * split_places() + place) : kWhole};
  }
};

}  // namespace tilewise::cuda
