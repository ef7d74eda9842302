// The order in which threads take strips, and strips their tiles.
#pragma once

#include "core/parallel.h"
#include "mask/plan.h"

namespace tilewise::cpu {

struct Task {
  int batch, head;
  int rank;  // among the strips of this head, which start in rising rank
  int thread;
};

// Heads run in waves of one for each thread, rank by rank, and the last wave takes in those left over. So a head's
// tensors stay in cache, threads rarely meet in one head, and the last tasks of all are the short ones.
template <class Run>
void for_each_task(int batch, int heads, int ranks, int threads, Run run) {
  const i64 slices = i64{batch} * heads;
  const i64 last_wave = max<i64>(slices / threads - 1, 0);
  parallel_for(slices * ranks, threads, [&](i64 index, int thread) {
    const i64 wave = min(index / ranks / threads, last_wave);
    const i64 first = wave * threads;
    const i64 width = wave == last_wave ? slices - first : threads;
    const i64 place = index - first * ranks;
    const i64 slice = first + place % width;
    run(Task{static_cast<int>(slice / heads), static_cast<int>(slice % heads), static_cast<int>(place / width),
             thread});
  });
}

// mask::for_each_tile, in falling order.
template <class Visit>
void for_each_tile_falling(const mask::Plan& plan, mask::Slice slice, int strip, Visit visit) {
  for (int index = mask::word_count(plan, slice) - 1; index >= 0; --index) {
    for (mask::TileWord word = mask::tile_word(plan, slice, strip, index); word.visited != 0;) {
      const int bit = bit_width(word.visited) - 1;
      word.visited ^= 1U << bit;
      visit(index * mask::kWordBits + bit, (word.partial >> bit & 1) != 0);
    }
  }
}

// What the plan says of one tile.
inline mask::Cover cover_of(const mask::Plan& plan, mask::Slice slice, int strip, int tile) {
  const mask::TileWord word = mask::tile_word(plan, slice, strip, tile / mask::kWordBits);
  const u32 bit = 1U << tile % mask::kWordBits;
  return {.some_visible = (word.visited & bit) != 0, .some_hidden = (word.visited & ~word.partial & bit) == 0};
}

}  // namespace tilewise::cpu
