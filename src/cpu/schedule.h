// The order in which threads take strips.
#pragma once

#include "core/parallel.h"
#include "cpu/kernels.h"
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

// Neighbouring strips of a head visit much the same tiles. A task therefore takes a convoy of them past each tile
// together, and loads it once. That changes no result, so the size may follow from the number of threads.
class Convoys {
 public:
  Convoys(int batch, int heads, const mask::TileMap& tiles, int most_strips, int threads)
      : batch_(batch), heads_(heads), strips_(tiles.strips), threads_(threads) {
    // Fewer tasks would not even out the strips' lengths. Over a cache, a few strips may be nearly all the work.
    constexpr int kTasksPerThread = 16;
    const int most = tiles.sequences.cached && tiles.sequences.packed ? 1 : clamp(strips_, 1, most_strips);
    places_ = static_cast<int>(clamp<i64>(i64{batch} * heads * strips_ / kTasksPerThread, threads, most * threads));
  }

  // How many strips may be at work at once. It never falls as threads are added.
  int places() const { return places_; }
  Interval places_of(int thread) const { return {thread * size(), (thread + 1) * size()}; }

  // Calls run(task, ranks of its strips).
  template <class Run>
  void for_each(Run run) const {
    for_each_task(batch_, heads_, ceil_div(strips_, size()), threads_, [&](const Task& task) {
      run(task, Interval{task.rank * size(), min((task.rank + 1) * size(), strips_)});
    });
  }

 private:
  int size() const { return places_ / threads_; }

  int batch_, heads_, strips_, threads_, places_;
};

// What the plan says of one tile.
inline mask::Cover cover_of(const mask::Plan& plan, mask::Slice slice, int strip, int tile) {
  const mask::TileWord word = mask::tile_word(plan, slice, strip, tile / mask::kWordBits);
  const u32 bit = 1U << tile % mask::kWordBits;
  return {.some_visible = (word.visited & bit) != 0, .some_hidden = (word.visited & ~word.partial & bit) == 0};
}

}  // namespace tilewise::cpu
