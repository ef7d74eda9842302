// The gate's threshold, as a step of planning: it decides the blocks of a KeptBlocks leaf. Read by NVRTC too.
//
// scale * g is monotonic in alpha * delta, so the extremes of alpha and delta in a block bound it from above. A key
// that all of the block's queries see is a witness, and the extremes of the witnesses' deltas give a floor under every
// row's largest scale * g. A block is dropped if its bound lies far enough below that floor.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "mask/program.h"
#include "scores/floats.h"
#include "scores/terms.h"

namespace tilewise::mask {

// Of a set of floats. One that holds a NaN or an infinity is unbounded on both sides.
struct alignas(8) Extremes {
  float lowest, highest;

  TILEWISE_INLINE static float infinity() { return float_with_bits(0x7F800000); }

  TILEWISE_INLINE static Extremes of_nothing() { return {infinity(), -infinity()}; }
  TILEWISE_INLINE static Extremes of(float x) {
    return fabsf(x) < infinity() ? Extremes{x, x} : Extremes{-infinity(), infinity()};
  }

  TILEWISE_INLINE static Extremes join(Extremes a, Extremes b) {
    return {min(a.lowest, b.lowest), max(a.highest, b.highest)};
  }

  // Joins of_token(token) over at most a block's tokens.
  template <class Team, class OfToken>
  TILEWISE_INLINE static Extremes over(Interval tokens, OfToken of_token) {
    Extremes all = of_nothing();
    for (int i = 0; i < KeptBlocks::kSize; i += Team::kSize) {
      all = join(all, of_token(min(tokens.begin + i + Team::rank(), tokens.end - 1)));
    }
    return Team::reduce(all, join);
  }

  TILEWISE_INLINE bool is_empty() const { return highest < lowest; }
  TILEWISE_INLINE bool is_bounded() const { return highest < infinity(); }
  TILEWISE_INLINE bool contains(Extremes other) const { return lowest <= other.lowest && other.highest <= highest; }

  // Unbounded if either side is, or is empty.
  TILEWISE_INLINE Extremes operator*(Extremes other) const {
    return join(join(of(lowest * other.lowest), of(lowest * other.highest)),
                join(of(highest * other.lowest), of(highest * other.highest)));
  }
};

// The mask as the caller gave it: a program up to the gate's leaf, which is its last.
template <class Program>
struct Ungated {
  const Program& whole;
  const decltype(Program::leaves)& leaves = whole.leaves;

  template <class Step>
  TILEWISE_INLINE void for_each_op(Step step) const {
    bool reached = false;
    whole.for_each_op([&](auto opcode) {
      reached = reached || opcode == Op::kept_blocks;
      if (!reached) step(opcode);
    });
  }
};

struct GateTest {
  static constexpr Tiling kQueryBlocks{false, KeptBlocks::kSize};
  static constexpr Tiling kKeyBlocks{true, KeptBlocks::kSize};

  struct Tally {
    int tested, skipped;
  };

  scores::Floats alpha, delta;
  scores::Floats key_bias;  // its data is null without one
  scores::Gate activation;
  float scale, log_threshold;

  Sequences sequences;
  int batch, heads;
  Extremes* deltas;  // [entries, heads, ids] of kKeyBlocks, without the keys that the bias hides
  KeptBlocks kept;
  void* counts;  // a TileCounts, or null

  // Each step has a task for every block of one side, in every batch entry and head.
  TILEWISE_INLINE i64 tasks(Tiling side) const { return i64{entries(side)} * heads * ids(side); }

  // The first step, once the sequences have their origins.
  template <class Team = Alone>
  TILEWISE_INLINE void bound_keys(i64 task) const {
    const PlacedTile block = block_of(kKeyBlocks, task);
    if (!block.exists) return;
    const Extremes found = Extremes::over<Team>(kKeyBlocks.span(block.slice, block.tile),
                                                [&](int key) { return delta_of(block.slice, key); });
    if (Team::rank() == 0) deltas_of(block.slice)[block.tile] = found;
  }

