// The work of a grouped forward pass, whose rows are queries of all the heads that share a head of k. Only the GPU
// knows the lengths, so it writes this list itself; see sm80/group/dealing.cuh. Read by the host compiler too.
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
  int parts, first_part;  // a split tile's places in GroupList::tile_of_part
  int first_sums;         // and its rows of GroupList::sums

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

struct GroupList {
  static constexpr int kMostParts = 256;
  static constexpr int kDealingThreads = 1024;
  static constexpr int kMostMergingWarps = 16;

  struct alignas(16) Counts {
    int whole_tiles, split_tiles, parts, sums;
  };

  mask::Interval served;  // the numbers of queries of the sequences that are this launch's
  mask::Divisor group;
  int batch, kv_heads;
  int blocks;  // to be shared out: as many as the GPU runs at once, if there is work for them
  int most_tiles, most_rows;

  Counts* counts;
  RowTile* tiles;     // the split ones from the front, and the whole ones from the back
  int* tile_of_part;  // blocks take the parts first, and then the whole tiles
  int* visits;        // of each strip and head of k, for the dealer's own use
  float* sums;        // what the parts leave: rows of weighted values,
  RowSum* row_sums;   // and of their weights

  // For deterministic=True: nothing but the sequence itself decides its split, and with that its rounding. The more
  // queries it has, the fewer parts, which bounds their sums.
  static constexpr int kMostFixedParts = 32;
  TILEWISE_INLINE static int fixed_parts(int queries, int keys) {
    return max(1, min(keys / 512, kMostFixedParts / max(1, queries)));
  }
};

}  // namespace tilewise::cuda
