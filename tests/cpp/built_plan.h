// Plans for tests, and what they ought to hold.
#pragma once

#include <algorithm>
#include <vector>

#include "backend.h"
#include "mask/plan.h"
#include "random_masks.h"

namespace tilewise::mask {

// A plan, built without any check in storage of exactly its size, which starts as garbage.
class BuiltPlan {
 public:
  BuiltPlan(const Mask& mask, const Shape& shape, const Layout& layout, Pass pass = Pass::forward,
            TileShape tile = {128, 128}) {
    lay_out([&](Arena& arena) { return lay_out_plan(mask, shape, layout, pass, tile, arena); });
    if (plan_.tiles.stored) build_on_host(plan_, 1);
  }

  // Of a whole problem, by the back end of its device.
  BuiltPlan(const Problem& problem, Pass pass, TileShape tile, TileCounts* counts = nullptr) {
    lay_out([&](Arena& arena) { return lay_out_plan(problem, pass, tile, arena); });
    if (plan_.gate) plan_.gate->counts = counts;
    if (plan_.needs_building) backend_of(problem.device()).build({&plan_, 1}, problem.device(), {});
  }

  const Plan& operator*() const { return plan_; }
  const Plan* operator->() const { return &plan_; }

 private:
  struct alignas(Resources::kAlignment) Line {
    Line() { std::fill(std::begin(bytes), std::end(bytes), 0xA5); }
    u8 bytes[Resources::kAlignment];
  };

  template <class LayOut>
  void lay_out(LayOut in) {
    Arena counter;
    in(counter);
    storage_.resize(counter.used() / sizeof(Line));
    Arena arena(storage_.data());
    plan_ = in(arena);
  }

  std::vector<Line> storage_;
  Plan plan_;
};

// Planning reads none of q, k and v.
inline Problem problem_of(const Shape& shape, const Options& options, Device device = {}) {
  const bool cached = options.layout.cache.has_value();
  const Tensor q = Tensor::contiguous(nullptr, DType::bfloat16, {shape.batch, shape.queries, shape.heads, 1}, device);
  const Tensor k = Tensor::contiguous(
      nullptr, DType::bfloat16,
      {cached ? shape.pages : shape.batch, cached ? shape.page_size : shape.keys, shape.kv_heads, 1}, device);
  return {q, k, k, options};
}

inline TileShape any_tile(RandomMasks& random) {
  constexpr int kQueries[] = {32, 128, 192};
  constexpr int kKeys[] = {8, 128, 176, 192};
  return {kQueries[random.pick(0, 2)], kKeys[random.pick(0, 3)]};
}

inline Cover true_cover(const Known& known, Slice slice, Rect rect) {
  Cover found{false, false};
  for (int i = rect.queries.begin; i < rect.queries.end && !found.mixed(); ++i) {
    for (int j = rect.keys.begin; j < rect.keys.end; ++j) {
      (known.sees(slice, i, j) ? found.some_visible : found.some_hidden) = true;
    }
  }
  return found;
}

enum class Tile : u8 { skipped, full, partial };

// cover_of(rect) says what a rectangle really holds.
template <class CoverOf>
std::vector<Tile> true_strip(Slice slice, Pass pass, TileShape tile, int strip, CoverOf cover_of) {
  const bool by_key = pass == Pass::backward;
  std::vector<Tile> tiles;
  for (int index = 0;; ++index) {
    const int query = (by_key ? index : strip) * tile.queries;
    const int key = (by_key ? strip : index) * tile.keys;
    if (query >= slice.queries || key >= slice.keys) return tiles;
    const Cover truth =
        cover_of(Rect{{query, min(query + tile.queries, slice.queries)}, {key, min(key + tile.keys, slice.keys)}});
    const bool partial = truth.some_hidden || key + tile.keys > slice.keys;
    tiles.push_back(!truth.some_visible ? Tile::skipped : partial ? Tile::partial : Tile::full);
  }
}

inline std::vector<Tile> planned_strip(const Plan& plan, Slice slice, int strip) {
  std::vector<Tile> tiles(plan.tiles.tiles_in(slice), Tile::skipped);
  for_each_tile(plan, slice, strip,
                [&](int tile, bool partial) { tiles.at(tile) = partial ? Tile::partial : Tile::full; });
  return tiles;
}

// Whether the tiles that have ids take in each token of a batch entry exactly once, in order.
inline bool ids_cover_every_token(const Sequences& sequences, Tiling tiling) {
  if (sequences.cached && tiling.of_keys) return true;  // those past a length are in no tile
  int next = 0;
  for (int id = 0; id < sequences.tile_ids(tiling); ++id) {
    const auto [slice, tile, exists] = sequences.locate(0, 0, tiling, id);
    if (!exists) continue;
    const Interval span = tiling.span(slice, tile);
    if (tiling.origin(slice) + span.begin != next || span.end <= span.begin ||
        sequences.first_tile_id(slice, tiling) + tile != id)
      return false;
    next = tiling.origin(slice) + span.end;
  }
  return next == (tiling.of_keys ? sequences.keys : sequences.queries);
}

}  // namespace tilewise::mask