  // The second decides a row of blocks, once the other leaves are digested. It tallies them only if there are `counts`.
  template <class Team = Alone, class Program>
  TILEWISE_INLINE Tally keep_blocks(const Program& program, i64 task) const {
    const PlacedTile row = block_of(kQueryBlocks, task);
    if (!row.exists) return {};
    const Slice slice = row.slice;
    const Ungated<Program> mask{program};
    const Interval queries = kQueryBlocks.span(slice, row.tile);
    const Extremes alphas =
        Extremes::over<Team>(queries, [&](int query) { return Extremes::of(alpha.at(slice, query, 0)); });
    const float cutoff = floor_of(alphas, witnesses<Team>(mask, slice, queries)) + log_threshold;

    Tally tally{};
    for (int first = 0; first < key_blocks(slice); first += kWordBits) {
      const u32 word = blocks_where<Team>(slice, first, [&](int block) {
        const Extremes keys = deltas_of(slice)[block];
        return !keys.is_empty() && !(ceiling_of(alphas * keys) < cutoff);
      });
      if (Team::rank() == 0) kept.row(slice, row.tile)[first / kWordBits] = word;
      if (counts == nullptr) continue;
      const u32 tested = visible_blocks<Team>(mask, slice, queries, first);
      tally = {tally.tested + bit_count(tested), tally.skipped + bit_count(tested & ~word)};
    }
    return tally;
  }

 private:
  struct Math {
    TILEWISE_INLINE static float exp2(float x) { return exp2f(x); }
    TILEWISE_INLINE static float log2(float x) { return log2f(x); }
    TILEWISE_INLINE static float abs(float x) { return fabsf(x); }
    TILEWISE_INLINE static float min(float x, float y) { return tilewise::min(x, y); }
    TILEWISE_INLINE static float fma(float x, float y, float z) { return x * y + z; }
    TILEWISE_INLINE static float splat(float x) { return x; }
  };

  // Keys in a cache have a batch entry per sequence, even where the queries are packed.
  TILEWISE_INLINE bool is_in_cache(Tiling side) const { return side.of_keys && sequences.cached; }
  TILEWISE_INLINE int entries(Tiling side) const {
    return is_in_cache(side) && sequences.packed ? sequences.count : batch;
  }
  TILEWISE_INLINE int ids(Tiling side) const {
    return is_in_cache(side) ? ceil_div(sequences.keys, side.size) : sequences.tile_ids(side);
  }

  // Neighbouring tasks are neighbouring heads, whose gates usually share lines of the cache.
  TILEWISE_INLINE PlacedTile block_of(Tiling side, i64 task) const {
    const int head = static_cast<int>(task % heads);
    const int entry = static_cast<int>(task / heads / ids(side));
    const int id = static_cast<int>(task / heads % ids(side));
    if (is_in_cache(side)) {
      const Slice slice = sequences.slice(entry, head);
      return {slice, id, id < key_blocks(slice)};
    }
    PlacedTile block = sequences.locate(entry, head, side, id);
    block.exists = block.exists && !sequences.is_padding(block.slice);
    return block;
  }

  TILEWISE_INLINE static int key_blocks(Slice slice) { return ceil_div(slice.keys, KeptBlocks::kSize); }

  TILEWISE_INLINE Extremes* deltas_of(Slice slice) const {
    const i64 set = i64{sequences.cached ? slice.sequence : slice.batch} * heads + slice.head;
    return deltas + set * ids(kKeyBlocks) + (sequences.cached ? 0 : sequences.first_tile_id(slice, kKeyBlocks));
  }

  TILEWISE_INLINE Extremes delta_of(Slice slice, int key) const {
    const Extremes own = Extremes::of(delta.at(sequences.row_of(slice, key), slice.head));
    const bool hidden = key_bias.data != nullptr && key_bias.at(slice, 0, key) == -Extremes::infinity();
    return hidden ? Extremes::of_nothing() : own;
  }

