#pragma once

#include <cmath>

#include "backend.h"
#include "cpu/key_list.h"
#include "scores/lower.h"

namespace tilewise::cpu {

// The score terms of one pass.
struct Terms {
  Terms(const Call& call, const mask::Plan& plan)
      : kinds(scores::kinds_of(call.problem, call.gradients)),
        inputs(scores::inputs_of(call.problem)),
        sequences(plan.tiles.sequences) {}

  float log2_negligible(mask::Slice slice, int query) const {
    return std::log2(inputs.negligible_weight(slice, query));
  }

  scores::Kinds kinds;
  scores::Inputs inputs;
  mask::Sequences sequences;
};

// For the formulas of scores/terms.h that run once a row.
struct ScalarMath {
  static float exp2(float x) { return std::exp2(x); }
  static float log2(float x) { return std::log2(x); }
  static float abs(float x) { return std::abs(x); }
  static float max(float a, float b) { return std::max(a, b); }
};

// What the terms read for one tile, as floats. Queries count along its rows, and keys along its list.
class TileTerms {
 public:
  enum class Lanes : u8 { queries, keys };

  // Room for a bias that varies along both axes, as one per key does across heads.
  static Matrix take_room(Arena& arena, scores::Kinds kinds) {
    const bool needed = kinds.bias == scores::Bias::per_element || kinds.bias == scores::Bias::per_key;
    return take_matrix(arena, needed ? kTile : 0, kTile);
  }

  TileTerms(const Terms& terms, const Kernels& kernels, const Rows& rows, const KeyList& keys, Lanes lanes,
            const Matrix& room);
  TileTerms(const TileTerms&) = delete;

  PanelTerms panel(Interval rows, Interval columns) const {
    const auto from = [](const Side& side, int first) {
      return TokenTerms{side.gate + first, side.position + first, side.noise + first};
    };
    PanelTerms part = whole_;
    part.bias = whole_.bias.rows_in(rows).columns_in(columns);
    part.alibi_slopes = alibi_slopes_ + columns.begin;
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

  static void load_queries(Side& side, const Terms& terms, const Rows& rows);
  static void load_keys(Side& side, const Terms& terms, mask::Slice slice, const KeyList& keys);

  PanelTerms whole_;
  Side rows_, columns_;
  float alibi_slopes_[kTile];
};

}  // namespace tilewise::cpu
