// The work of a grouped forward pass, whose rows are queries of all the heads that share a head of k. Only the GPU
// knows the lengths, so it divides the work itself; see sm80/group/dealing.cuh. Read by the host compiler too.
#pragma once

#include "mask/geometry.h"
#include "mask/integers.h"

namespace tilewise::cuda {

// The rows of one block. They go through the heads of the group, and then on to the next query.
struct alignas(16) RowTile {
  struct Row {
    int query, head;
  };

  mask::Slice slice;            // of the group's first head
  int first_query, first_head;  // the head is counted within the group
  int rows;
  int parts;
  int first_sums;  // if it is split: its rows of GroupList::sums

  // A row past the last repeats it, so that whatever it reads exists.
  TILEWISE_INLINE Row row(int index, mask::Divisor group) const {
    const int place = first_head + min(index, rows - 1);
    const int later = group.into(place);
    return {first_query + later, slice.head + place - later * group.value};
  }

  TILEWISE_INLINE i64 sums_of(int row, int part) const { return first_sums + i64{row} * parts + part; }
};

// Of a row's weights so far: they are relative to the pivot.
struct alignas(8) RowSum {
  float pivot, sum;
};

// What strips take up. Each part of each row tile is one block.
struct Amounts {
  int blocks, split_tiles, sums;

  TILEWISE_INLINE Amounts operator+(Amounts more) const {
    return {blocks + more.blocks, split_tiles + more.split_tiles, sums + more.sums};
  }
};

// One of the plan's strips, for all the heads of k that the mask treats alike.
struct alignas(16) GroupedStrip {
  mask::Slice slice;  // of the first head
  int first_query, queries;
  int visits;
  int parts;       // of each of its row tiles
  Amounts before;  // those of the earlier strips
};

struct GroupList {
  static constexpr int kDealingThreads = 1024;
  static constexpr int kMostSelfDealt = 128;  // sequences
  static constexpr int kMostParts = 256;
  static constexpr int kMostMergingWarps = 16;

  // The last parts are this many times smaller than the first. With the rounding in `parts_for`, split tiles then have
  // at most 4/3 (1 + ln 4) parts for each block that the GPU runs at once.
  static constexpr int kFinest = 4;
  static constexpr float kMostPartsPerBlock = 3.25F;

  mask::Interval served;  // the numbers of queries of the sequences that are this launch's
  mask::Divisor group;
  int batch, entries, alike;  // the heads of k are `entries` runs of `alike` ones
  int strips;
  int reach;      // the most keys that a strip visits, for blocks that deal to themselves
  int resident;   // how many blocks the GPU runs at once
  int most_rows;  // of a tile

  GroupedStrip* dealt;  // unless blocks deal to themselves
  Amounts* totals;
  RowTile* split_tiles;
  float* sums;       // what their parts leave: rows of weighted values,
  RowSum* row_sums;  // and of their weights

  // For deterministic=True: nothing but the sequence itself decides its split, and with that its rounding. The more
  // queries it has, the fewer parts, which bounds their sums.
  static constexpr int kMostFixedParts = 32;
  TILEWISE_INLINE static int fixed_parts(int queries, int keys) {
    return max(1, min(keys / 512, kMostFixedParts / max(1, queries)));
  }
};

}  // namespace tilewise::cuda