  // Which of the 32 blocks of keys from `first` on exist and pass the test. Each is asked about by one of the team.
  template <class Team, class Test>
  TILEWISE_INLINE static u32 blocks_where(Slice slice, int first, Test test) {
    u32 word = 0;
    for (int bit = Team::rank(); bit < min(kWordBits, key_blocks(slice) - first); bit += Team::kSize) {
      if (test(first + bit)) word |= 1U << bit;
    }
    return Team::reduce(word, [](u32 a, u32 b) { return a | b; });
  }

  template <class Team, class Program>
  TILEWISE_INLINE static u32 visible_blocks(const Program& mask, Slice slice, Interval queries, int first) {
    const auto rect_of = [&](int block) { return Rect{queries, kKeyBlocks.span(slice, block)}; };
    const auto cover_of = [&](int block) { return cover(mask, slice, rect_of(block)); };
    u32 visible = blocks_where<Team>(slice, first, [&](int block) { return cover_of(block).some_visible; });
    for (u32 mixed = blocks_where<Team>(slice, first, [&](int block) { return cover_of(block).mixed(); });
         mixed != 0;) {
      const int bit = pop_lowest(mixed);
      if (!inspect<Team>(mask, slice, rect_of(first + bit)).some_visible) visible &= ~(1U << bit);
    }
    return visible;
  }

  // The deltas of the keys that all these queries see.
  template <class Team, class Program>
  TILEWISE_INLINE Extremes witnesses(const Program& mask, Slice slice, Interval queries) const {
    constexpr int kWords = KeptBlocks::kSize / kWordBits;
    const Extremes* const of_block = deltas_of(slice);
    Extremes found = Extremes::of_nothing();
    for (int first = 0; first < key_blocks(slice); first += kWordBits) {
      u32 mixed = blocks_where<Team>(slice, first, [&](int block) {
        if (!of_block[block].is_bounded()) return false;
        const Cover seen = cover(mask, slice, {queries, kKeyBlocks.span(slice, block)});
        if (!seen.some_hidden) found = Extremes::join(found, of_block[block]);
        return seen.mixed();
      });
      found = Team::reduce(found, Extremes::join);

      // Only a block that could add something is worth reading key by key.
      while (mixed != 0) {
        const int block = first + pop_lowest(mixed);
        if (found.contains(of_block[block])) continue;
        const auto if_seen_by_all = [&](int key) {
          const auto blind =
              Bits<kWords>::of(queries, queries.begin) & ~column<kWords>(mask, slice, key, queries.begin);
          return blind.any() ? Extremes::of_nothing() : delta_of(slice, key);
        };
        found = Extremes::join(found, Extremes::over<Team>(kKeyBlocks.span(slice, block), if_seen_by_all));
      }
    }
    return found;
  }

  // The largest scale * g of these products, moved in `direction` by far more than its rounding error.
  TILEWISE_INLINE float largest_gate(Extremes products, float direction) const {
    const float value = scale * scores::activation<Math>(activation, scale < 0 ? products.lowest : products.highest);
    return value + direction * 1e-5F * (fabsf(value) + fabsf(scale));
  }

  TILEWISE_INLINE float ceiling_of(Extremes products) const {
    return products.is_bounded() ? largest_gate(products, 1) : Extremes::infinity();
  }

  // A row's best product is linear in its alpha on either side of zero, so the worst row is at an end, or at zero.
  TILEWISE_INLINE float floor_of(Extremes alphas, Extremes witnessed) const {
    if (!(alphas * witnessed).is_bounded()) return -Extremes::infinity();
    const auto at = [&](float one_alpha) { return largest_gate(Extremes::of(one_alpha) * witnessed, -1); };
    return min(min(at(alphas.lowest), at(alphas.highest)), at(clamp(0.0F, alphas.lowest, alphas.highest)));
  }
};

}  // namespace tilewise::mask
