#pragma once

#include <cmath>

#include "backend.h"
#include "cpu/tiles.h"
#include "scores/lower.h"

namespace tilewise::cpu {

// The score terms of one pass.
struct Terms {
  explicit Terms(const Call& call)
      : kinds(scores::kinds_of(call.problem, call.gradients)), inputs(scores::inputs_of(call.problem)) {}

  float log2_negligible(mask::Slice slice, int query) const {
    return std::log2(inputs.negligible_weight(slice, query));
  }

  scores::Kinds kinds;
  scores::Inputs inputs;
};

// For the formulas of scores/terms.h that run once a row.
struct ScalarMath {
  static float exp2(float x) { return std::exp2(x); }
  static float log2(float x) { return std::log2(x); }
  static float abs(float x) { return std::abs(x); }
  static float max(float a, float b) { return std::max(a, b); }
};

// What the terms read for one tile, as floats. Positions count from the tile's corner.
class TileTerms {
 public:
  enum class Lanes : u8 { queries, keys };

  // Room for a bias that varies along both axes, if there is one.
  static Matrix take_room(Arena& arena, scores::Kinds kinds) {
    return take_matrix(arena, kinds.bias == scores::Bias::per_element ? kTile : 0, kTile);
  }

  TileTerms(const Terms& terms, const Kernels& kernels, mask::Slice slice, mask::Rect tile, Lanes lanes,
            const Matrix& room);
  TileTerms(const TileTerms&) = delete;

  PanelTerms panel(Interval rows, Interval columns) const {
    const auto from = [](const Side& side, int first) {
      return TokenTerms{side.gate + first, side.position + first, side.noise + first};
    };
    PanelTerms part = whole_;
    part.bias = whole_.bias.rows_in(rows).columns_in(columns);
    part.rows = from(rows_, rows.begin);
    part.columns = from(columns_, columns.begin);
    return part;
  }

 private:
  // Each is filled only if its term is on, and then to the end of the last panel.
  struct Side {
    float bias[kTile], gate[kTile];
    int position[kTile];
    u32 noise[kTile];
  };

  static void load(Side& side, const Terms& terms, mask::Slice slice, bool of_keys, Interval tokens);

  PanelTerms whole_;
  Side rows_, columns_;
};

}  // namespace tilewise::cpu
