// Builds and reads plans on the CPU. cuda/device/planning.cuh builds the same ones on a GPU.
#include "mask/plan.h"

#include <algorithm>
#include <atomic>

#include "core/parallel.h"

namespace tilewise::mask {
namespace {

TileWord classify(const Plan& plan, Slice slice, int strip, int index) {
  const TileMap& tiles = plan.tiles;
  const int first = index * kWordBits;
  const int count = min(kWordBits, tiles.tiles_in(slice) - first);
  TileWord word{};
  const Cover whole = cover(plan.program, slice, tiles.rect(slice, strip, first, count));
  if (!whole.some_visible) return word;
  for (int bit = 0; bit < count; ++bit) {
    const Rect rect = tiles.rect(slice, strip, first + bit);
    Cover found = whole.some_hidden ? cover(plan.program, slice, rect) : whole;
    if (tiles.stored && found.mixed()) found = inspect(plan.program, slice, rect);
    if (found.some_visible) word.visited |= 1U << bit;
    if (tiles.is_partial(rect, found)) word.partial |= 1U << bit;
  }
  return word;
}

// Asks about 32 strips and a word of tiles at once, and leaves the answer in each strip's word. Leaves with a value for
// each token take time in proportion to the sides of a rectangle, so on long sparse masks this spares most of the work.
void screen(const Plan& plan, Slice slice, int first_strip) {
  const TileMap& tiles = plan.tiles;
  const Interval own = tiles.owned.span(slice, first_strip, kWordBits);
  for (int index = 0; index < word_count(plan, slice); ++index) {
    Rect rect = tiles.rect(slice, first_strip, index * kWordBits, kWordBits);
    (tiles.owned.of_keys ? rect.keys : rect.queries) = own;
    const TileWord word{.visited = cover(plan.program, slice, rect).some_visible ? ~0U : 0U};
    TileWord* words = tiles.words_of(slice, first_strip) + index;
    for (i64 strip = 0; strip * tiles.owned.size < own.end - own.begin; ++strip) {
      words[strip * tiles.words_per_strip] = word;
    }
  }
}

// The order that TileMap::place gives. That suits a GPU, but takes a CPU longer than short strips take to run.
void sort_strips(const TileMap& tiles, i64 set) {
  const int* counts = tiles.counts + set * tiles.strips;
  int* order = tiles.order + set * tiles.strips;
  for (int rank = 0; rank < tiles.strips; ++rank) order[rank] = tiles.causal_rank(rank);
  for (int window = 0; window < tiles.strips; window += TileMap::kSortWindow) {
    std::stable_sort(order + window, order + min(window + TileMap::kSortWindow, tiles.strips),
                     [&](int a, int b) { return tiles.length_class(counts, a) > tiles.length_class(counts, b); });
  }
}

void test_gate(const GateTest& gate, const Program& program, int threads) {
  parallel_for(gate.tasks(GateTest::kKeyBlocks), threads, [&](i64 task, int) { gate.bound_keys(task); });
  parallel_for(gate.tasks(GateTest::kQueryBlocks), threads, [&](i64 task, int) {
    const auto [tested, skipped] = gate.keep_blocks(program, task);
    if (tested == 0) return;
    auto& counts = *static_cast<TileCounts*>(gate.counts);
    std::atomic_ref(counts.gate_tested) += tested;
    std::atomic_ref(counts.gate_skipped) += skipped;
  });
}

}  // namespace

void build_on_host(const Plan& plan, int threads) {
  const TileMap& tiles = plan.tiles;
  if (tiles.sequences.packed) tiles.sequences.find_origins();
  parallel_for(threads, threads, [&](i64 share, int) { digest(plan.program, share, threads); });
  if (plan.gate) test_gate(*plan.gate, plan.program, threads);
  if (!tiles.stored) return;
  parallel_for(tiles.stored_strips(), threads, [&](i64 stored, int) {
    const auto [slice, strip, exists] = tiles.stored_strip(stored);
    if (exists && strip % kWordBits == 0) screen(plan, slice, strip);
  });
  parallel_for(tiles.stored_strips(), threads, [&](i64 stored, int) {
    const auto [slice, strip, exists] = tiles.stored_strip(stored);
    int count = 0;
    for (int index = 0; exists && index < word_count(plan, slice); ++index) {
      TileWord& word = tiles.words_of(slice, strip)[index];
      if (word.visited != 0) word = classify(plan, slice, strip, index);
      count += bit_count(word.visited);
    }
    tiles.counts[stored] = count;
  });
  parallel_for(i64{tiles.batches} * tiles.entries, threads, [&](i64 set, int) { sort_strips(tiles, set); });
}

TileWord tile_word(const Plan& plan, Slice slice, int strip, int index) {
  return plan.tiles.stored ? plan.tiles.words_of(slice, strip)[index] : classify(plan, slice, strip, index);
}

}  // namespace tilewise::mask
